"""The peak memory of `afpe-monai predict` for a segmenter on one generated CT."""

import argparse
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import print_header, print_row
from labels import write_files

from afpe_monai import Case, Scan, fit

# A child's own `ru_maxrss` would start at that of this process.
MEASURED = """
import atexit, sys, time
from pathlib import Path
from afpe_monai.cli import main
peak = lambda: Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
atexit.register(lambda: print(time.process_time(), peak()))
main()
"""


def save_segmenter(folder: Path, structures: int) -> None:
    """Barely trained, at the size that `plan` gives such a CT."""
    random = np.random.default_rng(0)
    cells = np.arange(256).reshape(8, 8, 4)
    labels = np.kron(cells * (cells <= structures), np.ones((8, 8, 8), int))
    scans = (
        Scan.from_array(random.normal(-100, 20, labels.shape) + 2 * labels, (1.6, 1.6, 1)) for _ in "abcd"
    )
    cases = [Case(scan, target=labels) for scan in scans]
    settings = {"features": [16, 32, 64, 128, 128], "intensity": "hu", "largest_piece": True}
    fit(cases, bundle="segment_afpe", steps=20, **settings).save(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=[512, 512, 600])
    parser.add_argument("--structures", type=int, nargs="+", default=[3, 117])
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        scan, _ = write_files(Path(name), options.shape)
        print_header("Structures", "CPU-seconds", "Peak memory, GB")
        for count in options.structures:
            save_segmenter(Path(name, str(count)), count)
            command = [sys.executable, "-c", MEASURED, "predict", str(count), scan, "--segmentations", "out"]
            output = subprocess.run(command, cwd=name, check=True, stdout=subprocess.PIPE, text=True).stdout
            seconds, kibibytes = map(float, output.split()[-2:])
            print_row([str(count), f"{seconds:.0f}", f"{kibibytes * 1024 / 1e9:.2f}"])


if __name__ == "__main__":
    main()
