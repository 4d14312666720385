"""Showing a training's progress: a bar, a line for each validation, history.json and TensorBoard."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Self

from ignite.engine import Engine, Events
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from afpe_monai.files import writing
from afpe_monai.workflow.distributed import rank
from afpe_monai.workflow.folder import RunFolder

logger = logging.getLogger(__name__)

LONGEST_SILENCE = 60  # Seconds without a line, where there is no bar.


class Progress(ExitStack):
    """For the time of one `Trainer.run`."""

    def __init__(self, trainer: Engine, folder: RunFolder | None) -> None:
        super().__init__()
        self.trainer, self.folder = trainer, folder
        self._first_epoch = trainer.state.epoch
        self._started = self._logged = time.perf_counter()
        self._boards: dict[str, SummaryWriter] = {}

    def __enter__(self) -> Self:
        state = self.trainer.state
        steps, hidden = (state.max_epochs or 0) * (state.epoch_length or 0), None if rank() == 0 else True
        self.bar = self.enter_context(
            tqdm(None, "Training", steps, leave=False, initial=state.iteration, unit="step", disable=hidden)
        )
        self.enter_context(
            self.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: self.bar.update())
        )
        return self

    def end_epoch(self, history: Sequence[Mapping[str, float]]) -> None:
        *_, row = history
        now, epoch, epochs = time.perf_counter(), int(row["epoch"]), self.trainer.state.max_epochs or 0
        is_due = self.bar.disable and now - self._logged > LONGEST_SILENCE
        if is_due or any(name.startswith("val_") for name in row):
            shown = [name for name in row if name not in ("epoch", "learning_rate") and "rmse" not in name]
            values = "  ".join(f"{name} {row[name]:.4f}" for name in shown)
            left = (now - self._started) / (epoch - self._first_epoch) * (epochs - epoch)
            with tqdm.external_write_mode():
                logger.info("Epoch %d/%d  %s  (%s left)", epoch, epochs, values, tqdm.format_interval(left))
            self._logged = now
        if self.folder:
            self._write(self.folder, history)

    def _write(self, folder: RunFolder, history: Sequence[Mapping[str, float]]) -> None:
        folder.current.write_history(history)
        logs, row = folder.current.root / "logs", history[-1]
        with writing(logs):
            if str(logs) not in self._boards:
                self._boards[str(logs)] = self.enter_context(
                    SummaryWriter(str(logs), purge_step=int(row["epoch"]))
                )
            for name in row.keys() - {"epoch"}:
                self._boards[str(logs)].add_scalar(name, row[name], row["epoch"])
            self._boards[str(logs)].flush()
