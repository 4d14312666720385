"""A whole training step, from loading a batch to updating the weights, beside that of an earlier commit."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from common import print_header, print_row

ROOT = Path(__file__).resolve().parents[2]
RELEASE_0_2_0 = "c1436dc"
WARM_STEPS = 2
RECIPES = [
    ("organ3d_afpe", "train", {"phantoms": 184}),
    ("organ3d_afpe", "paper", {"phantoms": 88, "batch_size": 4, "anisotropy": 8}),
    ("chestx_afpe", "paper", {"phantoms": 60, "batch_size": 4}),
    ("echonet_afpe", "small", {"phantoms": 24, "batch_size": 4}),
    ("feret_mlp", "train", {"phantoms": 100, "batch_size": 8}),
]


@contextmanager
def stepping(checkout: Path, folder: Path, steps: int) -> Iterator[Callable[[], float]]:
    """A function that takes the next step of `RECIPES`, and returns its seconds."""
    folder.mkdir()
    with (
        (folder / "log.txt").open("w") as log,
        subprocess.Popen(  # Two versions of a package cannot share a process.
            [sys.executable, Path(__file__).with_name("stepper.py"), json.dumps(RECIPES), str(steps)],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(checkout), "AFPE_MONAI_CACHE": str(folder / "cache")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as worker,
    ):

        def step() -> float:
            print(file=worker.stdin, flush=True)
            if not (line := worker.stdout.readline()):
                sys.exit(f"The step failed in {checkout}:\n{Path(log.name).read_text()}")
            return float(line)

        yield step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=RELEASE_0_2_0)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    steps = WARM_STEPS + options.rounds
    with tempfile.TemporaryDirectory() as name:
        archive, earlier = Path(name, "earlier.tar"), Path(name, "earlier")
        subprocess.run(["git", "-C", ROOT, "archive", "--output", archive, options.commit], check=True)
        shutil.unpack_archive(archive, earlier)
        print_header("Bundle", "Recipe", "Now, ms", f"{options.commit}, ms")
        with (
            stepping(ROOT, Path(name, "now"), steps) as now,
            stepping(earlier, Path(name, "then"), steps) as then,
        ):
            for bundle, recipe, _ in RECIPES:
                laps = [(now(), then()) for _ in range(steps)]  # in turns, so that drift hits both alike
                ours, theirs = (1e3 * median(times) for times in zip(*laps[WARM_STEPS:], strict=True))
                print_row([bundle, f"{recipe}.json", f"{ours:,.1f}", f"{theirs:,.1f} ({theirs / ours:.2f}×)"])


if __name__ == "__main__":
    main()
