"""`predict` and `feret` on one generated CT, with few labels and with many."""

import argparse
import io
import logging
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
from common import print_header, print_row, race

from afpe_monai.workflow.inference import predict
from afpe_monai.zoo.feret import measure_feret

COUNTS = (3, 117)
CELLS = 5  # Along each axis, with an ellipsoid in each.


def save(values: np.ndarray, path: Path) -> Path:
    nibabel.save(nibabel.Nifti1Image(values, np.diag([0.8, 0.8, 1, 1])), path)
    return path


def write_files(folder: Path, shape: list[int]) -> tuple[Path, dict[int, Path]]:
    """A noisy CT, and for each count a label map of its first organs."""
    sides = [count // CELLS for count in shape]
    x, y, z = np.ix_(*(np.linspace(-1.05, 1.05, side) for side in sides))
    labels = np.zeros(shape, np.uint8)
    for label, cell in zip(range(1, max(COUNTS) + 1), np.ndindex(CELLS, CELLS, CELLS), strict=False):
        box = tuple(slice(place * side, (place + 1) * side) for place, side in zip(cell, sides, strict=True))
        labels[box] = (x**2 + y**2 + z**2 < 1) * label
    scan = np.random.default_rng(0).integers(-130, -70, shape, np.int16) + labels * np.int16(2)
    masks = {count: save(labels * (labels <= count), folder / f"{count}.nii.gz") for count in COUNTS}
    return save(scan, folder / "ct.nii.gz"), masks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=[512, 512, 600])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="Time only the commands that hold this word.")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        scan, masks = write_files(folder, options.shape)
        commands = {
            "predict organ3d_afpe": lambda mask: predict("organ3d_afpe", [scan], folder / "a.csv", mask=mask),
            "predict feret_mlp": lambda mask: predict("feret_mlp", [mask], folder / "b.csv"),
            "feret": lambda mask: measure_feret([mask], folder / "c.csv"),
        }
        print_header("Command, without imports", *(f"{count} labels, s" for count in COUNTS), "Ratio")
        for command, run in commands.items():
            if options.only not in command:
                continue
            contenders = {str(count): partial(run, mask) for count, mask in masks.items()}
            with redirect_stdout(io.StringIO()):
                few, many = race(contenders, options.rounds).values()
            print_row([command, f"{few:.1f}", f"{many:.1f}", f"{many / few:.1f}"])


if __name__ == "__main__":
    main()
