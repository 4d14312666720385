"""What happened in each epoch, and which epoch's weights to keep."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.handlers import ProgressBar
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from afpe_monai.encodings import AFPE
from afpe_monai.errors import InputError
from afpe_monai.files import write_json, writing
from afpe_monai.tasks.base import higher_is_better
from afpe_monai.versioning import stamp
from afpe_monai.workflow.distributed import rank
from afpe_monai.workflow.run import TrainingRun
from afpe_monai.workflow.steps import DIVERGED

logger = logging.getLogger(__name__)


class History:
    """Show progress, and record each epoch in `state.history`, the log, history.json and TensorBoard."""

    def __init__(self, run: TrainingRun, validator: Engine, network: nn.Module) -> None:
        self.run = run
        self.validator = validator
        self.learned = [
            part for part in network.modules() if isinstance(part, AFPE) and part.log_gain.requires_grad
        ]
        self._losses: list[Tensor] = []
        self._started = 0.0
        self._board: SummaryWriter | None = None

    def attach(self, engine: Any) -> None:
        engine.state.history = []
        if rank() == 0:
            ProgressBar(disable=None).attach(engine, output_transform=_shown_loss)
        engine.add_event_handler(Events.EPOCH_STARTED, self._start)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._add_loss)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._record)
        engine.add_event_handler(Events.COMPLETED, self._close)

    def _close(self) -> None:
        if self._board is not None:
            self._board.close()

    def _start(self) -> None:
        self._losses, self._started = [], time.perf_counter()

    def _add_loss(self, engine: Any) -> None:
        self._losses.append(_loss_in(engine.state.output))

    def _record(self, engine: Any) -> None:
        state, losses = engine.state, torch.stack(self._losses).tolist()
        if not math.isfinite(sum(losses)):
            raise InputError(DIVERGED)
        if state.epoch == state.max_epochs and self.validator.state.epoch != state.epoch:
            self.validator.run(state.epoch)  # the last epoch counts whatever the interval
        scores = self.validator.state.metrics if self.validator.state.epoch == state.epoch else {}
        self.run.validation = getattr(self.validator.state, "collector", None)
        wanted = {*self.run.cohort.task.headline, self.run.key_metric}
        shown = {"loss": sum(losses) / len(losses)}
        shown.update({f"val_{name}": value for name, value in scores.items() if name in wanted})
        for encoding in self.learned:
            shown.update({f"scale_{axis}": scale for axis, scale in enumerate(encoding.scales.tolist())})
        row = {"epoch": state.epoch, **shown, "learning_rate": engine.optimizer.param_groups[0]["lr"]}
        state.history.append(row)
        if rank() == 0:
            values = "  ".join(f"{name} {value:.4f}" for name, value in shown.items() if "rmse" not in name)
            seconds = time.perf_counter() - self._started
            logger.info("Epoch %d/%d  %s  (%.1f s)", state.epoch, state.max_epochs, values, seconds)
            self._write(state.history)

    def _write(self, history: Sequence[Mapping[str, float]]) -> None:
        rows = [
            {name: value if math.isfinite(value) else None for name, value in row.items()} for row in history
        ]
        write_json(self.run.output.history_file, {**stamp("history"), "epochs": rows})
        *_, row = history
        with writing(self.run.log_folder):
            if self._board is None or self._board.log_dir != str(self.run.log_folder):
                self._close()
                self._board = SummaryWriter(str(self.run.log_folder), purge_step=int(row["epoch"]))
            for name in row.keys() - {"epoch"}:
                self._board.add_scalar(name, row[name], row["epoch"])
            self._board.flush()


class BestModel:
    """Save the weights of the epoch with the best validation score so far, as a bare state dict."""

    def __init__(self, run: TrainingRun, network: nn.Module) -> None:
        self.run = run
        self.network = network

    def attach(self, engine: Engine) -> None:
        if rank() == 0:
            engine.add_event_handler(Events.EPOCH_COMPLETED, self._save)
            engine.add_event_handler(Events.COMPLETED, self._announce)

    def _save(self, engine: Any) -> None:
        best = best_epoch(engine.state.history, self.run.key_metric)
        if best is engine.state.history[-1]:
            self.run.keep(self.network, best)

    def _announce(self, engine: Any) -> None:
        metric = self.run.key_metric
        best = best_epoch(engine.state.history, metric)
        if best is None:
            raise InputError(f"No epoch had a finite validation {metric}, so no model was kept.")
        mark = " on SYNTHETIC data" if self.run.cohort.synthetic else ""
        logger.info(
            "Kept epoch %d, with validation %s %.4f%s.", best["epoch"], metric, best[f"val_{metric}"], mark
        )


def best_epoch(history: Sequence[Mapping[str, float]], metric: str) -> Mapping[str, float] | None:
    """The row with the best finite validation score; of equal ones, the latest."""
    key, sign = f"val_{metric}", 1 if higher_is_better(metric) else -1
    scored = [row for row in history if math.isfinite(row.get(key, math.nan))]
    return max(reversed(scored), key=lambda row: sign * row[key], default=None)


def _loss_in(output: Any) -> Tensor:
    """With `decollate`, each case of the batch holds a copy."""
    return torch.as_tensor((output[0] if isinstance(output, list) else output)["loss"]).detach().reshape(())


def _shown_loss(output: Any) -> dict[str, float]:
    """Reading a GPU's would make each step wait for it."""
    return {"loss": loss.item()} if (loss := _loss_in(output)).is_cpu else {}
