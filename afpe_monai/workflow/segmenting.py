"""Measuring, scoring and saving each label map as an evaluator gives it. Only numbers are kept."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from afpe_monai.analysis.contours import Snapshot, contour_panels
from afpe_monai.analysis.metrics import score
from afpe_monai.analysis.overlap import compare_labels, keep_largest_pieces
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.analysis.report import PlotSection, Section
from afpe_monai.bundle.decisions import read_decisions
from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.references import as_plain_text
from afpe_monai.data.batches import Batch
from afpe_monai.data.source_grid import Source
from afpe_monai.data.writing import stem_of, write_label_map
from afpe_monai.errors import unknown_name
from afpe_monai.tasks import Regression, Segmentation
from afpe_monai.tasks.segmentation import UNLABELLED
from afpe_monai.workflow.distributed import gather
from afpe_monai.workflow.readout import Readout, Seen, measure_sizes
from afpe_monai.workflow.scoring import CollectPredictions
from afpe_monai.workflow.watching import watch_certainty

if TYPE_CHECKING:
    from afpe_monai.workflow.run import TrainingRun

# A smaller gain in validation Dice is not worth the risk of dropping a true second piece.
LEAST_GAIN = 0.0005


@dataclass
class Segmented:
    """What is kept of a case. `scores` and `cleaned` hold its sizes and each metric, by structure."""

    group: str | None
    values: dict[str, float] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    cleaned: dict[str, np.ndarray] = field(default_factory=dict)
    summaries: tuple[float, float] = (np.nan, np.nan)
    snapshot: Snapshot | None = None
    votes: list[np.ndarray] = field(default_factory=list)


class CollectSegmentations(CollectPredictions):
    """What `CollectPredictions` is to the other tasks.

    Args:
        largest_piece: The structures that keep only that: all, none, those named, or "auto".
        tolerance: That of surface Dice.
        folder: Where the label maps go, if anywhere.
        readout: Turns the labels of a case without true ones into numbers.
        bundle: The trained bundle, which knows what "auto" chose.
        run: In its place while training. "auto" then chooses anew at each validation.
    """

    task: Segmentation

    def __init__(
        self,
        task: Segmentation,
        synthetic: bool = False,
        scored: bool = True,
        unlearned: Sequence[str] = (),
        *,
        largest_piece: bool | str | Sequence[str] = False,
        tolerance: float = 2.0,
        folder: Path | None = None,
        readout: Readout | None = None,
        bundle: Bundle | None = None,
        run: "TrainingRun | None" = None,
    ) -> None:
        super().__init__(
            task, synthetic, scored, unlearned, decisions=read_decisions(bundle) if bundle else None
        )
        self.folder, self.readout, self.run = folder, readout or Readout(), run
        # Distances take longer than all the rest, and most runs choose their epoch by Dice.
        self.tolerance = None if run and run.key_metric.startswith(("dice", "mae")) else tolerance
        self._certainty: list[np.ndarray] = []
        self.chooses = largest_piece == "auto" and run is not None
        if largest_piece == "auto":
            largest_piece = bundle.chosen.get("largest_piece", []) if bundle else []
        if isinstance(largest_piece, bool):
            largest_piece = task.outputs * largest_piece
        names = [str(name).strip() for name in largest_piece]
        for name in set(names) - set(task.outputs):
            raise unknown_name("structure", name, task.outputs)
        self.one_piece = [task.channels.index(name) for name in names]

    @contextmanager
    def watching(self, network: nn.Module) -> Iterator[None]:
        wanted = self.readout.needs_certainty and not self.scored
        with (
            super().watching(network),
            watch_certainty(network, self._certainty) if wanted else nullcontext(),
        ):
            yield

    def add(self, batch: Batch, outputs: Any, features: None = None) -> None:  # type: ignore[override]
        """`outputs` are the labels `(times, rows, columns, slices)` of one case."""
        source, case = Source(**batch["source"][0]), Segmented(batch["group"][0])
        labels = np.stack([_clean(stack, source, self.one_piece) for stack in outputs])
        write_more = None
        if self.scored:
            self._score(case, labels[0], source, batch)
        else:
            sure, marked = np.sum([np.zeros(2), *self._certainty], axis=0)
            reading = self.readout.read(
                self.task, labels, source, Seen(_first_stack(batch), sure / max(marked, 1))
            )
            case.values, case.facts["note"], write_more = reading
        if self.folder is not None:
            file = write_label_map(labels, source, self.task, Path(self.folder))
            case.facts["segmentation"] = file.name
            if write_more:
                write_more(file.with_name(stem_of(file)))
        case.votes, self._votes[:], self._certainty[:] = list(self._votes), [], []
        self._cases[batch["id"][0]] = case

    def case_appearances(self) -> None:
        return None

    def _at(self, temperature: float) -> Predictions:
        cases: list[Segmented] = list(self._cases.values())
        facts = {name: [case.facts.get(name, "") for case in cases] for name in ("segmentation", "note")}
        common: dict[str, Any] = {
            "groups": [case.group or "" for case in cases] if any(case.group for case in cases) else None,
            "synthetic": self.synthetic,
            "unlearned": self.unlearned,
            "facts": {name: cells for name, cells in facts.items() if any(cells)},
        }
        if self.scored:
            scores = {name: np.array([case.scores[name] for case in cases]) for name in cases[0].scores}
            sizes = scores.pop("predicted"), scores.pop("true")
            return Predictions(self.task, list(self._cases), *sizes, measures=scores, **common)
        columns = tuple(dict.fromkeys(name for case in cases for name in case.values))
        values = np.array([[case.values.get(name, np.nan) for name in columns] for case in cases], np.float32)
        return Predictions(
            Regression(columns), list(self._cases), values.reshape(len(cases), len(columns)), **common
        )

    def derived(self) -> dict[str, Predictions]:
        summaries = np.array([case.summaries for case in self._cases.values()])
        return dict(self.readout.derive(self.predictions(), summaries))

    def sections(self) -> list[Section]:
        dice = {name: case.scores["dice"] for name, case in self._cases.items()}
        ranked = sorted(
            (float(np.nanmean(each)), name) for name, each in dice.items() if np.isfinite(each).any()
        )
        if not ranked:
            return []
        shown = {"Best": ranked[-1], "Median": ranked[len(ranked) // 2], "Worst": ranked[0]}
        titled = [
            (f"{rank}, Dice {mean:.3f}: {name}", self._cases[name].snapshot)
            for rank, (mean, name) in shown.items()
        ]
        note = "Solid lines are predicted, and dotted ones true. Each is the slice in which they cover most."
        return [PlotSection("Contours", contour_panels(titled, self.task.outputs), note)]

    def _score(self, case: Segmented, stack: np.ndarray, source: Source, batch: Batch) -> None:
        true = source.read_reference()
        case.scores = self._compare(stack, true, source)
        if self.chooses:
            case.cleaned = self._compare(
                _clean(stack, source, range(1, len(self.task.channels))), true, source
            )
        if self.run is None:
            predicted, known = (self.readout.summarize(self.task, each, source) for each in (stack, true))
            case.summaries = predicted, known
            snapshot = Snapshot.of(_first_stack(batch), stack, true, source.spacing)
            case.snapshot = snapshot.transposed() if source.is_volume else snapshot

    def _compare(self, stack: np.ndarray, true: np.ndarray, source: Source) -> dict[str, np.ndarray]:
        stack = np.where(true == UNLABELLED, 0, stack)
        sizes = {
            "predicted": measure_sizes(self.task, stack, source),
            "true": measure_sizes(self.task, true, source),
        }
        pair = (stack, true) if source.is_volume else (stack[..., 0], true[..., 0])
        return sizes | compare_labels(
            *pair, len(self.task.outputs), source.spacing[: pair[0].ndim], self.tolerance
        )

    def _collect(self, engine: Any) -> None:
        self.add(engine.state.batch, engine.state.output["pred"].numpy())

    def _finish(self, engine: Any) -> None:
        if not self.scored:
            return
        self._cases = {name: case for part in gather(self._cases) for name, case in part.items()}
        if self.chooses and self.run:
            self.run.chosen["largest_piece"] = list(map(as_plain_text, self._choose_pieces()))
        measured, engine.state.collector = self.predictions(), self
        scores = score(measured)
        engine.state.metrics = {
            name: value
            for name, value in scores.items()
            if name.partition("_")[0] in (*measured.measures, "mae")
        }

    def _choose_pieces(self) -> list[str]:
        """The structures whose Dice gains from the clean-up. Their scores become those with it."""
        cases: list[Segmented] = list(self._cases.values())
        gains = np.array([case.cleaned["dice"] - case.scores["dice"] for case in cases])
        helps = np.nansum(gains, axis=0) > LEAST_GAIN * np.isfinite(gains).sum(axis=0)
        for case in cases:
            case.scores = {
                name: np.where(helps, case.cleaned[name], raw) for name, raw in case.scores.items()
            }
        return list(compress(self.task.outputs, helps))


def _first_stack(batch: Batch) -> np.ndarray:
    return np.atleast_3d(batch["image"][0, 0].cpu().numpy())


def _clean(stack: np.ndarray, source: Source, places: Sequence[int]) -> np.ndarray:
    if not places:
        return stack
    if source.is_volume:
        return keep_largest_pieces(stack, places)
    frames = np.stack([keep_largest_pieces(frame, places) for frame in np.moveaxis(stack, -1, 0)])
    return np.moveaxis(frames, 0, -1)
