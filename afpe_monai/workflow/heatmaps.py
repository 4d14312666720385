"""Pictures of where the class token looks."""

import io
import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from ignite.engine import Events
from matplotlib.figure import Figure
from torch import Tensor

from afpe_monai.data.batches import Batch, geometry_of, to_device
from afpe_monai.data.scan_types import ScanType
from afpe_monai.data.transforms.base import source_indices
from afpe_monai.data.writing import output_names
from afpe_monai.errors import InputError
from afpe_monai.files import atomic_path
from afpe_monai.networks.vit import Encoder
from afpe_monai.workflow.evaluator import Evaluator
from afpe_monai.workflow.predictor import Predictor

MAX_PANELS = 8
PANELS_PER_ROW = 4
OPACITY = 0.65


class HeatmapWriter:
    """An `Evaluator`'s handler. It draws each case's input under the last block's attention."""

    def __init__(self, predictor: Predictor, folder: Path) -> None:
        if not isinstance(predictor.network, Encoder):
            raise InputError(f"{predictor.bundle.root.name} has no attention to show. Leave out --heatmaps.")
        self.predictor, self.network, self.folder = predictor, predictor.network, folder

    def attach(self, engine: Evaluator) -> None:
        cases = list(engine.data_loader)
        # Its stem is all of an id's last part, which for a label of a mask ends in #LABEL.
        names = output_names([Path(re.sub(r"[^\w./\\:-]+", "_", f"{case.id}.png")) for case in cases])
        self.names = dict(zip((case.id for case in cases), names, strict=True))
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._write)

    def _write(self, engine: Evaluator) -> None:
        outcomes, samples = engine.state.output["outcomes"], engine.samples
        if not outcomes or outcomes[0].logits is None:
            return
        batch, predictor = to_device(engine.state.batch, self.predictor.device), self.predictor
        middle = len(batch["id"]) // 2  # of a video's clips
        sample = samples[middle] if isinstance(samples, Sequence) else samples
        caption = engine.gather(outcomes, predictor.decisions.calibration_temperature).describe(0)
        case, scans = outcomes[0].id, sample.get("scans", [sample])
        for series, heat in attention_maps(self.network, batch, middle).items():
            image, name = scans[series]["image"], "".join(predictor.inputs.series[series : series + 1])
            panels = _panels(
                image.as_tensor()[0].numpy(), heat.cpu().numpy(), predictor.scan, source_indices(image)
            )
            title = f"{'SYNTHETIC  ' * predictor.model.synthetic}{case[-60:]}  {name}".strip()
            _draw(panels, f"{title}\n{caption}").savefig(picture := io.BytesIO(), format="png", dpi=100)
            stem = self.names[case] + re.sub(r"[^\w.-]+", "_", name and f".{name}")
            self._save(stem, Path(case).absolute().parent.name, picture.getvalue())

    def _save(self, name: str, folder: str, content: bytes) -> None:
        """If another picture has the name, the scan's folder goes before it, and then a number behind it."""
        longer = name if name.startswith(f"{folder}_") else f"{folder}_{name}"
        for stem in itertools.chain([name, longer], (f"{longer}_{n}" for n in itertools.count(2))):
            path = self.folder / f"{stem}.attention.png"
            if not path.exists() or self.predictor.config.settings.overwrite or path.read_bytes() == content:
                with atomic_path(path) as scratch:
                    scratch.write_bytes(content)
                return


@torch.no_grad()
def attention_maps(network: Encoder, batch: Batch, sample: int) -> dict[int, Tensor]:
    """By series, the class token's attention at each voxel, averaged over heads. 1 is an even share."""
    geometry = geometry_of(batch)
    covariates = geometry.pop("covariates", None)
    sequence, valid = network.embed(batch["image"], **geometry)
    attention = network.encode(sequence, valid, covariates)[1][sample].mean(dim=0)
    is_real = torch.ones_like(attention, dtype=torch.bool) if valid is None else valid[sample, 1:]
    rows = batch["slots"][sample].tolist() if "slots" in batch else [sample]
    shares, is_real = (each.view(len(rows), -1) for each in (attention / attention[is_real].mean(), is_real))
    sizes = (
        batch["size"].tolist() if "size" in batch else [list(batch["image"].shape[2:])] * len(batch["image"])
    )
    return {
        series: network.spread(shares[series, is_real[series]][None], sizes[row])[0]
        for series, row in enumerate(rows)
        if row >= 0
    }


def _panels(
    image: np.ndarray, heat: np.ndarray, scan: ScanType, source: np.ndarray
) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Some planes, each titled with its number in the file, into which `source` maps the voxels' indices."""
    if image.ndim == 2:
        return [("input", image, np.zeros_like(heat)), ("attention", image, heat)]
    axis, word = (2, "slice") if scan.has_slices else (0, "frame")
    row = source[np.abs(source[:3, axis]).argmax()]
    middle = (np.array(image.shape) - 1) / 2
    first = row[:3] @ middle - row[axis] * middle[axis] + row[3]
    if scan.has_slices:  # axial slices as radiologists see them: front up, the patient's left on the right
        image, heat = image.T, heat.T
    chosen = np.unique(np.linspace(0, len(image) - 1, MAX_PANELS).round().astype(int))
    return [(f"{word} {max(round(first + row[axis] * i), 0)}", image[i], heat[i]) for i in chosen]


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
