"""Segmenting a scan of any size in bounded memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from monai.inferers import Inferer, sliding_window_inference
from torch import Tensor
from torch.nn import functional

from afpe_monai.errors import InputError

# For a network that takes any size: the widest window, and how many training crops deep one is.
WIDEST_WINDOW = 320
CROPS_DEEP = 3
FRAMES_AT_ONCE = 8


@dataclass
class SegmentWindows(Inferer):
    """Gives each voxel of the file's grid its most likely channel: `(batch, rows, columns, slices)`.

    MONAI's sliding windows cover one slab of slices at a time, so only that slab's logits ever exist.
    A network for images takes the frames of a video one by one.

    Args:
        crop: The size of a training crop. It is that of the windows, unless the network takes any size.
        overlap: The part of a window that the next one shares.
    """

    crop: Sequence[int]
    overlap: float = 0.5

    def __call__(self, inputs: Tensor, network: Callable, *, spacing: Tensor, plane: Sequence[int]) -> Tensor:
        stacks = inputs if inputs.dim() == 5 else inputs.unsqueeze(-1)
        size, is_flat = list(self.crop), len(self.crop) == 2
        # Frames are read one by one, so each lies together in memory.
        layout = (0, 3, 1, 2) if is_flat else (0, 1, 2, 3)
        labels = torch.empty_permuted((len(stacks), *plane, stacks.shape[-1]), layout, dtype=torch.uint8)
        if getattr(network, "takes_any_size", False):
            largest = [max(WIDEST_WINDOW, side) for side in size[:2]] + [CROPS_DEEP * n for n in size[2:]]
            size = list(map(min, largest, stacks.shape[2:]))
        for stack, steps, result in zip(stacks, spacing, labels, strict=True):
            predict = partial(self._predict, network=network, size=size, spacing=steps[None, : len(size)])
            for slab, kept in _slabs(
                stack.shape[-1], *((FRAMES_AT_ONCE, 0) if is_flat else (size[2], self.overlap))
            ):
                if is_flat:
                    logits = predict(stack[..., slab].movedim(-1, 0))
                else:
                    logits = predict(stack[None, ..., slab])[0].movedim(-1, 0)
                for index in kept:
                    result[..., index] = _most_likely(logits[index - slab.start], plane)
        return labels

    def _predict(self, images: Tensor, network: Callable, size: list[int], spacing: Tensor) -> Tensor:
        if list(images.shape[2:]) == size:
            logits = network(images, spacing=spacing)
        else:
            logits = sliding_window_inference(
                images, size, 2, network, self.overlap, "gaussian", spacing=spacing
            )
        if not logits.sum().isfinite():
            raise InputError("The network gave outputs that are not finite.")
        return logits


def _slabs(slices: int, depth: int, overlap: float) -> list[tuple[slice, range]]:
    """Each slab, and the slices that lie nearer to its middle than to that of any other."""
    if not overlap:
        return [(slice(i, i + depth), range(i, min(i + depth, slices))) for i in range(0, slices, depth)]
    last = max(slices - depth, 0)
    starts = [*range(0, last, max(round(depth * (1 - overlap)), 1)), last]
    cuts = [0, *((start + following + depth) // 2 for start, following in pairwise(starts)), slices]
    return [
        (slice(start, start + depth), range(*ends))
        for start, ends in zip(starts, pairwise(cuts), strict=True)
    ]


def _most_likely(logits: Tensor, plane: Sequence[int]) -> Tensor:
    """The label of the linearly resized logits, since resized labels would leave steps.

    Between pixels of one label, that label wins, so only the outlines need interpolating.
    """
    coarse = logits.max(dim=0).indices.byte()  # many times faster than `argmax` over the first axis
    if list(coarse.shape) == list(plane):
        return coarse
    down, across = ((torch.arange(count, device=logits.device) + 0.5) / count for count in plane)
    above, left = (
        (places * count - 0.5).long() for places, count in zip((down, across), coarse.shape, strict=True)
    )
    padded = functional.pad(coarse[None], [0, 1, 0, 1], "replicate")[0]
    is_mixed = (padded[1:, :-1] != coarse) | (padded[:-1, 1:] != coarse) | (padded[1:, 1:] != coarse)
    labels, outlines = (each[:, left].index_select(0, above) for each in (coarse, is_mixed))
    rows, columns = outlines.nonzero(as_tuple=True)
    grid = 2 * torch.stack([across[columns], down[rows]], dim=1)[None, None] - 1
    between = functional.grid_sample(logits[None].float(), grid, padding_mode="border", align_corners=False)
    return labels.index_put_((rows, columns), between[0, :, 0].max(dim=0).indices.byte())
