"""Rewrite OrganMNIST3D as NIfTI files of mixed spacing and field of view, with a manifest.

Usage: python scripts/mix_organs.py MEDMNIST_DIR OUTPUT_DIR
"""

import sys
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

from afpe_monai.data import load_cohort
from afpe_monai.tables import write_table

LEAST_FIELD_OF_VIEW = 0.6
COARSEST = (1.5, 4.0)  # in the plane and across slices, in source voxels


def rescan(volume: np.ndarray, voxel_mm: float, random: np.random.Generator) -> nibabel.Nifti1Image:
    """A random part of `volume`, sampled on a random coarser grid."""
    step = random.uniform(1, COARSEST)[[0, 0, 1]]
    whole = np.array(volume.shape) - 1
    counts = (whole * random.uniform(LEAST_FIELD_OF_VIEW, 1, 3) // step).astype(int) + 1
    start = random.uniform(0, whole - (counts - 1) * step)
    values = ndimage.affine_transform(volume, step, start, tuple(counts), order=1)
    return nibabel.Nifti1Image(values, np.diag([*(step * voxel_mm * [-1, -1, 1]), 1]))


def main(source: Path, output: Path) -> None:
    cohort, random, rows = load_cohort("volume", source, dataset="organmnist3d"), np.random.default_rng(0), []
    output.mkdir(parents=True, exist_ok=True)
    for split, cases in cohort.splits.items():
        for case in cases:
            name = f"{split}_{case.id}.nii"
            rescan(case.scan, case.spacing[0], random).to_filename(output / name)
            rows.append((name, split, cohort.task.outputs[np.argmax(case.target)]))
    write_table(output / "mixed_organs.csv", ("image", "split", "label"), rows)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
