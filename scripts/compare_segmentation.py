"""Train five networks on ACDC for the same CPU time each, over three seeds. Repeat the command to go on.

Usage: OMP_NUM_THREADS=1 .venv/bin/python scripts/compare_segmentation.py ACDC_FOLDER OUTPUT [SECONDS]
"""

import logging
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ignite.engine import Events

from afpe_monai import Trainer
from afpe_monai.experiments.recipe import Recipe
from afpe_monai.experiments.study import study
from afpe_monai.files import read_json, write_json
from afpe_monai.workflow import Bundle

BUNDLE = Bundle.find("heart_mr_afpe")
# So short a run could not learn hearts at every angle, and mirrored.
WARP = "train#augmentation#0"
SHORT_RECIPE = {"pixel_size": 2.5, "image_size": 64, f"{WARP}#degrees": 20, f"{WARP}#flip": 0}
UNETR = {
    "_target_": "UNETR",
    "in_channels": "@num_channels",
    "out_channels": "@num_outputs",
    "img_size": "$[*@grid_size, @slices]",
    "feature_size": 8,
    "hidden_size": 96,
    "mlp_dim": 192,
    "num_heads": 4,
}
VARIANTS: dict[str, dict[str, Any]] = {
    "ours": {},
    "no attention": {"network_def#num_layers": 0},
    "no positions": {"encoding": "none"},
    "DynUNet": read_json(BUNDLE.config("baseline")),
    "UNETR": {"network_def": UNETR, "slices": 16, "batch_size": 1},  # Its patches are 16 slices deep.
}
WARM_STEPS, TIMED_STEPS = 3, 15


class StepsTimedError(Exception):
    """Ends a run that was begun only to time it."""


def epoch_seconds(recipe: Recipe, overrides: dict[str, Any]) -> float:
    """CPU time, which other programs on the machine disturb less than they do the clock."""
    trainer, times = Trainer(recipe.resolve(overrides | {"output_dir": None})), []

    @trainer.on(Events.ITERATION_COMPLETED)
    def lap() -> None:
        times.append(time.process_time())
        if len(times) == WARM_STEPS + TIMED_STEPS:
            raise StepsTimedError

    with suppress(StepsTimedError):
        trainer.run()
    return (times[-1] - times[WARM_STEPS - 1]) / TIMED_STEPS * trainer.state.epoch_length


def main(data: str, output: str, seconds: str = "120") -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    recipe = Recipe(BUNDLE, [], {"dataset_dir": data, **SHORT_RECIPE})
    if not (file := Path(output) / "variants.json").is_file():
        epochs = {
            name: max(round(float(seconds) / epoch_seconds(recipe, v)), 1) for name, v in VARIANTS.items()
        }
        write_json(
            file, {name: VARIANTS[name] | {"epochs": n, "val_interval": n} for name, n in epochs.items()}
        )
    print(study(recipe, Path(output), read_json(file)))


if __name__ == "__main__":
    main(*sys.argv[1:])
