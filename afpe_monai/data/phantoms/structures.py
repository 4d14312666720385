"""Thick-slice volumes or pictures with a label map: a bright ball in a darker shell, at many spacings."""

from pathlib import Path

import nibabel
import numpy as np
from PIL import Image

from afpe_monai.tables import write_table

STRUCTURES = {1: "shell", 4: "core"}
SIDE = 96


def write_structure_phantoms(folder: Path, count: int, seed: int, spatial_dims: int = 3) -> None:
    random, rows = np.random.default_rng(seed), []
    for index in range(count):
        spacing = np.array([*[random.uniform(0.8, 1.2)] * 2, random.uniform(4, 8)])
        shape = np.array([SIDE, SIDE, random.integers(8, 13)])
        centre = shape * spacing * random.uniform(0.4, 0.6, 3)
        distance = np.linalg.norm(np.moveaxis(np.indices(shape.tolist()), 0, -1) * spacing - centre, axis=-1)
        radius = random.uniform(14, 24)
        labels = np.select([distance < 0.65 * radius, distance < radius], [4, 1]).astype(np.uint8)
        image = np.select([labels == 4, labels == 1], [900, 500], 200) + random.normal(0, 40, shape)
        suffix = ".nii.gz" if spatial_dims == 3 else ".png"
        names = [f"{kind}_{index:04d}{suffix}" for kind in ("image", "labels")]
        if spatial_dims == 3:
            for name, values in zip(names, (image.astype(np.int16), labels), strict=True):
                nibabel.save(nibabel.Nifti1Image(values, np.diag([*spacing, 1])), folder / name)
        else:
            middle = round(centre[2] / spacing[2])
            for name, values in zip(names, (image.clip(0) / 5, labels), strict=True):
                Image.fromarray(values[..., middle].astype(np.uint8)).save(folder / name)
        rows.append((*names, index))
    write_table(folder / "segmentation.csv", ("image", "segmentation", "patient_id"), rows)
