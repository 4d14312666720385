"""Table 2 without a network: measure the convex hull of each mask after its slices have been dropped.

The truth is the exact diameter of the whole mask, as for feret_mlp. The result has the form of a study.json.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from afpe_monai.analysis.bootstrap import bootstrap
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.data import load_cohort
from afpe_monai.data.cases import Case
from afpe_monai.data.feret import feret_diameters
from afpe_monai.data.masks import bounding_box
from afpe_monai.data.scan_types import FERET_TASK
from afpe_monai.errors import InputError
from afpe_monai.files import write_json

DATASETS = ("adrenalmnist3d_64", "vesselmnist3d_64")
STEPS = (1, 3, 5)


def measure(cases: Sequence[Case], step: int) -> np.ndarray:
    """The minimum and maximum diameter of each mask, from every `step`-th slice."""
    diameters = []
    for case in tqdm(cases, f"Step {step}", leave=False, disable=None):
        mask = np.asarray(case.scan)[..., ::step] > 0
        affine = np.diag(np.multiply(case.spacing, (1, 1, step)))
        diameters.append(feret_diameters(mask[bounding_box(mask)], affine) if mask.any() else (0, 0))
    return np.array(diameters)


def calibrate(measured: np.ndarray, train_measured: np.ndarray, train_true: np.ndarray) -> np.ndarray:
    """Correct each diameter by the straight line that fits the training masks best."""
    columns = zip(measured.T, train_measured.T, train_true.T, strict=True)
    return np.column_stack([np.polyval(np.polyfit(x, y, 1), values) for values, x, y in columns])


def score_hulls(dataset: str, diameters: dict[tuple[str, int], np.ndarray]) -> Iterator[dict[str, Any]]:
    true = diameters["test", 1]
    ids = [str(row) for row in range(len(true))]
    for step in STEPS:
        raw = diameters["test", step]
        calibrated = calibrate(raw, diameters["train", step], diameters["train", 1])
        for variant, predicted in (("hull", raw), ("hull, calibrated", calibrated)):
            estimates = bootstrap(Predictions(FERET_TASK, ids, predicted, true))
            metrics = {name: estimate.to_json() for name, estimate in estimates.items()}
            yield {"variant": variant, "dataset": dataset, "anisotropy": step, "metrics": metrics}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"the folder with {' and '.join(DATASETS)}")
    parser.add_argument("output", type=Path, help="the JSON file to write")
    arguments = parser.parse_args()
    parts = list(product(("train", "test"), STEPS))
    try:
        diameters = {}
        for dataset in DATASETS:
            splits = load_cohort("mask", arguments.data, dataset=dataset).splits
            diameters[dataset] = {(split, step): measure(splits[split], step) for split, step in parts}
        diameters["both"] = {part: np.vstack([diameters[name][part] for name in DATASETS]) for part in parts}
        runs = [run for dataset, each in diameters.items() for run in score_hulls(dataset, each)]
        record = {
            "format_version": 1,
            "metric": "r2",
            "synthetic": False,
            "variants": {run["variant"]: {} for run in runs},
            "runs": {"{variant} {dataset} {anisotropy}".format(**run): run for run in runs},
        }
        write_json(arguments.output, record)
    except InputError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
