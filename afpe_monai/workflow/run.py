"""The record of a training run: its checked data, its history, and the best model so far."""

import copy
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from afpe_monai.analysis.calibration import Calibration
from afpe_monai.analysis.cautions import anonymous, recorded_warnings, unlearned_warning
from afpe_monai.analysis.predictions import Predictions, score
from afpe_monai.bundle.config import Config, refuse_unused
from afpe_monai.bundle.folder import Bundle, Description
from afpe_monai.bundle.ood import CaseStatistics, OODDetector, read_detector
from afpe_monai.bundle.provenance import count_learned, leak_warning, write_fingerprint, write_learned
from afpe_monai.bundle.settings import defaults
from afpe_monai.bundle.syntax import as_plain_text
from afpe_monai.bundle.weights import load_strictly, read_weights
from afpe_monai.bundle.writing import (
    copy_terms,
    derive_metadata,
    describe_input,
    inference_config,
    weights_licence,
    write_bundle,
    write_temperature,
)
from afpe_monai.data.batches import Batch, collate
from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.dataset import CachedCases, check_cases
from afpe_monai.data.identity import table_digests
from afpe_monai.data.sources.splits import write_split
from afpe_monai.errors import InputError
from afpe_monai.files import write_json
from afpe_monai.networks.base import Network
from afpe_monai.networks.fusion import drop_series
from afpe_monai.tasks.base import higher_is_better
from afpe_monai.tasks.segmentation import CASE_METRICS
from afpe_monai.tensor_files import save_tensors
from afpe_monai.terminal import format_table
from afpe_monai.workflow.evaluator import Validator
from afpe_monai.workflow.predictor import Predictor
from afpe_monai.workflow.segmenting import single_component_structures

logger = logging.getLogger(__name__)

MOST_DESCRIBED_CASES = 2000  # of each split, for the out-of-distribution statistics
MOST_DESCRIBED_SCANS = 40  # The same where each must be segmented.


class Run(Description):
    """Making one reads all cases, test cases too, so that every problem is known before any time is spent.

    Attributes:
        metric: The validation score that selects the best epoch.
        start: For a fine-tuned network, the scores that it came with, as a row of epoch 0.
        weights: Those of the best epoch, once this process has seen it.
        validation: Their predictions for the validation split.
        single_components: The structures that have one connected component in every label map.
    """

    def __init__(self, config: Config, train: CachedCases, val: CachedCases) -> None:
        self.config, self.train, self.val = config, train, val
        self.cohort: Cohort = config.objects["cohort"]
        refuse_unused(config.ruled_out())
        self.parent = Bundle.find_parent(config.settings.finetune_from)
        self.metric = self.cohort.task.choose_metric(config.settings.key_metric)
        self.history: list[dict[str, Any]] = []
        self.start: dict[str, Any] = {}
        self.weights: Mapping[str, Tensor] | None = None
        self.validation: Predictions | None = None
        self.detector: OODDetector | None = None
        super().__init__(self._describe(self._check_data()))
        task: Any = self.task
        chooses = task.is_dense and config.settings.largest_piece == "auto"
        self.single_components = single_component_structures(task, train, val) if chooses else []

    @property
    def best(self) -> Mapping[str, float] | None:
        return best_epoch([self.start, *self.history], self.metric)

    def select(self, scores: Mapping[str, float]) -> dict[str, float]:
        """The validation scores that the history keeps."""
        wanted = [*self.task.headline, self.metric]
        if self.task.is_dense and len(self.task.outputs) > 1:
            wanted += [f"dice_{name}" for name in self.task.outputs]
        return {f"val_{name}": value for name, value in scores.items() if name in wanted}

    def keep(self, network: Network, evaluator: Validator) -> None:
        """Take the last epoch's weights as the best, with what its validation chose."""
        self.weights = {name: tensor.to("cpu", copy=True) for name, tensor in network.state_dict().items()}
        chosen, self.validation = evaluator.calibrate()
        row = [self.start, *self.history][-1]
        scores = row | {
            name: value for name, value in self.select(score(self.validation)).items() if name in row
        }
        self.metadata["eval_metrics"] = {
            name: value for name, value in scores.items() if name.startswith("val_") and math.isfinite(value)
        }
        self.facts.update(best_epoch=row["epoch"], key_metric=as_plain_text(self.metric), chosen=chosen)

    def finish(self, network: Network, val: CachedCases, output: Bundle | None) -> None:
        """Store what the training cases look like to the best weights, and say how those did."""
        if (best := self.best) is None:
            raise InputError(f"No epoch had a finite validation {self.metric}, so no model was kept.")
        # A resumed run that found no better weights has its statistics already.
        if not (output and read_detector(output)):
            network = copy.deepcopy(network)
            load_strictly(network, self.weights or read_weights(output), "The best epoch")  # type: ignore[arg-type]
            self.detector = fit_detector(Predictor.of(self.config, self, network), val, self.train.cases)
            if self.detector and output:
                self.detector.write(output)
        score_ = f"{self.metric} {best[f'val_{self.metric}']:.4f}" + " on SYNTHETIC data" * self.synthetic
        kept = f"epoch {best['epoch']}" if best["epoch"] else "the starting weights, which no epoch beat"
        logger.info("Kept %s, with validation %s.", kept, score_)

    def predictor(self, network: Network) -> Predictor:
        """The best model, as it would be loaded from a saved bundle. `network` is given its weights."""
        temperature = {"calibration_temperature": self.chosen.get("calibration_temperature", 1)}
        items = defaults("inference") | inference_config(self.config | temperature)
        config = Config(self.config.bundle, items, "inference", objects={"segmentation": self.task})
        config |= {"device": self.config.settings.device}
        network.load_state_dict(self.weights or {})
        predictor = Predictor.of(config, self, network)
        predictor.decisions, predictor.detector, predictor.run = (
            Calibration.from_json(self.chosen),
            self.detector,
            self,
        )
        return predictor

    def write_start(self, output: Bundle) -> None:
        """Write all that is known before the first step."""
        write_bundle(self.config, output, self.metadata)
        if self.parent:
            copy_terms(self.parent, output)
        write_learned(output, None if self.synthetic else self.train, [self.parent] if self.parent else [])
        if not self.synthetic:
            write_fingerprint(output, self.cohort)
        if self.cohort.generated_split or self.config.settings.manifest or "cases" in self.config.objects:
            write_split(output.split_file, self.cohort)

    def write_best(self, output: Bundle) -> None:
        assert self.validation is not None
        save_tensors(self.weights, output.weights)
        self.validation.write(output.validation_file)
        write_temperature(Bundle(output.root), self.chosen.get("calibration_temperature", 1))
        write_json(output.config("metadata"), self.metadata)

    def _check_data(self) -> list[str]:
        """Describe the data, and return what a reader of the results must know about it."""
        cohort, task = self.cohort, self.cohort.task
        for split in ("train", "val"):
            if not cohort.splits[split]:
                raise InputError(f"{cohort.name} has no {split} cases. Add some, or change the split.")
        parts = {"train": self.train, "val": self.val, "test": self.val.with_cases(cohort.splits["test"])}
        with recorded_warnings() as warnings:
            check_cases(*parts.values(), workers=self.config.settings.num_workers)
        caveats = anonymous(warnings, [case for part in parts.values() for case in part.cases])
        counts = ", ".join(f"{len(part)} {split}" for split, part in parts.items())
        summaries = {
            split: task.summarize(part.labels().numpy()) for split, part in parts.items() if len(part)
        }
        table = format_table(["", *summaries], zip(task.outputs, *summaries.values(), strict=True))
        logger.info("Data: %s, with %s cases.\nTask: %s.\n%s", cohort.name, counts, task.kind, table)
        if cohort.unlearned:
            logger.warning("%s", unlearned_warning(cohort.unlearned))
        if math.isnan(score(_flawless(cohort, self.val))[self.metric]):
            raise InputError(
                f"The {len(self.val)} validation case(s) give no {self.metric}. They need differing labels, "
                "as do the training cases."
            )
        if self.parent and (
            count := sum(count_learned(self.parent, parts[name]) for name in ("val", "test"))
        ):
            caveats.append(leak_warning(count, "validation and test cases", "the fine-tuned model's source"))
            logger.warning("%s", caveats[-1])
        return [*cohort.caveats, *caveats]

    def _describe(self, caveats: Sequence[str]) -> dict[str, Any]:
        """The metadata of the weights that are about to be trained."""
        cohort, config, settings = self.cohort, self.config, self.config.settings
        data = "generated phantoms (SYNTHETIC)" if cohort.synthetic else cohort.name
        metadata = derive_metadata(config.bundle, cohort.task, cohort.name, f"Trained on {data}.")
        self.train.transform.set_random_state(settings.seed)  # A sample's size may be random.
        shape = collate([self.train.images(0)])["image"].shape[1:]
        channels = (
            settings.channels if isinstance(settings.channels, list) else self.train.cases[0].channel_names
        )
        channels = () if settings.series else channels
        # Scans differ in size, and every network takes that of its training crops.
        describe_input(metadata, [shape[0], *(config.build("crop_size") or shape[1:])], channels)
        backbone = config.items.get("backbone_config", {})
        facts = {
            "cases": {"train": len(self.train), "val": len(self.val)},
            "drawn_split": cohort.generated_split,
            "listed_test": cohort.generated_split and cohort.lists_test,
            "grouped_by": cohort.grouped_by,
            "caveats": list(map(as_plain_text, caveats)),
            "target_range": cohort.task.target_range(self.train.labels().numpy()),
            "unlearned": list(map(as_plain_text, cohort.unlearned)),
            "backbone": {key: backbone[key] for key in ("name", "revision", "sha256") if backbone},
            "label_tables": table_digests(cohort),
            "weights_licence": weights_licence(self.parent, settings.data_licence, cohort.synthetic),
            "data_terms_unstated": not (settings.data_licence or cohort.synthetic),
        }
        Description(metadata).facts.update(
            {name: fact for name, fact in facts.items() if fact}, synthetic=cohort.synthetic
        )
        return metadata

    def save(self, folder: Path) -> None:
        """Write a run that had no `output_dir` as a whole bundle."""
        output = Bundle(folder)
        self.write_start(output)
        self.write_best(output)
        output.write_history(self.history)
        if self.detector:
            self.detector.write(output)


def best_epoch(history: Sequence[Mapping[str, float]], metric: str) -> Mapping[str, float] | None:
    """The row with the best finite validation score; of equal ones, the latest."""
    key, sign = f"val_{metric}", 1 if higher_is_better(metric) else -1
    scored = [row for row in history if math.isfinite(row.get(key, math.nan))]
    return max(reversed(scored), key=lambda row: sign * row[key], default=None)


def fit_detector(predictor: Predictor, val: CachedCases, train: Sequence[Case]) -> OODDetector | None:
    """The out-of-distribution statistics of a network, if it has features. Nothing is augmented."""

    most = MOST_DESCRIBED_SCANS if predictor.task.is_dense else MOST_DESCRIBED_CASES

    def batch_of(item: Any) -> Batch:
        batch = collate([item])
        if fusion := getattr(predictor.network, "series", None):  # Lacking one is no reason for the flag.
            batch["slots"] = drop_series(batch["slots"][:1], fusion.dropout).ge(0) * (batch["slots"] + 1) - 1
        return batch

    def describe(cases: Sequence[Case]) -> CaseStatistics | None:
        chosen = np.random.default_rng(0).permutation(len(cases))[:most]
        dataset = val.with_cases([cases[index] for index in sorted(chosen)], quiet=True)
        indices = tqdm(range(len(dataset)), "Describing the data", leave=False, delay=2, disable=None)
        found = [each.statistics for index in indices for each in predictor.step(batch_of(dataset[index]))]
        is_whole = all(each is not None and np.isfinite(each.features).all() for each in found)
        return CaseStatistics.stack(found) if is_whole else None  # type: ignore[arg-type]

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        learned, held_out = describe(train), describe(val.cases)
    if learned is None or held_out is None or not np.ptp(learned.features, axis=0).any():
        logger.info(
            "The network gives no features that tell cases apart, so it cannot flag unfamiliar inputs."
        )
        return None
    detector = OODDetector.fit(learned, held_out)
    logger.info(
        "With %d validation case(s), expect %.0f%% of inputs like them to be flagged as unfamiliar.",
        *(len(held_out.features), 100 * detector.false_alarm_rate),
    )
    return detector


def _flawless(cohort: Cohort, val: CachedCases) -> Predictions:
    true = val.labels().numpy()
    measures = dict.fromkeys(CASE_METRICS if cohort.task.is_dense else (), np.where(true > 0, 0, np.nan))
    ids = [case.id for case in val.cases]
    return Predictions(
        cohort.task, ids, np.nan_to_num(true), true, unlearned=cohort.unlearned, measures=measures
    )
