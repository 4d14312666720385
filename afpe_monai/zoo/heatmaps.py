"""Pictures of where the class token looks."""

import math
import re
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional

from afpe_monai.data.batches import Batch
from afpe_monai.data.scans import ScanType
from afpe_monai.errors import InputError
from afpe_monai.files import atomic_path
from afpe_monai.networks import AFPEViT
from afpe_monai.networks.patches import patch_grid
from afpe_monai.workflow.steps import PrepareBatch
from afpe_monai.zoo.predictor import Predictor

MAX_PANELS = 8
PANELS_PER_ROW = 4
OPACITY = 0.65


class HeatmapWriter:
    """Writes one PNG for each case: the network's input, under the last block's attention."""

    def __init__(self, predictor: Predictor, folder: Path) -> None:
        if not isinstance(predictor.network, AFPEViT):
            raise InputError(f"{predictor.bundle.name} has no attention to show. Leave out --heatmaps.")
        self.predictor = predictor
        self.folder = folder
        self._names: set[str] = set()

    def write(self, batch: Batch, caption: str) -> None:
        image, _, _, geometry = PrepareBatch()(batch, self.predictor.device)
        middle = len(image) // 2  # of a video's clips
        heat = attention_map(self.predictor.network, image, geometry)[middle].cpu().numpy()
        panels = _panels(image[middle, 0].cpu().numpy(), heat, self.predictor.scan)
        name = Path(batch["id"][0]).name
        figure = _draw(panels, f"{'SYNTHETIC  ' * self.predictor.bundle.synthetic}{name[-60:]}\n{caption}")
        with atomic_path(self.folder / self._unused_name(name)) as scratch:
            figure.savefig(scratch, dpi=100)

    def _unused_name(self, name: str) -> str:
        stem = candidate = re.sub(r"[^\w.-]+", "_", name)[-100:]
        copies = 1
        while candidate.lower() in self._names:
            copies += 1
            candidate = f"{stem}_{copies}"
        self._names.add(candidate.lower())
        return f"{candidate}.attention.png"


@torch.no_grad()
def attention_map(network: AFPEViT, image: Tensor, geometry: dict[str, Tensor]) -> Tensor:
    """The class token's attention, averaged over heads, at each voxel. 1 means an even share."""
    size = list(image.shape[2:])
    attention = network.forward_features(image, **geometry)[1].mean(dim=1, keepdim=True)
    grid = (attention / attention.mean(dim=-1, keepdim=True)).unflatten(
        -1, patch_grid(size, network.patch_size)
    )
    mode = "bilinear" if len(size) == 2 else "trilinear"
    smooth = functional.interpolate(
        grid, scale_factor=[float(side) for side in network.patch_size], mode=mode
    )
    return smooth[:, 0][(slice(None), *map(slice, size))]


def _panels(image: np.ndarray, heat: np.ndarray, scan: ScanType) -> list[tuple[str, np.ndarray, np.ndarray]]:
    if image.ndim == 2:
        return [("input", image, np.zeros_like(heat)), ("attention", image, heat)]
    if scan.has_slices:  # axial slices as radiologists see them: front up, the patient's left on the right
        image, heat = image.T, heat.T
    chosen = np.unique(np.linspace(0, len(image) - 1, MAX_PANELS).round().astype(int))
    return [(f"{'slice' if scan.has_slices else 'frame'} {i}", image[i], heat[i]) for i in chosen]


def _draw(panels: list[tuple[str, np.ndarray, np.ndarray]], title: str) -> Figure:
    columns, rows = min(len(panels), PANELS_PER_ROW), math.ceil(len(panels) / PANELS_PER_ROW)
    side = 3.6 if len(panels) <= 2 else 2.3
    figure = Figure(figsize=(max(side * columns, 5) + 1, side * rows + 0.8), layout="constrained")
    figure.suptitle(title, parse_math=False, fontsize=10)
    _, images, heats = zip(*panels, strict=True)
    peak = max(float(np.percentile(heats, 99.5)), 2.0)
    for place, (label, image, heat) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, place)
        axes.imshow(image, cmap="gray", vmin=np.min(images), vmax=np.max(images))
        shown = axes.imshow(heat, cmap="plasma", vmin=0, vmax=peak, alpha=OPACITY * (heat / peak).clip(0, 1))
        axes.set_title(label, fontsize=9)
        axes.set_axis_off()
    figure.colorbar(shown, ax=figure.axes, shrink=0.7, label="attention, in even shares")
    return figure
