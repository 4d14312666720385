"""Train, evaluate and predict with organ3d_afpe. `scripts/demo` runs this; options go to training."""

import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from monai.bundle import run

from afpe_monai import InputError
from afpe_monai.cli import main as afpe_monai
from afpe_monai.data import load_cohort
from afpe_monai.files import read_json
from afpe_monai.terminal import print_error, typed_text
from afpe_monai.workflow import Bundle

QUICK_RECIPE = ("--epochs", "12", "--val_interval", "3", "--train_tokens", "96")
EXAMPLES = 4


def train(folder: Path, options: list[str]) -> None:
    config = str(Bundle.find("organ3d_afpe").config("train"))
    command = [sys.executable, "-W", "ignore:parsing config_file", "-m", "monai.bundle", "run", "training"]
    # Of a repeated option Fire keeps the last, which is the user's.
    command += ["--config_file", config, "--output_dir", str(folder), *QUICK_RECIPE, *options]
    if status := subprocess.run(command, check=False).returncode:
        sys.exit(status)


def save_examples(trained: Bundle, folder: Path) -> list[str]:
    """A few test cases as files, each named after its true class."""
    config = read_json(trained.config("train"))
    cohort = load_cohort(
        "volume", config["dataset_dir"], config["manifest"], config["dataset"], phantoms=config["phantoms"]
    )
    cases, files = cohort.splits["test"], []
    folder.mkdir(exist_ok=True)
    for case in cases[:: max(len(cases) // EXAMPLES, 1)][:EXAMPLES]:
        file = case.scan
        if isinstance(file, np.ndarray):
            file = folder / f"{case.id}_true_{cohort.task.outputs[np.argmax(case.target)]}.npy"
            np.save(file, case.scan)
        files.append(str(file))
    return files


def main() -> None:
    folder = Path(typed_text("output_dir") or time.strftime("runs/demo-%Y%m%d-%H%M%S"))
    print("1/3  Training", flush=True)
    train(folder, sys.argv[1:])

    print("\n2/3  Evaluating on the test split", flush=True)
    trained, results = Bundle(folder), folder / "evaluation"
    configs = [str(trained.config(name)) for name in ("train", "evaluate")]
    run("evaluation", config_file=configs, output_dir=results, overwrite=True)

    print("\n3/3  Predicting", flush=True)
    files = save_examples(trained, folder / "examples")
    outputs = ["--output", str(folder / "examples.csv"), "--heatmaps", str(folder / "heatmaps")]
    afpe_monai(["predict", str(folder), *files, *outputs])

    print(f"\nThe report is {results / 'report.html'}. Next, train on real CT (a download of 33 MB):")
    print(f"  {shlex.quote(str(Path(__file__).with_suffix('')))} --dataset_dir data --download True")


if __name__ == "__main__":
    try:
        main()
    except (InputError, RuntimeError, KeyboardInterrupt) as error:
        print_error(type(error), error, error.__traceback__)
        sys.exit(1)
