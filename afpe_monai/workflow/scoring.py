"""Gathering an evaluator's outputs into one prediction for each case."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ignite.engine import Engine, Events

from afpe_monai.analysis.metrics import score
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.errors import InputError
from afpe_monai.tasks import Task
from afpe_monai.workflow.distributed import gather


@dataclass
class CaseOutputs:
    """The outputs for all samples of one case, such as the clips of a video."""

    group: str | None
    true: np.ndarray | None
    outputs: list[np.ndarray] = field(default_factory=list)


class CollectPredictions:
    """An evaluator's handler that averages each case's samples and, where `scored`, fills `state.metrics`."""

    def __init__(
        self, task: Task, synthetic: bool = False, scored: bool = True, unlearned: Sequence[str] = ()
    ) -> None:
        self.task = task
        self.synthetic = synthetic
        self.scored = scored
        self.unlearned = tuple(unlearned)
        self._cases: dict[str, CaseOutputs] = {}

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: self._cases.clear())
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._collect)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._finish)

    def add(self, batch: dict[str, Any], outputs: Iterable[np.ndarray]) -> None:
        for row, output in enumerate(outputs):
            if not self.scored and not np.isfinite(output).all():  # where scored, the score shows it
                raise InputError(f"{batch['id'][row]}: the network gave outputs that are not finite.")
            true = batch["label"][row].cpu().numpy() if self.scored else None
            self._cases.setdefault(batch["id"][row], CaseOutputs(batch["group"][row], true)).outputs.append(
                output
            )

    def predictions(self) -> Predictions:
        cases = list(self._cases.values())
        predicted = np.array([np.mean(case.outputs, axis=0) for case in cases], dtype=np.float32)
        return Predictions(
            self.task,
            list(self._cases),
            predicted.reshape(len(cases), len(self.task.outputs)),
            np.array([case.true for case in cases]) if self.scored else None,
            [case.group or "" for case in cases] if any(case.group for case in cases) else None,
            self.synthetic,
            self.unlearned,
        )

    def _collect(self, engine: Any) -> None:
        outputs = engine.state.output["pred"].cpu().numpy()
        if outputs.shape[1] != len(self.task.outputs):
            raise InputError(
                f"The network has {outputs.shape[1]} outputs, but the metadata names {self.task.outputs}."
            )
        self.add(engine.state.batch, outputs)

    def _finish(self, engine: Engine) -> None:
        if self.scored:
            self._cases = {name: case for part in gather(self._cases) for name, case in part.items()}
            engine.state.metrics = score(self.predictions())
