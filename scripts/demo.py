"""Train, evaluate and predict with organ3d_afpe. `scripts/demo` runs this; options go to training."""

import argparse
import shlex
import time
from pathlib import Path

import numpy as np

from afpe_monai.bundle.config import resolve
from afpe_monai.bundle.folder import Bundle
from afpe_monai.cli import main as afpe_monai
from afpe_monai.experiments.plan import quietly
from afpe_monai.workflow.datasets import load_data

QUICK_RECIPE = ("--epochs", "12", "--val_interval", "3", "--train_tokens", "96")
EXAMPLES = 4


def save_examples(trained: Bundle, folder: Path) -> list[str]:
    """A few test cases as files, each named after its true class, and any option that `predict` needs."""
    with quietly():
        cohort = load_data(resolve(trained, stage="evaluation"))
    cases, files = cohort.splits["test"], []
    folder.mkdir(exist_ok=True)
    for case in cases[:: max(len(cases) // EXAMPLES, 1)][:EXAMPLES]:
        file = case.scan
        if isinstance(file, np.ndarray):
            file = folder / f"{case.id}_true_{cohort.task.outputs[np.argmax(case.target)]}.npy"
            np.save(file, case.scan)
        files.append(str(file))
    return files + ["--axes", "LPS"] * isinstance(cases[0].scan, np.ndarray)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--output_dir", "--output", type=Path, default=time.strftime("runs/demo-%Y%m%d-%H%M%S")
    )
    own, options = parser.parse_known_args()
    folder = own.output_dir
    print("1/2  Training, and scoring the test split", flush=True)
    # Of a repeated setting the last counts, which is the user's.
    afpe_monai(["train", "organ3d_afpe", "--output", str(folder), *QUICK_RECIPE, *options])

    print("\n2/2  Predicting", flush=True)
    inputs = save_examples(Bundle(folder), folder / "examples")
    outputs = ["--output", str(folder / "examples.csv"), "--heatmaps", str(folder / "heatmaps")]
    afpe_monai(["predict", str(folder), *inputs, *outputs])

    print(
        f"\nThe report is {folder / 'evaluation/report.html'}. Next, train on real CT (a download of 33 MB):"
    )
    print(f"  {shlex.quote(str(Path(__file__).with_suffix('')))} --dataset_dir data --download True")


if __name__ == "__main__":
    main()
