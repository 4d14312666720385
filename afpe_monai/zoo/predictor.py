"""A trained bundle, loaded once and ready to predict."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.bundle import ConfigParser
from torch import nn

from afpe_monai.analysis.predictions import Predictions
from afpe_monai.data.batches import Batch, collate
from afpe_monai.data.cases import Case
from afpe_monai.data.dataset import Preprocessor
from afpe_monai.data.inputs import find_cases
from afpe_monai.data.readers.search import Paths
from afpe_monai.data.scans import scan_type
from afpe_monai.errors import InputError, unwrapped
from afpe_monai.files import read_json
from afpe_monai.workflow.bundle import Bundle
from afpe_monai.workflow.scoring import CollectPredictions
from afpe_monai.workflow.settings import check_values
from afpe_monai.workflow.steps import PrepareBatch
from afpe_monai.workflow.weights import load_weights


def load_bundle(bundle: str | Path, device: str | torch.device = "cpu") -> nn.Module:
    """The network of a shipped bundle or a bundle's folder, with exactly its weights, in evaluation mode."""
    return Predictor(bundle, device=str(device)).network


class Predictor:
    """The network, preprocessing and postprocessing of a bundle's inference.json.

    Like every MONAI config, that file can run code. Load only bundles that you trust.

    Args:
        bundle: A shipped bundle's name, or a bundle's folder.
        settings: Overrides, such as `device` or `spacing`.
    """

    def __init__(self, bundle: str | Path, **settings: Any) -> None:
        self.bundle = Bundle.find(bundle)
        self.task = self.bundle.task
        config = read_json(self.bundle.config("inference"))
        if unknown := settings.keys() - config.keys():
            raise InputError(f"{self.bundle.name} has no setting {', '.join(sorted(unknown))}.")
        check_values(settings)
        parser = ConfigParser({**config, **settings, "bundle_root": self.bundle.root})
        with unwrapped():
            self.network, self.preprocessing, self.postprocessing, self.device, self.kind = map(
                parser.get_parsed_content,
                ("network", "preprocessing", "postprocessing", "device", "cases#kind"),
            )
        self.scan = scan_type(self.kind)
        load_weights(self.network, self.bundle, self.device)

    def find_cases(
        self, paths: Paths, mask: Path | str | None = None, labels: Sequence[int] | None = None
    ) -> list[Case]:
        """The cases in files and folders, with `mask` and `labels` as for `afpe-monai predict`."""
        if not paths:
            raise InputError("Name the files or folders to predict.")
        return find_cases(paths, self.kind, mask, labels, self.bundle.trained_on)

    def prepare(self, case: Case) -> Batch:
        """The network's inputs for one case: one sample, or a video's clips."""
        return collate([Preprocessor(self.preprocessing)(case)])

    def predict(self, cases: Sequence[Case]) -> Predictions:
        """Predict `cases`, and raise an `InputError` for the first that cannot be read."""
        collector, preprocess = self.collector(), Preprocessor(self.preprocessing)
        for case in cases:
            batch = collate([preprocess(case)])
            collector.add(batch, self.run(batch))
        return collector.predictions()

    def collector(self) -> CollectPredictions:
        return CollectPredictions(self.task, self.bundle.synthetic, scored=False)

    @torch.no_grad()
    def run(self, batch: Batch) -> np.ndarray:
        """The probabilities or values `(samples, outputs)` for a batch."""
        image, _, _, geometry = PrepareBatch()(batch, self.device)
        return self.postprocessing({"pred": self.network(image, **geometry)})["pred"].cpu().numpy()
