"""A training step and a prediction of segment_afpe, beside those of baseline.json's DynUNet."""

import logging
from collections.abc import Callable
from typing import Any

import fire
import torch
from common import DEVICE, config_of, print_header, print_row, race

from afpe_monai import Trainer
from afpe_monai.data.batches import geometry_of

SETTINGS = {"phantoms": 10, "image_size": 112, "slices": 4, "batch_size": 3, "amp": False, "output_dir": None}
HEART = {"pixel_size": 1.5, "slice_step": 10}
SCAN = (1, 1, 224, 224, 10)


def contender(overlay: str | None) -> tuple[Callable[[], Any], Callable[[], Any]]:
    trainer = Trainer(config_of("segment_afpe", overlay, **SETTINGS, **HEART))
    inferer, scan = trainer.config.build("validate#inferer"), torch.randn(SCAN, device=DEVICE)
    spacing = torch.tensor([[1.5, 1.5, 10]], device=DEVICE)

    def step() -> None:
        batch = trainer.data_loader()
        output = trainer.model.train()(batch["image"], **geometry_of(batch))
        trainer.loss_function(output, batch["label"]).backward()
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()

    return step, torch.no_grad()(
        lambda: inferer(scan, trainer.model.eval(), spacing=spacing, plane=SCAN[2:4])
    )


def main(rounds: int = 5) -> None:
    logging.disable(logging.WARNING)
    works = {"AFPESegNet": contender(None), "DynUNet": contender("baseline")}
    times = [race({name: work[part] for name, work in works.items()}, rounds) for part in range(2)]
    print_header("Network", "Step, ms", "Prediction, ms")
    for name in works:
        print_row([name, *(f"{1e3 * each[name]:,.0f}" for each in times)])


if __name__ == "__main__":
    fire.Fire(main)
