"""An encoding together with the frame that its coordinates are measured in."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from afpe_monai.encodings import build_encoding
from afpe_monai.encodings.base import centred_origin, normalized_coordinates, physical_coordinates
from afpe_monai.encodings.factory import SCALED_ENCODINGS
from afpe_monai.encodings.scales import Scales, scales_from_lengths, states_lengths
from afpe_monai.errors import InputError, unknown_name

COORDINATES = ("normalized", "physical")
TIME_AXIS = "time"
DEFAULT_AXES = {1: ("x",), 2: ("row", "column"), 3: ("x", "y", "z"), 4: (TIME_AXIS, "x", "y", "z")}
FRAME_BYTES = 128


class Positions(nn.Module):
    """Encodes positions, and refuses weights that were trained in another frame.

    The frame (encoding, kind of coordinates, axis order and units) is saved as text in a byte tensor,
    because MONAI's loaders accept only tensors in a state dict.

    Args:
        dim: Number of features.
        axes: The name of each axis. One named "time" is in seconds, the others in mm.
        encoding: One of `afpe_monai.encodings.ENCODINGS`.
        coordinates: "normalized" (0 to 1 on each axis) or "physical" (mm and seconds).
        scales: Numbers, or with physical coordinates correlation lengths such as "20 mm, 20 mm, 0.2 s".
        options: Passed on to `build_encoding`.
    """

    frame: Tensor

    def __init__(
        self,
        dim: int,
        axes: Sequence[str],
        encoding: str,
        coordinates: str,
        scales: Scales | None,
        **options: Any,
    ) -> None:
        super().__init__()
        if coordinates not in COORDINATES:
            raise unknown_name("coordinates", coordinates, COORDINATES)
        self.physical = coordinates == "physical"
        units = ["s" if axis == TIME_AXIS else "mm" for axis in axes]
        numbers = self._numeric_scales(encoding, scales, units)
        self.encoding = build_encoding(encoding, dim, len(axes), numbers, **options)

        labels = (
            [f"{axis} [{unit}]" for axis, unit in zip(axes, units, strict=True)] if self.physical else axes
        )
        frame = f"{encoding.rpartition('.')[2]} on {coordinates} {', '.join(labels)}".encode()[:FRAME_BYTES]
        self.register_buffer("frame", torch.tensor(list(frame.ljust(FRAME_BYTES)), dtype=torch.uint8))

    def _numeric_scales(self, encoding: str, scales: Scales | None, units: Sequence[str]) -> Any:
        if self.physical and encoding == "learnable":
            raise InputError("'learnable' is a table over a grid, so it needs normalized coordinates.")
        if self.physical and scales is None and encoding in SCALED_ENCODINGS:
            raise InputError(f"With physical coordinates, {encoding!r} needs scales, such as '20 mm'.")
        if scales is None or not states_lengths(scales):
            return scales
        numbers = scales_from_lengths(scales, units)
        if not self.physical:
            raise InputError(f"The scales {scales!r} are lengths, which need coordinates 'physical'.")
        return numbers

    def forward(self, coordinates: Tensor) -> Tensor:
        return self.encoding(coordinates)

    def locate_patches(
        self, indices: Tensor, patch_size: Tensor, size: Tensor, spacing: Tensor | None, origin: Tensor | None
    ) -> Tensor:
        """Coordinates for patch `indices` `(batch or 1, patches, axes)`, of images of `size` voxels.

        `size`, `spacing` and `origin` are `(axes,)` or `(batch, axes)`.
        """
        size = size.unsqueeze(-2)
        if not self.physical:
            if self.encoding.reads_indices:
                return indices.float()
            return normalized_coordinates(indices, (size + patch_size - 1) // patch_size)
        if spacing is None:
            raise InputError("Physical coordinates need the image's spacing: call network(image, spacing).")
        if not torch.jit.is_scripting():
            check_spacing(spacing, self.encoding.axes)
        spacing = spacing.float().unsqueeze(-2)
        first = centred_origin(size, spacing) if origin is None else origin.float().unsqueeze(-2)
        return physical_coordinates(indices, patch_size, spacing, first)

    def extra_repr(self) -> str:
        return _text(self.frame)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        saved = state_dict.get(prefix + "frame")
        if saved is not None and _text(saved) != _text(self.frame):
            raise InputError(f"The weights are for {_text(saved)}, but the network uses {_text(self.frame)}.")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def name_axes(spatial_dims: int, axes: Sequence[str] | None) -> Sequence[str]:
    """`axes`, checked against `spatial_dims`, or the usual names for that many."""
    if spatial_dims not in DEFAULT_AXES:
        raise InputError(f"spatial_dims must be 1 to {len(DEFAULT_AXES)}, not {spatial_dims}.")
    if axes is not None and len(axes) != spatial_dims:
        raise InputError(f"Got {len(axes)} axis names for {spatial_dims} axes.")
    return axes or DEFAULT_AXES[spatial_dims]


def _text(frame: Tensor) -> str:
    return bytes(frame.to(torch.uint8).flatten().tolist()).decode(errors="replace").strip()


@torch.jit.unused
def check_spacing(spacing: Tensor, axes: int) -> None:
    if torch.compiler.is_compiling():  # a graph cannot branch on values
        return
    may_wait = spacing.is_cpu or not torch.is_grad_enabled()  # reading a GPU's would stall each training step
    if spacing.shape[-1:] != (axes,) or (may_wait and not (spacing.isfinite() & (spacing > 0)).all()):
        raise InputError(f"Spacing must be {axes} positive numbers per image; got {spacing.tolist()}.")
