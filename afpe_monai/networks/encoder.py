"""The transformer that mixes tokens, knowing where each lies. A subclass says how a scan becomes tokens."""

import torch
from torch import Tensor, nn

from afpe_monai.errors import InputError
from afpe_monai.networks.base import Network, Output, Tokens
from afpe_monai.networks.blocks import TransformerBlock
from afpe_monai.networks.positions import Positions


class Encoder(Network):
    """A class-token transformer, with the arguments of `AFPEViT`. `patch_embedding` projects the tokens."""

    def __init__(
        self,
        patch_embedding: nn.Module,
        positions: Positions,
        mlp_dim: int,
        num_layers: int,
        num_heads: int,
        num_classes: int,
        *,
        dim_head: int | None = None,
        dropout_rate: float = 0.0,
        qkv_bias: bool = False,
        post_norm: bool = False,
        final_norm_eps: float = 1e-5,
    ) -> None:
        super().__init__()
        hidden_size = positions.encoding.dim
        if num_layers < 1:
            raise InputError(f"num_layers must be at least 1, not {num_layers}.")
        if dim_head is None and hidden_size % num_heads:
            raise InputError(f"{num_heads} heads do not divide hidden_size {hidden_size}. Give dim_head.")
        # A checkpoint's optimiser state goes by the order of these.
        self.patch_embedding = patch_embedding
        self.positions = positions
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, hidden_size))
        self.dropout = nn.Dropout(dropout_rate)
        dim_head = dim_head or hidden_size // num_heads
        *blocks, last_block = (
            TransformerBlock(hidden_size, mlp_dim, num_heads, dim_head, dropout_rate, qkv_bias, post_norm)
            for _ in range(num_layers)
        )
        self.blocks = nn.ModuleList(blocks)
        self.last_block = last_block
        self.norm = nn.LayerNorm(hidden_size, eps=final_norm_eps)
        self.head = nn.Linear(hidden_size, num_classes)

    def tokenize(
        self, image: Tensor, spacing: Tensor | None, size: Tensor | None, origin: Tensor | None
    ) -> Tokens:
        raise NotImplementedError

    def spread(self, values: Tensor, size: list[int]) -> Tensor:
        """One value for each token, `(batch, tokens)`, laid out on the voxels of an image of `size`."""
        raise NotImplementedError

    def forward(
        self,
        image: Tensor,
        spacing: Tensor | None = None,
        size: Tensor | None = None,
        origin: Tensor | None = None,
    ) -> Tensor:
        """Return `(batch, num_classes)` for `image` `(batch, channels, *axes)`.

        Args:
            image: The images, padded at the far ends where their sizes differ.
            spacing: mm or seconds per voxel, `(axes,)` or `(batch, axes)`. Physical coordinates need it.
            size: Each image's voxel counts before padding, `(batch, axes)`.
            origin: The physical position of each first voxel. By default each image is centred on zero.
        """
        return self.forward_head(self.forward_features(image, spacing, size, origin))

    def predict(self, image: Tensor, **geometry: Tensor) -> Output:
        encoded = self.forward_features(image, **geometry)
        return Output(self.forward_head(encoded), encoded[0])

    def forward_features(
        self,
        image: Tensor,
        spacing: Tensor | None = None,
        size: Tensor | None = None,
        origin: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The class token's features, and its attention in the last block `(batch, heads, patches)`."""
        sequence, valid = self.embed(image, spacing, size, origin)
        features, attention = self.last_block.first_token(self._mix(sequence, valid), valid)
        return self.norm(features), attention[..., 1:]

    def forward_head(self, encoded: tuple[Tensor, Tensor]) -> Tensor:
        """The logits for what `forward_features` returns."""
        return self.head(encoded[0])

    def forward_tokens(
        self,
        image: Tensor,
        spacing: Tensor | None = None,
        size: Tensor | None = None,
        origin: Tensor | None = None,
    ) -> Tokens:
        """The features of every patch after the last block, with its coordinates."""
        tokens = self.tokenize(image, spacing, size, origin)
        sequence, valid = self._sequence(tokens)
        return tokens._replace(features=self.norm(self.last_block(self._mix(sequence, valid), valid))[:, 1:])

    def embed(
        self, image: Tensor, spacing: Tensor | None, size: Tensor | None, origin: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The class token and the patch tokens, and with `size` which of them are more than padding."""
        return self._sequence(self.tokenize(image, spacing, size, origin))

    def _sequence(self, tokens: Tokens) -> tuple[Tensor, Tensor | None]:
        sequence, valid = tokens.features + self.positions(tokens.coordinates), tokens.valid
        sequence = torch.cat([self.cls_token.expand(sequence.shape[0], -1, -1), sequence], dim=1)
        sequence = self.dropout(sequence.to(self.cls_token.dtype))
        if valid is not None:
            valid = torch.cat([torch.ones_like(valid[:, :1]), valid], dim=1)
        return sequence, valid

    def _mix(self, sequence: Tensor, valid: Tensor | None) -> Tensor:
        for block in self.blocks:
            sequence = block(sequence, valid)
        return sequence
