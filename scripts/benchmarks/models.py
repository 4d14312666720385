"""The heart models and the cache of a backbone's features, on generated inputs of real sizes."""

import argparse
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

import av
import nibabel
import numpy as np
import torch
from common import config_of, inference_step, print_header, print_row, race
from monai.networks.nets import DynUNet

from afpe_monai import Predictor, Trainer
from afpe_monai.data import collate, load_cohort
from afpe_monai.data.batches import geometry_of
from afpe_monai.data.readers import read_video

# A short-axis stack of ACDC's usual size.
STACK, SPACING = (216, 256, 10), (1.56, 1.56, 10)


def planned_dynunet() -> DynUNet:
    """By nnU-Net's rules for such slices: 2D, halved down to a side of 7, with 32 to 512 features."""
    strides, filters = [1, 2, 2, 2, 2, 2], [32, 64, 128, 256, 512, 512]
    return DynUNet(2, 1, 4, [3] * len(strides), strides, strides[1:], filters)


def time_mr(folder: Path) -> None:
    scan = folder / "stack.nii.gz"
    voxels = np.random.default_rng(0).integers(0, 400, STACK, np.int16)
    nibabel.save(nibabel.Nifti1Image(voxels, np.diag([*SPACING, 1])), scan)
    predictor = Predictor("heart_mr_afpe", device="cpu")
    times = race(
        {
            "ours": lambda: predictor.predict(scan),
            "DynUNet": inference_step(planned_dynunet(), torch.rand(STACK[2], 1, 224, 256)),
        },
        rounds=5,
    )
    print_header("One MR stack", "Seconds")
    print_row(["heart_mr_afpe, from the file to volumes", f"{times['ours']:.2f}"])
    print_row(
        ["DynUNet, the network alone", f"{times['DynUNet']:.2f} ({times['DynUNet'] / times['ours']:.1f}×)"]
    )


def time_echo(folder: Path, cine: Path | None) -> None:
    frames = read_video(cine or load_cohort("video", phantoms=20).splits["train"][0].scan)[0]
    predictor = Predictor("heart_echo_afpe", device="cpu")
    print_header("heart_echo_afpe, on 200 frames of H.264", "Frames a second", "EF")
    for width, height in ((112, 112), (800, 600)):
        video = folder / f"{width}.mp4"
        with av.open(video, "w") as container:
            stream: Any = container.add_stream("h264", 50, width=width, height=height)
            for index in range(200):
                frame = av.VideoFrame.from_ndarray(frames[index % len(frames)].numpy(), "gray")
                container.mux(stream.encode(frame.reformat(width, height)))
            container.mux(stream.encode())
        times = race({"ours": lambda video=video: predictor.predict(video)}, rounds=3)
        [[ef]] = predictor.predict(video).predicted
        print_row([f"{width} × {height}", f"{200 / times['ours']:.0f}", f"{ef:.0f}"])


def time_features() -> None:
    trainer = Trainer(config_of("organ3d_afpe", "pretrained", output_dir=None, phantoms=44, anisotropy=4))
    dataset, network, optimizer = trainer.dataset, trainer.model, trainer.optimizer

    def epoch(sample: Any) -> None:
        for indices in torch.arange(len(dataset)).split(32):
            batch = collate([sample(index) for index in indices.tolist()])
            network.train()(batch["image"], **geometry_of(batch)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    times = race({"cached": lambda: epoch(dataset.__getitem__), "computed": lambda: epoch(dataset.images)}, 3)
    print_header("An epoch of organs, with features", "ms per case")
    for name, time in times.items():
        print_row([name, f"{1e3 * time / len(dataset):.1f} ({time / times['cached']:.0f}×)"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cine", type=Path, help="An apical echo. A phantom gets no EF, so it skips some work."
    )
    cine = parser.parse_args().cine
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AFPE_MONAI_CACHE"] = folder
        time_mr(Path(folder))
        time_echo(Path(folder), cine)
        time_features()


if __name__ == "__main__":
    main()
