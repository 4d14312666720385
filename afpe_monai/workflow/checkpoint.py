"""Handlers that save an engine's state, and load it."""

import logging
from dataclasses import dataclass
from typing import Any

from ignite.engine import Engine, Events
from torch import nn

from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.weights import load_strictly, read_weights
from afpe_monai.errors import InputError
from afpe_monai.networks.backbone import find_backbone
from afpe_monai.tensor_files import load_tensors, save_tensors
from afpe_monai.versioning import check_format, stamp
from afpe_monai.workflow.distributed import rank
from afpe_monai.workflow.optimization import AverageWeights
from afpe_monai.workflow.precision import AutocastInferer
from afpe_monai.workflow.run import TrainingRun

logger = logging.getLogger(__name__)


@dataclass
class Checkpoint:
    """Keep the weights, optimiser and history. The schedule and the random state follow from the epoch.

    List it after `BestModel`: a run that dies between the two then repeats the epoch, and loses nothing.
    The frozen weights of a pretrained backbone are left out, since a resumed run loads them as the first did.
    """

    run: TrainingRun
    average: AverageWeights

    def attach(self, engine: Engine) -> None:
        backbone = find_backbone(self.average.trained)
        frozen = {weight for weight in backbone.parameters() if not weight.requires_grad} if backbone else ()
        self._frozen = {
            name: each for name, each in self.average.trained.named_parameters() if each in frozen
        }
        self._digest = backbone.digest() if backbone else None
        if self.run.resume:
            engine.add_event_handler(Events.STARTED, self._restore)
        if rank() == 0:
            engine.add_event_handler(Events.EPOCH_COMPLETED, self._save)

    def _save(self, engine: Any) -> None:
        content = {
            **stamp("checkpoint"),
            "network": self._changing(self.average.trained),
            "average": self._changing(self.average.network),
            "frozen": self._digest,
            "optimizer": engine.optimizer.state_dict(),
            "history": engine.state.history,
            "bfloat16": getattr(engine.inferer, "bfloat16", None),
        }
        save_tensors(content, self.run.output.checkpoint)

    def _changing(self, network: nn.Module) -> dict[str, Any]:
        return {name: value for name, value in network.state_dict().items() if name not in self._frozen}

    def _restore(self, engine: Any) -> None:
        path = self.run.output.checkpoint
        if not path.is_file():
            logger.info("No epoch of this run has finished yet, so it starts from the beginning.")
            return
        content = check_format("checkpoint", load_tensors(path), path)
        if content.get("frozen") != self._digest:
            raise InputError("Cannot resume: the backbone's frozen weights differ. Restore those of the run.")
        load_strictly(self.average.trained, self._frozen | content["network"], path)
        load_strictly(self.average.network, self._frozen | content["average"], path)
        engine.optimizer.load_state_dict(content["optimizer"])
        if isinstance(engine.inferer, AutocastInferer) and engine.inferer.amp == "auto":
            engine.inferer.bfloat16 = content.get("bfloat16")
            if (own := self.run.config.get("amp")) in (True, False, "always"):
                engine.inferer.amp = own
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
