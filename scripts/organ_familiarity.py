"""Measure which inputs organ3d_afpe flags as unfamiliar. With --write, store its statistics first.

Usage: python scripts/organ_familiarity.py DATA [--write]

DATA holds medmnist/organmnist3d.npz, nifti/ct_abdomen.nii.gz and nifti/ct_abdomen_organs.nii.gz.
"""

import argparse
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from afpe_monai import Predictor
from afpe_monai.bundle.config import resolve
from afpe_monai.bundle.folder import Bundle
from afpe_monai.data.cases import Case
from afpe_monai.workflow.datasets import prepare
from afpe_monai.workflow.run import fit_detector

BUNDLE = "organ3d_afpe"
# TotalSegmentator's labels. Lung lobes are parts of the model's classes, so they count as neither kind.
ORGANS = {1: "spleen", 2: "kidney-right", 3: "kidney-left", 5: "liver", 7: "pancreas"}
LUNG_LOBES = range(10, 15)
GREYS_PER_HU = 255 / 400
RANDOM = np.random.default_rng(0)


def other_contrast(volume: np.ndarray) -> np.ndarray:
    gain, offset = RANDOM.choice([0.8, 1.2]), RANDOM.choice([-20, 20]) * GREYS_PER_HU
    return (volume - 127.5) * gain + 127.5 + offset


def noisy(volume: np.ndarray) -> np.ndarray:
    return volume + RANDOM.normal(0, 20 * GREYS_PER_HU, volume.shape)


def thick(volume: np.ndarray) -> np.ndarray:
    return volume.reshape(*volume.shape[:2], -1, 4).mean(axis=-1)


SCANNERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "contrast ±20% and brightness ±20 HU": other_contrast,
    "noise of 20 HU": noisy,
    "four slices averaged into one": thick,
    "all three": lambda volume: noisy(thick(other_contrast(volume))),
}


def report(name: str, predictor: Predictor, cases: Sequence[Case]) -> None:
    predictions = predictor.predict(cases)
    flagged = np.array(predictions.unfamiliar) != ""
    row = f"{name}: {flagged.sum()} of {len(cases)} flagged ({flagged.mean():.1%})"
    if cases[0].target is not None:
        right = predictions.predicted.argmax(axis=1) == np.argmax([case.target for case in cases], axis=1)
        row += f"; named rightly: {right[flagged].sum()} flagged, {right[~flagged].sum()} others"
    else:
        sure = predictions.predicted.max(axis=1) > 0.9
        row += f"; over 0.9: {sure.sum()}, of which {(sure & ~flagged).sum()} unflagged"
        row += f"; unflagged labels: {np.array([case.label for case in cases])[~flagged].tolist()}"
    print(row, flush=True)


def main(data: Path, write: bool) -> None:
    logging.getLogger("afpe_monai.data").setLevel(logging.ERROR)
    bundle = Bundle.find(BUNDLE)
    config = prepare(resolve(bundle, overrides={"dataset_dir": data / "medmnist"}, stage="evaluation"))
    splits = config.objects["cohort"].splits
    if write:
        fit_detector(Predictor(config), config.build("validate#dataset"), splits["train"]).write(bundle)

    predictor = Predictor(BUNDLE, device="cpu")
    parts = predictor.find_cases(data / "nifti/ct_abdomen.nii.gz", data / "nifti/ct_abdomen_organs.nii.gz")
    others = [case for case in parts if case.label not in {*ORGANS, *LUNG_LOBES}]
    report("The CT's other structures", predictor, others)
    report("The CT's lung lobes", predictor, [case for case in parts if case.label in LUNG_LOBES])
    report("The CT's five organs", predictor, [case for case in parts if case.label in ORGANS])
    report("Test split", predictor, splits["test"])
    for name, rescan in SCANNERS.items():
        cases = [
            replace(case, scan=rescan(np.asarray(case.scan)).clip(0, 255).round().astype(np.uint8))
            for case in splits["test"]
        ]
        report(f"Test split, {name}", predictor, cases)
    for step in (4, 7):
        report(
            f"Test split, --anisotropy {step}",
            Predictor(BUNDLE, device="cpu", anisotropy=step),
            splits["test"],
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--write", action="store_true")
    main(**vars(parser.parse_args()))
