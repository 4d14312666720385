"""Time and peak memory of a whole run of one epoch, at a tenth of a data set's size and at all of it.

The inputs have the paper's sizes and the network is tiny, so that this measures the handling of data. The
cache, in the temporary folder, needs 15 GB.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fire
from common import print_header, print_row

from afpe_monai.data import load_cohort
from afpe_monai.tables import write_table
from afpe_monai.workflow import Bundle

DATA_SETS = {"chestx_afpe": ("radiograph", 112_000), "echonet_afpe": ("video", 10_000)}
TINY = {"hidden_size": 16, "mlp_dim": 16, "num_layers": 1, "num_heads": 1, "dim_head": 16, "train_tokens": 8}


def write_manifest(kind: str, count: int, folder: Path) -> Path:
    """List `count` links to a few phantoms. Each is decoded and cached as a file of its own."""
    cohort = load_cohort(kind, phantoms=60)
    cases, rows = cohort.cases("all"), []
    for row in range(count):
        case = cases[row % len(cases)]
        link = folder / f"{row}{case.scan.suffix}"
        link.symlink_to(case.scan)
        rows.append((link.name, *case.target))
    write_table(folder / "list.csv", ("image", *cohort.task.outputs), rows)
    return folder / "list.csv"


def measure(name: str, count: int, folder: Path) -> list[str]:
    command = [sys.executable, "-m", "monai.bundle", "run", "training", "--epochs", "1"]
    command += ["--config_file", str(Bundle.find(name).config("train")), "--output_dir", str(folder / "run")]
    command += ["--manifest", str(write_manifest(DATA_SETS[name][0], count, folder))]
    command += ["--train#augmentation", "[]", *(f"--network_def#{key}={size}" for key, size in TINY.items())]
    start, environment = time.perf_counter(), {**os.environ, "AFPE_MONAI_CACHE": str(folder / "cache")}
    _, status, usage = os.wait4(subprocess.Popen(command, env=environment).pid, 0)
    if status:
        sys.exit(f"The run of {name} failed.")
    cache = sum(entry.stat().st_size for entry in (folder / "cache").rglob("*.pt"))
    figures = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return [
        name,
        f"{count:,}",
        *(f"{each:.0f}" for each in figures),
        f"{usage.ru_maxrss / 1e6:.1f}",
        f"{cache / 1e9:.1f}",
    ]


def main(*names: str) -> None:
    print_header("Bundle", "Cases", "Seconds", "CPU seconds", "Peak memory, GB", "Cache, GB")
    for name in names or DATA_SETS:
        for count in (DATA_SETS[name][1] // 10, DATA_SETS[name][1]):
            with tempfile.TemporaryDirectory() as folder:
                print_row(measure(name, count, Path(folder)))


if __name__ == "__main__":
    fire.Fire(main)
