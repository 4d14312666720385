"""Gathering an evaluator's outputs into one prediction for each case."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from ignite.engine import Engine, Events
from torch import nn

from afpe_monai.analysis.decisions import Decisions, fit_temperature
from afpe_monai.analysis.metrics import score
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.analysis.report import Section
from afpe_monai.bundle.familiarity import Appearance, read_familiarity
from afpe_monai.bundle.folder import Bundle
from afpe_monai.errors import InputError
from afpe_monai.tasks import Task
from afpe_monai.tasks.classification import Classification
from afpe_monai.workflow.distributed import gather
from afpe_monai.workflow.features import appearances, average, infer_with_features
from afpe_monai.workflow.watching import disagreement, watch_members


@dataclass
class CaseOutputs:
    """The outputs for all samples of one case, such as the clips of a video."""

    group: str | None
    true: np.ndarray | None
    outputs: list[np.ndarray] = field(default_factory=list)
    appearances: list[Appearance] = field(default_factory=list)
    votes: list[np.ndarray] = field(default_factory=list)


class CollectPredictions:
    """An evaluator's handler that averages each case's samples and, where `scored`, fills `state.metrics`.

    Args:
        bundle: The one whose weights predict, to flag unfamiliar cases. `configure` supplies it.
        decisions: Those of that bundle.
    """

    def __init__(
        self,
        task: Task,
        synthetic: bool = False,
        scored: bool = True,
        unlearned: Sequence[str] = (),
        bundle: Bundle | None = None,
        decisions: Decisions | None = None,
    ) -> None:
        self.task = task
        self.synthetic = synthetic
        self.scored = scored
        self.unlearned = tuple(unlearned)
        self.familiarity = None if bundle is None else read_familiarity(bundle)
        self.decisions = decisions or Decisions()
        self._votes: list[np.ndarray] = []
        self._features: np.ndarray | None = None
        self._cases: dict[str, Any] = {}

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: self._cases.clear())
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._collect)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._finish)
        watch = ExitStack()
        engine.add_event_handler(Events.STARTED, lambda own: watch.enter_context(self.watching(own.network)))
        engine.add_event_handler(Events.COMPLETED, watch.close)
        if self.familiarity is not None:
            engine.add_event_handler(Events.ITERATION_STARTED(once=1), self._keep_features)

    def watching(self, network: nn.Module) -> AbstractContextManager[None]:
        """Within it, an ensemble's members are heard one by one, for the next call of `add`."""
        return watch_members(network, self.task, self._votes)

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
        for name, votes in zip(batch["id"], self._votes, strict=False):
            self._cases[name].votes.append(votes)
        self._votes.clear()
        if features is not None:
            for name, appearance in zip(batch["id"], appearances(batch, features), strict=True):
                self._cases[name].appearances.append(appearance)

    def case_appearances(self) -> list[Appearance] | None:
        """One for each case, if all came with features."""
        samples = [case.appearances for case in self._cases.values()]
        return list(map(average, samples)) if all(samples) else None

    def predictions(self) -> Predictions:
        plain, temperature = self._at(1.0), self.decisions.calibration_temperature
        extras = (
            {"uncalibrated": self._at(1 / temperature).predicted} if self.scored and temperature != 1 else {}
        )
        described = replace(
            plain, facts={**plain.facts, **self._disagreement()}, unfamiliar=self._judge(), extras=extras
        )
        return self.decisions.apply(described, self.task)

    def decide(self, temperature: float | str, sensitivity: float | None) -> tuple[Decisions, Predictions]:
        """Choose on these cases, predicted at `temperature`. Also give their predictions after the choice."""
        if temperature == "auto" and isinstance(self.task, Classification):
            val = self._at(temperature := fit_temperature(self._at))
        else:
            val = self.predictions()
        return Decisions.choose(val, 1.0 if isinstance(temperature, str) else temperature, sensitivity), val

    def _disagreement(self) -> dict[str, list[Any]]:
        if not (cases := [case.votes for case in self._cases.values()]) or not all(cases):
            return {}
        values = np.array([disagreement(self.task, votes) for votes in cases], np.float32)
        return {
            f"disagreement_{name}": list(own) for name, own in zip(self.task.outputs, values.T, strict=True)
        }

    def _at(self, temperature: float) -> Predictions:
        """With each sample's logits divided by `temperature` once more."""
        cases = list(self._cases.values())
        counts = np.array([len(case.outputs) for case in cases], int)
        samples = np.reshape([row for case in cases for row in case.outputs], (-1, len(self.task.outputs)))
        if temperature != 1 and isinstance(self.task, Classification):
            samples = self.task.tempered(samples, temperature)
        means = np.add.reduceat(samples, counts.cumsum() - counts) / counts[:, None]
        return Predictions(
            self.task,
            list(self._cases),
            means.astype(np.float32),
            np.array([case.true for case in cases]) if self.scored else None,
            [case.group or "" for case in cases] if any(case.group for case in cases) else None,
            self.synthetic,
            self.unlearned,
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

    def _finish(self, engine: Any) -> None:
        if self.scored:
            self._cases = {name: case for part in gather(self._cases) for name, case in part.items()}
            engine.state.metrics, engine.state.collector = score(self._at(1.0)), self
