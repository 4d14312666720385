"""Putting an encoding into MONAI's own transformers."""

import inspect
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference
from monai.networks.blocks import PatchEmbeddingBlock
from torch import Tensor, nn

from afpe_monai.encodings.base import grid_indices
from afpe_monai.encodings.scales import Scales
from afpe_monai.errors import InputError
from afpe_monai.networks.patches import pad_to_patches, patch_grid
from afpe_monai.networks.positions import Positions, name_axes

Network = TypeVar("Network", bound=nn.Module)


def use_encoding(
    network: Network,
    encoding: str = "afpe",
    scales: Scales | None = None,
    *,
    coordinates: str = "normalized",
    spacing: float | Sequence[float] | None = None,
    axes: Sequence[str] | None = None,
    img_size: Sequence[int] | None = None,
    **options: Any,
) -> Network:
    """Replace the position table of MONAI's `ViT`, `UNETR` or `ViTAutoEnc`, in place, and return `network`.

    The patch projection keeps its weights. To load a saved state dict, make the same call first.

    Args:
        network: Any network that holds a `PatchEmbeddingBlock`.
        encoding: "afpe", "ifpe", "lfpe", "spe", "learnable" or "none".
        scales: One per axis or one for all; with physical coordinates also lengths, as in "20 mm".
        coordinates: "normalized" or "physical". Physical ones take the spacing from each `MetaTensor`, also
            inside `sliding_window_inference` and the inferers that call it.
        spacing: For all axes or for each, the spacing of inputs that carry none: plain tensors, and
            `MetaTensor`s whose affine is MONAI's default and comes from no file's header.
        axes: The name of each axis, saved with the weights. One named "time" is in seconds.
        img_size: Sizes the table of "learnable".
        options: `seed`, `temperature`, `learn_scales` and `tied_axes`, as for `AFPEViT`.
    """
    names = [
        name for name, module in network.named_modules() if name and isinstance(module, PatchEmbeddingBlock)
    ]
    if not names:
        raise InputError(
            f"{type(network).__name__} holds no PatchEmbeddingBlock whose encoding could be replaced."
        )
    for name in names:
        block: Any = network.get_submodule(name)
        patch_size, table = _patch_size(block), block.position_embeddings
        positions = Positions(
            table.shape[-1],
            name_axes(len(patch_size), axes),
            encoding,
            coordinates,
            scales,
            grid_size=patch_grid(list(img_size), patch_size) if img_size else None,
            **options,
        )
        network.set_submodule(name, EncodedPatchEmbedding(block, positions, spacing).to(table.device))
    return network


class EncodedPatchEmbedding(nn.Module):
    """MONAI's patch projection, followed by positions that are computed on each call."""

    patch_voxels: Tensor
    spacing: Tensor | None

    def __init__(
        self, block: PatchEmbeddingBlock, positions: Positions, spacing: float | Sequence[float] | None
    ) -> None:
        super().__init__()
        self.patch_size = _patch_size(block)
        self.is_convolution = block.proj_type == "conv"
        self.patch_embeddings = block.patch_embeddings
        self.positions = positions
        self.dropout = block.dropout
        self.register_buffer("patch_voxels", torch.tensor(self.patch_size), persistent=False)
        per_axis = [spacing] * len(self.patch_size) if isinstance(spacing, int | float) else spacing
        self.register_buffer("spacing", None if spacing is None else torch.tensor(per_axis), persistent=False)
        self.train(block.training)

    def forward(self, image: Tensor) -> Tensor:
        spacing = self.spacing
        if not torch.jit.is_scripting():
            spacing = self._spacing_of(image)
        shape = list(image.shape[2:])
        indices = grid_indices(patch_grid(shape, self.patch_size), image.device).unsqueeze(0)
        size = torch.tensor(shape, device=image.device)
        coordinates = self.positions.locate_patches(indices, self.patch_voxels, size, spacing, None)
        tokens = self.patch_embeddings(pad_to_patches(image, self.patch_size))
        if self.is_convolution:
            tokens = tokens.flatten(2).transpose(1, 2)
        return self.dropout(tokens + self.positions(coordinates).to(tokens.dtype))

    @torch.jit.unused
    def _spacing_of(self, image: Tensor) -> Tensor | None:
        if not self.positions.physical:
            return None
        axes = list(range(len(self.patch_size)))
        scans, rows, axes = (image, None, axes) if isinstance(image, MetaTensor) else _window_source(axes)
        if scans is not None:
            affine, meta = scans.affine.reshape(-1, *scans.affine.shape[-2:]), scans.meta
            # The identity means 1 mm, but it is also what MONAI gives a PNG or an array.
            is_default = self.spacing is not None or "filename_or_obj" in meta
            is_own = (affine != torch.eye(affine.shape[-1])).flatten(1).any(dim=1)
            is_own |= "original_affine" in meta or not is_default
            is_own = torch.as_tensor(meta.get("has_spacing", is_own)).reshape(-1, 1)
            spacing = affine[:, :-1, axes].norm(dim=1)
            if not is_own.all():
                spacing = spacing.where(is_own, self._stated_spacing().to(spacing))
            return (spacing if rows is None or len(spacing) == 1 else spacing[rows]).to(image.device)
        return self._stated_spacing()

    @torch.jit.unused
    def _stated_spacing(self) -> Tensor:
        if self.spacing is None:
            raise InputError(
                "This input has no spacing. Pass a MetaTensor with an affine, or give `spacing`."
            )
        return self.spacing


def _window_source(axes: list[int]) -> tuple[MetaTensor | None, list[int] | None, list[int]]:
    """Inside `sliding_window_inference`: the scans' metadata, each window's scan, and the scans' `axes`.

    MONAI hands the network plain tensors and has no hook for their metadata, so it is read from the caller.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not sliding_window_inference.__code__:
        frame = frame.f_back
    if frame is None:
        return None, None, axes
    scans, windows, size = (frame.f_locals[name] for name in ("temp_meta", "unravel_slice", "roi_size"))
    if len(size) > len(axes):  # `SliceInferer` removes the axis along which a window is one voxel thick.
        axes = [axis for axis, voxels in enumerate(size) if voxels > 1]
    return scans, [window[0].start for window in windows], axes


def _patch_size(block: PatchEmbeddingBlock) -> list[int]:
    projection: Any = block.patch_embeddings
    return list(projection.kernel_size if block.proj_type == "conv" else projection[0].axes_lengths.values())
