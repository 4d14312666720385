"""A pretrained 2D ViT, which turns each 2D image into a small grid of features."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from afpe_monai.errors import InputError
from afpe_monai.networks.blocks import TransformerBlock
from afpe_monai.networks.patches import patch_grid

# A GPU would take more, but on a CPU larger passes leave its caches and are slower.
PATCHES_AT_ONCE = {"cpu": 1024, "other": 32768}


class Backbone(nn.Module):
    """The blocks of a ViT for 2D images of one size. `hub.load_backbone` gives it its weights.

    Args:
        config: What `hub.describe_backbone` returns.
        size: Rows and columns that images are resized to, rounded up to whole patches.
        cells: The most cells on each side of the grid. A cell is the mean of two patches or more on a side.
        depths: Where features are read, as shares of the blocks. Later blocks are left out.
        train_blocks: How many of the last blocks learn.
    """

    mean: Tensor
    std: Tensor
    pooling: Tensor

    def __init__(
        self,
        config: Mapping[str, Any],
        size: Sequence[int],
        cells: int,
        depths: Sequence[float],
        train_blocks: int,
    ) -> None:
        super().__init__()
        self.config = dict(config)
        width, heads, patch = config["width"], config["heads"], config["patch"]
        patches = patch_grid(list(size), [patch, patch])
        self.size = [count * patch for count in patches]
        self.grid = [max(min(cells, count // 2), 1) for count in patches]
        if not depths or not all(0 < depth <= 1 for depth in depths):
            raise InputError(f"depths must be shares of the backbone, above 0 and up to 1; got {depths}.")
        self.read_blocks = sorted({math.ceil(depth * config["blocks"]) - 1 for depth in depths})
        self.out_channels = width * len(self.read_blocks)
        if train_blocks > (count := self.read_blocks[-1] + 1):
            raise InputError(f"train_blocks is {train_blocks}, but the backbone has {count}. Lower it.")

        self.projection = nn.Conv2d(len(config["mean"]), width, patch, patch, bias=False)
        self.offsets = nn.Parameter(torch.zeros(*patches, width))
        self.special_tokens = nn.Parameter(torch.zeros(1 + config["registers"], width))
        self.blocks = nn.ModuleList(
            TransformerBlock(width, config["mlp_dim"], heads, width // heads, 0.0, True, False)
            for _ in range(count)
        )
        for part in self.modules():
            if isinstance(part, nn.LayerNorm):
                part.eps = config["norm_eps"]
        self.requires_grad_(False)
        self.blocks[count - train_blocks :].requires_grad_(True)
        self.frozen = train_blocks == 0
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(config[name]).view(-1, 1, 1), persistent=False)
        self.register_buffer("pooling", torch.kron(*map(_area_means, patches, self.grid)), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """`(images, out_channels, *grid)` for grey or RGB `images` of any size, with values of 0 to 1."""
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this one test)
            if not torch.compiler.is_compiling():
                patches = PATCHES_AT_ONCE["cpu" if images.is_cpu else "other"]
                parts = images.split(max(patches // self.pooling.shape[1], 1))
                return torch.cat([self._features(part) for part in parts])
        return self._features(images)

    def hidden_states(self, pixels: Tensor) -> list[Tensor]:
        """After each block that is read, the class token, the register tokens and then the patches."""
        patches = self.projection(pixels).flatten(2).transpose(1, 2) + self.offsets.flatten(0, 1)
        tokens = torch.cat([self.special_tokens.expand(patches.shape[0], -1, -1), patches], dim=1)
        states: list[Tensor] = []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in self.read_blocks:
                states.append(tokens)
        return states

    @torch.jit.unused
    def digest(self) -> str:
        """Sums up all that decides the features, but for the weights that learn."""
        digest = hashlib.sha256(
            repr((self.config["heads"], self.config["norm_eps"], self.read_blocks)).encode()
        )
        for tensor in (*self.parameters(), *self.buffers()):
            if not tensor.requires_grad:
                digest.update(repr(tensor.shape).encode())
                digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()[:32]

    def _features(self, images: Tensor) -> Tensor:
        pixels = functional.interpolate(images, self.size, mode="bilinear")
        cells: list[Tensor] = []
        for tokens in self.hidden_states((pixels - self.mean) / self.std):
            patches = tokens[:, self.special_tokens.shape[0] :]
            cells.append(self.pooling @ functional.layer_norm(patches, [self.offsets.shape[2]]))
        return torch.cat(cells, dim=2).transpose(1, 2).unflatten(2, self.grid)


def find_backbone(network: nn.Module) -> Backbone | None:
    return next((part for part in network.modules() if isinstance(part, Backbone)), None)


def _area_means(patches: int, cells: int) -> Tensor:
    """`(cells, patches)`: how much of each of some equal cells along an axis each patch covers."""
    return torch.eye(patches).repeat_interleave(cells, dim=0).view(cells, patches, patches).mean(dim=1)
