"""An epoch through a real bundle, on phantoms, beside bare steps on the very same batches."""

import logging
import tempfile
import time
from collections import Counter
from typing import Any

from common import print_header, print_row, seconds
from ignite.engine import Events
from monai.bundle import ConfigWorkflow

from afpe_monai.workflow import Bundle

RECIPES = [
    ("organ3d_afpe", "paper", {"phantoms": 200, "image_size": 28}),
    ("organ3d_afpe", None, {"phantoms": 1400}),
    ("feret_mlp", "paper", {"phantoms": 600}),
    ("feret_mlp", None, {"phantoms": 600}),
    ("chestx_afpe", "small", {"phantoms": 600}),
    ("echonet_afpe", "small", {"phantoms": 200}),
]


class Stopwatch:
    """Splits the second epoch, which has no validation, into its parts, and keeps its batches."""

    def __init__(self, trainer: Any) -> None:
        self.spent: Counter[str] = Counter()
        self.batches: list[tuple] = []
        self._trainer, self._prepare, self._last = trainer, trainer.prepare_batch, 0.0
        trainer.prepare_batch = self._prepare_batch
        trainer.add_event_handler(Events.GET_BATCH_STARTED, lambda: self._charge("steps and handlers"))
        trainer.add_event_handler(Events.GET_BATCH_COMPLETED, lambda: self._charge("loading"))
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: self._charge("steps and handlers"))
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: self._charge("saving"))

    def _prepare_batch(self, *arguments: Any, **options: Any) -> tuple:
        batch = self._prepare(*arguments, **options)
        self._charge("augmenting")
        if self._trainer.state.epoch == 2:
            self.batches.append(batch)
        return batch

    def _charge(self, part: str) -> None:
        before, self._last = self._last, time.perf_counter()
        if self._trainer.state.epoch == 2:
            self.spent[part] += self._last - before


def measure(name: str, overlay: str | None, settings: dict[str, Any], folder: str) -> list[str]:
    files = [str(Bundle.find(name).config(part)) for part in ("train", overlay) if part]
    workflow: Any = ConfigWorkflow(
        files,
        run_id="training",
        workflow_type="train",
        output_dir=folder,
        epochs=3,
        val_interval=3,
        **settings,
    )
    logging.disable(logging.WARNING)
    workflow.initialize()
    trainer = workflow.trainer
    watch = Stopwatch(trainer)
    workflow.run()

    def bare_steps() -> None:
        for image, target, _, geometry in watch.batches:
            trainer.optimizer.zero_grad()
            trainer.loss_function(
                trainer.inferer(image, trainer.network.train(), **geometry), target
            ).backward()
            trainer.optimizer.step()

    bare, epoch = seconds(bare_steps), watch.spent.total()
    shares = [f"{watch.spent[part] / bare:.2f}×" for part in ("loading", "augmenting", "saving")]
    return [name, f"{overlay or 'train'}.json", f"{epoch:.1f}", f"{epoch / bare:.2f}×", *shares]


def main() -> None:
    print_header("Bundle", "Recipe", "Epoch, s", "Against bare steps", "Loading", "Augmenting", "Saving")
    for recipe in RECIPES:
        with tempfile.TemporaryDirectory() as folder:
            print_row(measure(*recipe, folder))


if __name__ == "__main__":
    main()
