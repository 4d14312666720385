"""Loading from the cache beside decoding, and short commands beside importing MONAI."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import SETUPS, print_header, print_row, race
from monai.transforms import Compose
from PIL import Image

from afpe_monai.data import CachedCases, dataset, load_cohort
from afpe_monai.data.cases import Case
from afpe_monai.workflow.datasets import reading


def radiographs(folder: Path) -> list[Case]:
    """Phantoms enlarged to the 1024² of NIH's files."""
    cases = []
    for case in load_cohort("radiograph", phantoms=60).splits["train"]:
        file = folder / f"{len(cases)}.png"
        Image.open(case.scan).resize((1024, 1024), Image.Resampling.BICUBIC).save(file)
        cases.append(Case(file, case.target, id=case.id))
    return cases


def time_loading(name: str, cases: list[Case]) -> None:
    config = SETUPS[name].config()
    steps, sampling = reading(config), config.build("train#sampling")
    uncached = dataset.Preprocessor(Compose([*steps, *sampling]))
    in_memory, on_disk = (
        CachedCases(cases, steps, sampling),
        CachedCases(cases, steps, sampling, memory_budget=0),
    )
    in_memory.find_problems()
    times = race(
        {
            "decoding": lambda: [uncached(case) for case in cases],
            "memory": lambda: [in_memory[index] for index in range(len(cases))],
            "disk": lambda: [on_disk[index] for index in range(len(cases))],
        },
        rounds=3,
    )
    print_row([name, *(f"{1e3 * t / len(cases):.2f} ({times['decoding'] / t:.0f}×)" for t in times.values())])


def time_commands(folder: Path) -> None:
    def python(*arguments: str, check: bool = True) -> None:
        subprocess.run([sys.executable, *arguments], cwd=folder, check=check, capture_output=True)

    np.save(folder / "volume.npy", np.random.default_rng(0).integers(0, 255, (64, 64, 64), np.uint8))
    np.save(folder / "mask.npy", np.pad(np.ones((30, 20, 9), np.uint8), 2))
    command = str(Path(sys.executable).with_name("afpe-monai"))
    times = race(
        {
            "import monai": lambda: python("-c", "import monai"),
            "predict on one volume": lambda: python(
                command, "predict", "organ3d_afpe", "volume.npy", "--axes", "LPS"
            ),
            "feret on one mask": lambda: python(command, "feret", "mask.npy", "--spacing", "1"),
            "--help": lambda: python(command, "--help"),
            "a mistyped option": lambda: python(command, "predict", "--heatmap", check=False),
        },
        rounds=3,
    )
    print_header("Command", "Seconds")
    for name, time in times.items():
        print_row([name, f"{time:.2f}"])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AFPE_MONAI_CACHE"] = folder
        print_header("Data", "Decoding, ms", "Cached in memory, ms", "Cached on disk, ms")
        time_loading("chestx", radiographs(Path(folder)))
        time_loading("echonet", load_cohort("video", phantoms=30).splits["train"])
        time_commands(Path(folder))


if __name__ == "__main__":
    main()
