"""How alike an encoding makes two positions: the paper's Figure 1."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from matplotlib.figure import Figure
from torch.nn import functional

from afpe_monai.analysis.canvas import new_panels, plain
from afpe_monai.encodings import PositionEncoding, build_encoding
from afpe_monai.errors import InputError


def similarity_map(encoding: PositionEncoding, grid_size: Sequence[int]) -> np.ndarray:
    """The cosine similarity of every patch of the grid to the central one, in the grid's shape."""
    with torch.no_grad():
        features = functional.normalize(encoding.on_grid(grid_size), dim=-1)
        return (features @ features[tuple(size // 2 for size in grid_size)]).cpu().numpy()


def similarity_maps(
    encodings: Mapping[str, PositionEncoding], grid_size: Sequence[int], axes: tuple[int, int] = (0, -1)
) -> Figure:
    """A panel for each titled encoding: the plane through the central patch, with `axes` down and across."""
    count = len(grid_size)
    plane = {axis % count for axis in axes if -count <= axis < count}
    if len(plane) != 2:
        raise InputError(f"A map needs two different axes of the grid {list(grid_size)}, not {list(axes)}.")
    down, across = (axis % count for axis in axes)
    through_centre = tuple(slice(None) if axis in plane else size // 2 for axis, size in enumerate(grid_size))

    figure, panels = new_panels(len(encodings), columns=4, size=(2.4, 2.4))
    for panel, (title, encoding) in zip(panels, encodings.items(), strict=True):
        similarity = similarity_map(encoding, grid_size)[through_centre]
        image = panel.imshow(
            similarity if down < across else similarity.T, cmap="magma", vmin=0, vmax=1, interpolation="none"
        )
        panel.set_title(plain(title), fontsize=10)
        panel.set(xticks=[], yticks=[], frame_on=False)
        panel.set_xlabel(f"axis {across}", fontsize=9)
        panel.set_ylabel(f"axis {down}", fontsize=9)
    figure.colorbar(image, ax=panels, label="Similarity to the centre", extend="min", shrink=0.8, pad=0.02)
    return figure


def encodings_at(
    scales: Sequence[float], *more_scales: Sequence[float], dim: int = 768, seed: int = 0
) -> dict[str, PositionEncoding]:
    """SPE, IFPE, and one AFPE for each set of scales, under titles for `similarity_maps`."""
    axes = len(scales)
    encodings = {
        "SPE": build_encoding("spe", dim, axes),
        "IFPE, scale 1": build_encoding("ifpe", dim, axes, seed=seed),
    }
    for each in (scales, *more_scales):
        title = "AFPE, scales " + ", ".join(f"{scale:.3g}" for scale in each)
        encodings[title] = build_encoding("afpe", dim, axes, each, seed=seed)
    return encodings
