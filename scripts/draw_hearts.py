"""The README's picture of the two heart models, each on a test case.

Usage: .venv/bin/python scripts/draw_hearts.py DATA, which holds acdc/ and camus/
"""

import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image

from afpe_monai import Predictor
from afpe_monai.cardiac.beats import LEAST_HEIGHT, draw_contours
from afpe_monai.tables import read_table

IMAGES = Path(__file__).parents[1] / "docs" / "images"
MR_SIDE = 96


def first_test_cases(folder: Path) -> list[Path]:
    rows = [row for row in read_table(folder / "segmentation.csv").rows if row["split"] == "test"]
    return [folder / row["image"] for row in rows if row["patient_id"] == rows[0]["patient_id"]]


def segment(bundle: str, scans: list[Path], folder: Path) -> list[Path]:
    predictor = Predictor(bundle)
    return [
        folder / str(name)
        for name in predictor.predict(predictor.find_cases(scans), folder).facts["segmentation"]
    ]


def save(name: str, panels: list[tuple[np.ndarray, np.ndarray]]) -> None:
    strip = np.hstack([draw_contours(*map(np.ascontiguousarray, panel))[:LEAST_HEIGHT] for panel in panels])
    Image.fromarray(strip).save(IMAGES / name, quality=88)


def main(data: Path, scratch: Path) -> None:
    scan = first_test_cases(data / "acdc")[0]
    [file] = segment("heart_mr_afpe", [scan], scratch)
    image, labels = (np.asarray(nibabel.load(each).dataobj).astype(np.uint8) for each in (scan, file))
    marked = np.argwhere(labels)
    box = tuple(
        slice(middle - MR_SIDE // 2, middle + MR_SIDE // 2) for middle in marked.mean(axis=0)[:2].astype(int)
    )
    slices = np.linspace(marked[:, 2].min() + 1, marked[:, 2].max() - 1, 4).round().astype(int)
    save("heart-mr.jpg", [(image[box][..., index].T, labels[box][..., index].T) for index in slices])

    frames = first_test_cases(data / "camus")
    pairs = zip(frames, segment("heart_echo_afpe", frames, scratch), strict=True)
    save(
        "heart-echo.jpg",
        [tuple(np.asarray(Image.open(each).convert("L")) for each in pair) for pair in pairs],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
