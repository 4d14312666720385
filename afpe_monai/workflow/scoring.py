"""Gathering an evaluator's outputs into one prediction for each case."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ignite.engine import Engine, Events

from afpe_monai.analysis.metrics import score
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.analysis.report import Section
from afpe_monai.bundle.familiarity import Appearance, read_familiarity
from afpe_monai.bundle.folder import Bundle
from afpe_monai.errors import InputError
from afpe_monai.tasks import Task
from afpe_monai.workflow.distributed import gather
from afpe_monai.workflow.features import appearances, average, infer_with_features


@dataclass
class CaseOutputs:
    """The outputs for all samples of one case, such as the clips of a video."""

    group: str | None
    true: np.ndarray | None
    outputs: list[np.ndarray] = field(default_factory=list)
    appearances: list[Appearance] = field(default_factory=list)


class CollectPredictions:
    """An evaluator's handler that averages each case's samples and, where `scored`, fills `state.metrics`.

    Args:
        bundle: The one whose weights predict, to flag unfamiliar cases. `configure` supplies it.
    """

    def __init__(
        self,
        task: Task,
        synthetic: bool = False,
        scored: bool = True,
        unlearned: Sequence[str] = (),
        bundle: Bundle | None = None,
    ) -> None:
        self.task = task
        self.synthetic = synthetic
        self.scored = scored
        self.unlearned = tuple(unlearned)
        self.familiarity = None if bundle is None else read_familiarity(bundle)
        self._features: np.ndarray | None = None
        self._cases: dict[str, Any] = {}

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: self._cases.clear())
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._collect)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._finish)
        if self.familiarity is not None:
            engine.add_event_handler(Events.ITERATION_STARTED(once=1), self._keep_features)

    def add(
        self, batch: dict[str, Any], outputs: Iterable[np.ndarray], features: np.ndarray | None = None
    ) -> None:
        for row, output in enumerate(outputs):
            if not self.scored and not np.isfinite(output).all():  # where scored, the score shows it
                raise InputError(f"{batch['id'][row]}: the network gave outputs that are not finite.")
            true = batch["label"][row].cpu().numpy() if self.scored else None
            self._cases.setdefault(batch["id"][row], CaseOutputs(batch["group"][row], true)).outputs.append(
                output
            )
        if features is not None:
            for name, appearance in zip(batch["id"], appearances(batch, features), strict=True):
                self._cases[name].appearances.append(appearance)

    def case_appearances(self) -> list[Appearance] | None:
        """One for each case, if all came with features."""
        samples = [case.appearances for case in self._cases.values()]
        return list(map(average, samples)) if all(samples) else None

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
            unfamiliar=self._judge(),
        )

    def derived(self) -> dict[str, Predictions]:
        """Predictions that follow from those of several cases, by name."""
        return {}

    def sections(self) -> list[Section]:
        """Parts of the report that need more than the predictions."""
        return []

    def _judge(self) -> list[str] | None:
        if self.familiarity is None or (cases := self.case_appearances()) is None:
            return None
        return list(map(self.familiarity.judge, cases))

    def _keep_features(self, engine: Any) -> None:
        inferer = engine.inferer

        def infer(*arguments: Any, **geometry: Any) -> Any:
            outputs, self._features = infer_with_features(inferer, *arguments, **geometry)
            return outputs

        engine.inferer = infer

    def _collect(self, engine: Any) -> None:
        outputs = engine.state.output["pred"].cpu().numpy()
        if outputs.shape[1] != len(self.task.outputs):
            raise InputError(
                f"The network has {outputs.shape[1]} outputs, but the metadata names {self.task.outputs}."
            )
        self.add(engine.state.batch, outputs, self._features)

    def _finish(self, engine: Engine) -> None:
        if self.scored:
            self._cases = {name: case for part in gather(self._cases) for name, case in part.items()}
            engine.state.metrics = score(self.predictions())
