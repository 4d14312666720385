"""The transformer block, with a short cut for a last block of which only the class token is read."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from afpe_monai.networks.attention import attend
from afpe_monai.networks.dropout import Dropout
from afpe_monai.networks.linear import Linear


class SelfAttention(nn.Module):
    """Multi-head self-attention. `valid` `(batch, tokens)` is false for tokens that are only padding.

    The attention weights get no dropout, which would turn off the fused kernel on a CPU.
    """

    def __init__(self, hidden_size: int, num_heads: int, dim_head: int, qkv_bias: bool) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.dim_head = dim_head
        self.qkv = Linear(hidden_size, 3 * num_heads * dim_head, bias=qkv_bias)
        self.out_proj = Linear(num_heads * dim_head, hidden_size)

    def forward(self, tokens: Tensor, valid: Tensor | None) -> Tensor:
        query, key, value = self.qkv(tokens).unflatten(-1, (3, self.num_heads, self.dim_head)).unbind(2)
        mixed = attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), valid)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))

    def first_token(self, tokens: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor]:
        """`forward(tokens)[:, :1]`, and the attention weights `(batch, heads, tokens)` behind it.

        With one query, no key or value is needed per token: the key weights fold into the query, and the
        value weights apply after pooling. The key bias shifts all scores alike, so softmax removes it.
        """
        to_query, to_key, to_value = self.qkv.weight.unflatten(0, (3, self.num_heads, self.dim_head)).unbind(
            0
        )
        bias = self.qkv.bias
        query = torch.einsum("bc,hdc->bhd", tokens[:, 0], to_query)
        if bias is not None:
            query = query + bias.view(3, self.num_heads, self.dim_head)[0]
        probe = torch.einsum("bhd,hdc->bhc", query * self.dim_head**-0.5, to_key)
        scores = probe @ tokens.transpose(1, 2)
        if valid is not None:
            scores = scores.masked_fill(~valid[:, None], float("-inf"))
        weights = scores.softmax(dim=-1)
        mixed = torch.einsum("bhc,hdc->bhd", weights @ tokens, to_value)
        if bias is not None:
            mixed = mixed + bias.view(3, self.num_heads, self.dim_head)[2]
        return self.out_proj(mixed.flatten(1)).unsqueeze(1), weights


class TransformerBlock(nn.Module):
    """Attention and an MLP, each normalised before it or, with `post_norm`, after its residual sum."""

    def __init__(
        self,
        hidden_size: int,
        mlp_dim: int,
        num_heads: int,
        dim_head: int,
        dropout_rate: float,
        qkv_bias: bool,
        post_norm: bool,
    ) -> None:
        super().__init__()
        self.post_norm = post_norm
        self.norm1 = nn.LayerNorm(hidden_size)
        self.attn = SelfAttention(hidden_size, num_heads, dim_head, qkv_bias)
        self.norm2 = nn.LayerNorm(hidden_size)
        self.linear1 = Linear(hidden_size, mlp_dim)
        self.linear2 = Linear(mlp_dim, hidden_size)
        self.dropout = Dropout(dropout_rate)

    def forward(self, tokens: Tensor, valid: Tensor | None = None) -> Tensor:
        return self._finish(tokens, self.attn(tokens if self.post_norm else self.norm1(tokens), valid))

    def first_token(self, tokens: Tensor, valid: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`forward(tokens)[:, 0]`, and that token's attention weights `(batch, heads, tokens)`."""
        attended, weights = self.attn.first_token(tokens if self.post_norm else self.norm1(tokens), valid)
        return self._finish(tokens[:, :1], attended)[:, 0], weights

    def _finish(self, tokens: Tensor, attended: Tensor) -> Tensor:
        tokens = tokens + self.dropout(attended)
        if self.post_norm:
            tokens = self.norm1(tokens)
            return self.norm2(tokens + self._mlp(tokens))
        return tokens + self._mlp(self.norm2(tokens))

    def _mlp(self, tokens: Tensor) -> Tensor:
        return self.dropout(self.linear2(self.dropout(functional.gelu(self.linear1(tokens)))))
