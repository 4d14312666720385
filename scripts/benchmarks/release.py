"""The default training step of the paper's networks, beside that of an earlier commit."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from common import SETUPS, print_header, print_row, race

ROOT = Path(__file__).parents[2]
RELEASE_0_1_0 = "75abc16"
# Each version's own benchmark builds its step, and takes one for each line that it reads.
WORKER = """
import sys
from common import SETUPS, seconds, training_step
setup = SETUPS[sys.argv[1]]
step = training_step(setup.network(), setup.batch(), *sys.argv[2:])
for _ in sys.stdin:
    print(seconds(step), flush=True)
"""


@contextmanager
def step_in(checkout: Path, *arguments: str) -> Iterator[Callable[[], None]]:
    """Two versions of a package cannot share a process."""
    paths = os.pathsep.join(map(str, (checkout, checkout / "scripts/benchmarks")))
    with subprocess.Popen(
        [sys.executable, "-W", "ignore", "-c", WORKER, *arguments],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": paths},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as worker:

        def step() -> None:
            print(file=worker.stdin, flush=True)
            if not worker.stdout.readline():
                raise SystemExit(f"The step failed in {checkout}.")

        yield step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=RELEASE_0_1_0)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive, earlier = Path(folder, "earlier.tar"), Path(folder, "earlier")
        subprocess.run(["git", "-C", ROOT, "archive", "--output", archive, options.commit], check=True)
        shutil.unpack_archive(archive, earlier)
        print_header("Network", "Now, ms", f"{options.commit}, ms")
        for name, setup in SETUPS.items():
            with step_in(ROOT, name, "auto") as now, step_in(earlier, name) as before:
                times = race({"now": now, "before": before}, options.rounds * (20 if name == "feret" else 1))
            ours, theirs = (1e3 * time / setup.batch_shape[0] for time in times.values())
            print_row([name, f"{ours:,.1f}", f"{theirs:,.1f} ({theirs / ours:.2f}×)"])


if __name__ == "__main__":
    main()
