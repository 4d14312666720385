"""A trained bundle, loaded once and ready to predict."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from afpe_monai.analysis.predictions import Predictions
from afpe_monai.bundle.decisions import read_decisions
from afpe_monai.bundle.familiarity import read_familiarity
from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.resolve import resolve, warn_of_idle
from afpe_monai.bundle.settings import settings_with
from afpe_monai.bundle.weights import load_weights, require_weights
from afpe_monai.data.batches import Batch, collate
from afpe_monai.data.cases import Case
from afpe_monai.data.cohorts import read_cases
from afpe_monai.data.dataset import Preprocessor
from afpe_monai.data.inputs import find_cases
from afpe_monai.data.readers.search import Paths
from afpe_monai.data.scans import scan_type
from afpe_monai.errors import InputError
from afpe_monai.files import read_json
from afpe_monai.networks.plain import PlainNetwork
from afpe_monai.tasks import Segmentation
from afpe_monai.workflow.features import infer_with_features
from afpe_monai.workflow.scoring import CollectPredictions
from afpe_monai.workflow.segmenting import CollectSegmentations
from afpe_monai.workflow.steps import PrepareBatch
from afpe_monai.workflow.windows import PrepareStack

logger = logging.getLogger(__name__)


def load_bundle(bundle: str | Path, device: str | torch.device = "cpu") -> nn.Module:
    """The network of a shipped bundle or a bundle's folder, with exactly its weights, in evaluation mode."""
    network = Predictor(bundle, device=str(device)).network
    return network.module if isinstance(network, PlainNetwork) else network


class Predictor:
    """The network, preprocessing, inferer and postprocessing of a bundle's inference.json.

    Like every MONAI config, that file can run code. Load only bundles that you trust.

    Args:
        bundle: A shipped bundle's name, or a bundle's folder.
        settings: Overrides, such as `device` or `spacing`.
    """

    def __init__(self, bundle: str | Path, **settings: Any) -> None:
        self.bundle = Bundle.find(bundle)
        self.task = self.bundle.task
        for name in settings_with("x-weights", "hold"):
            if name in settings and settings.pop(name) != read_json(self.bundle.config("inference")).get(
                name
            ):
                logger.warning("%s has no effect: the trained weights fix it.", name)
        self.resolved = resolve(
            self.bundle, overrides=settings | {"bundle_root": self.bundle.root}, config="inference"
        )
        warn_of_idle(self.resolved.idle)
        require_weights(self.bundle)
        parts = ("network", "preprocessing", "inferer", "postprocessing", "device", "cases#kind")
        self.network, self.preprocessing, self.inferer, self.postprocessing, self.device, self.kind = map(
            self.resolved.build, parts
        )
        self.scan = scan_type(self.kind)
        load_weights(self.network, self.bundle, self.device)
        self.familiarity = read_familiarity(self.bundle)
        stated = self.resolved.config
        self.decisions = read_decisions(
            self.bundle, stated.get("calibration_temperature", 1), stated.get("sensitivity")
        )

    def find_cases(
        self, paths: Paths, mask: Path | str | None = None, labels: Sequence[int] | None = None
    ) -> list[Case]:
        """The cases in files and folders, with `mask` and `labels` as for `afpe-monai predict`."""
        if not paths:
            raise InputError("Name the files or folders to predict.")
        if mask is not None and self.task.is_dense:
            raise InputError(f"{self.bundle.root.name} segments whole scans. Leave out the mask.")
        return find_cases(paths, self.kind, mask, labels, self.bundle.trained_on)

    def read_manifest(self, path: Path | str, channels: Sequence[str] | None = None) -> list[Case]:
        """The cases of a manifest. By default `channels` are the columns that training read."""
        return read_cases(path, self.kind, channels or self.resolved.config.get("channels"))

    def prepare(self, case: Case) -> Batch:
        """The network's inputs for one case: one sample, or a video's clips."""
        return collate([Preprocessor(self.preprocessing)(case)])

    def predict(self, cases: Sequence[Case], segmentations: Path | None = None) -> Predictions:
        """Predict `cases`, and raise an `InputError` for the first that cannot be read.

        A segmentation's predictions are sizes. Its label maps go to the folder `segmentations`, if given.
        """
        collector, preprocess = self.collector(segmentations), Preprocessor(self.preprocessing)
        for case in cases:
            batch = collate([preprocess(case)])
            with collector.watching(self.network):
                collector.add(batch, *self.run_with_features(batch, self.familiarity is not None))
        return collector.predictions()

    def collector(self, segmentations: Path | None = None) -> CollectPredictions:
        if isinstance(self.task, Segmentation):
            options = {
                name: self.resolved.build(f"collector#{name}") for name in ("largest_piece", "readout")
            }
            flags = self.bundle.synthetic, False, self.bundle.unlearned
            return CollectSegmentations(
                self.task, *flags, folder=segmentations, bundle=self.bundle, **options
            )
        if segmentations is not None:
            raise InputError(f"{self.bundle.root.name} does not segment. Leave out --segmentations.")
        collector = CollectPredictions(
            self.task,
            self.bundle.synthetic,
            scored=False,
            unlearned=self.bundle.unlearned,
            decisions=self.decisions,
        )
        collector.familiarity = self.familiarity  # of the loaded weights, though the folder may have changed
        return collector

    def run(self, batch: Batch) -> np.ndarray:
        """The probabilities or values `(samples, outputs)` for a batch, or a segmentation's labels."""
        return self.run_with_features(batch, wanted=False)[0]

    @torch.no_grad()
    def run_with_features(self, batch: Batch, wanted: bool = True) -> tuple[np.ndarray, np.ndarray | None]:
        """What `run` gives, and each sample's features if they are `wanted` and the network has any."""
        if self.task.is_dense:
            image, _, _, geometry = PrepareStack()(batch, self.device)
            return self.inferer(image, self.network, **geometry).numpy(), None
        image, _, _, geometry = PrepareBatch()(batch, self.device)
        if wanted:
            outputs, features = infer_with_features(self.inferer, image, self.network, **geometry)
        else:
            outputs, features = self.inferer(image, self.network, **geometry), None
        return self.postprocessing({"pred": outputs})["pred"].cpu().numpy(), features
