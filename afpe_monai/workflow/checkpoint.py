"""Handlers that save an engine's state, and load it."""

import logging
from dataclasses import dataclass
from typing import Any

from ignite.engine import Engine, Events
from torch import nn

from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.weights import load_strictly, read_weights
from afpe_monai.files import load_tensors, save_tensors
from afpe_monai.versioning import check_format, stamp
from afpe_monai.workflow.distributed import rank
from afpe_monai.workflow.optimization import AverageWeights
from afpe_monai.workflow.run import TrainingRun

logger = logging.getLogger(__name__)


@dataclass
class Checkpoint:
    """Keep the weights, optimiser and history. The schedule and the random state follow from the epoch.

    List it after `BestModel`: a run that dies between the two then repeats the epoch, and loses nothing.
    """

    run: TrainingRun
    average: AverageWeights

    def attach(self, engine: Engine) -> None:
        if self.run.resume:
            engine.add_event_handler(Events.STARTED, self._restore)
        if rank() == 0:
            engine.add_event_handler(Events.EPOCH_COMPLETED, self._save)

    def _save(self, engine: Any) -> None:
        content = {
            **stamp("checkpoint"),
            "network": self.average.trained.state_dict(),
            "average": self.average.network.state_dict(),
            "optimizer": engine.optimizer.state_dict(),
            "history": engine.state.history,
        }
        save_tensors(content, self.run.output.checkpoint)

    def _restore(self, engine: Any) -> None:
        path = self.run.output.checkpoint
        if not path.is_file():
            logger.info("No epoch of this run has finished yet, so it starts from the beginning.")
            return
        content = check_format("checkpoint", load_tensors(path), path)
        load_strictly(self.average.trained, content["network"], path)
        load_strictly(self.average.network, content["average"], path)
        engine.optimizer.load_state_dict(content["optimizer"])
        engine.state.history = content["history"]
        engine.state.epoch = len(engine.state.history)
        engine.state.iteration = engine.state.epoch * engine.state.epoch_length
        logger.info("Resuming after epoch %d of %d.", engine.state.epoch, engine.state.max_epochs)


@dataclass
class WeightsLoader:
    """MONAI's `CheckpointLoader` for a bundle's weights, with the checks and messages of `load_weights`."""

    network: nn.Module
    bundle: Bundle

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._load)

    def _load(self) -> None:
        load_strictly(self.network, read_weights(self.bundle), self.bundle.weights)
