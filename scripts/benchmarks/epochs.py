"""An epoch through a real bundle, on phantoms, beside bare steps on the very same batches."""

import logging
import tempfile
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import fire
from common import config_of, print_header, print_row, seconds
from ignite.engine import Events

from afpe_monai import Trainer

RECIPES = [
    ("organ3d_afpe", "paper", {"phantoms": 88, "anisotropy": 8}),
    ("chestx_afpe", "paper", {"phantoms": 90, "batch_size": 16}),
    ("echonet_afpe", "paper", {"phantoms": 20, "batch_size": 2}),
    ("feret_mlp", "paper", {"phantoms": 1200}),
    ("organ3d_afpe", None, {"phantoms": 1400}),
    ("feret_mlp", None, {"phantoms": 1200}),
    ("segment_afpe", None, {"phantoms": 60}),
    ("chestx_afpe", "small", {"phantoms": 1200}),
    ("echonet_afpe", "small", {"phantoms": 400}),
]
TIMED_EPOCH = 2  # The first warms up, and the last validates.


class EpochTimedError(Exception):
    """Ends the run once there is nothing more to learn from it."""


class Stopwatch:
    """Splits an epoch into its parts. A bare step follows each real one, so that drift hits both alike."""

    def __init__(self, trainer: Any) -> None:
        self.spent: Counter[str] = Counter()
        self.bare = 0.0
        self._trainer, self._inferer, self._last = trainer, trainer.inferer, 0.0
        self._geometry: dict[str, Any] = {}
        trainer.inferer = self._infer
        trainer.add_event_handler(Events.GET_BATCH_STARTED, lambda: self._charge("steps and handlers"))
        trainer.add_event_handler(Events.GET_BATCH_COMPLETED, lambda: self._charge("loading"))
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._end_step)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._end_epoch)

    def _infer(self, image: Any, network: Any, **geometry: Any) -> Any:
        self._geometry = geometry
        self._charge("augmenting")
        return self._inferer(image, network, **geometry)

    def _end_step(self) -> None:
        self._charge("steps and handlers")
        if self._trainer.state.epoch == TIMED_EPOCH:
            self.bare += seconds(self._bare_step)
            self._last = time.perf_counter()

    def _end_epoch(self) -> None:
        self._charge("saving")
        if self._trainer.state.epoch == TIMED_EPOCH:
            raise EpochTimedError

    def _bare_step(self) -> None:
        trainer, batch = self._trainer, self._trainer.state.output
        with trainer.precision.autocast(len(batch["image"])):
            output = self._inferer(batch["image"], trainer.network, **self._geometry)
        trainer.loss_function(output.float(), batch["label"]).backward()
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()

    def _charge(self, part: str) -> None:
        before, self._last = self._last, time.perf_counter()
        if self._trainer.state.epoch == TIMED_EPOCH:
            self.spent[part] += self._last - before


def measure(name: str, overlay: str | None, settings: dict[str, Any], folder: str) -> list[str]:
    length = {"epochs": TIMED_EPOCH + 1, "val_interval": TIMED_EPOCH + 1}
    trainer = Trainer(config_of(name, overlay, output_dir=folder, **settings, **length))
    watch = Stopwatch(trainer)
    with suppress(EpochTimedError):
        trainer.run()
    epoch, cases = watch.spent.total(), len(trainer.dataset)
    shares = [f"{watch.spent[part] / watch.bare:.2f}×" for part in ("loading", "augmenting", "saving")]
    return [
        name,
        f"{overlay or 'train'}.json",
        f"{1e3 * watch.bare / cases:,.1f}",
        f"{epoch / watch.bare:.2f}×",
        *shares,
    ]


def main(*names: str) -> None:
    logging.disable(logging.WARNING)
    print_header("Bundle", "Recipe", "Bare step, ms per case", "Epoch", "Loading", "Augmenting", "Saving")
    for recipe in (each for each in RECIPES if not names or each[0] in names):
        with tempfile.TemporaryDirectory() as folder:
            print_row(measure(*recipe, folder))


if __name__ == "__main__":
    fire.Fire(main)
