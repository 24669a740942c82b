import math
from typing import Any

import torch

from bitlathe._errors import Error
from bitlathe.nn._linear import LinearLayers
from bitlathe.nn._weights import lazy_weight


def _additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if mask.is_floating_point():
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)


class QuantizedMultiheadAttention(LinearLayers):
    """In place of an nn.MultiheadAttention, with `q_proj`, `k_proj`, `v_proj` and `out_proj`."""

    # This steers nn.TransformerEncoderLayer away from its fused float path.
    _qkv_same_embed_dim = False

    _settings = ("embed_dim", "kdim", "vdim", "num_heads", "head_dim", "batch_first", "dropout")

    @property
    def in_proj_weight(self) -> torch.Tensor | None:
        parts = (self.q_proj, self.k_proj, self.v_proj)
        if not self.embed_dim == self.kdim == self.vdim:
            return None
        shape, dtype = (3 * self.embed_dim, self.embed_dim), self.q_proj._float_dtype
        return lazy_weight(shape, dtype, lambda: torch.cat([it._dequantized() for it in parts]))

    @property
    def in_proj_bias(self) -> torch.Tensor | None:
        parts = (self.q_proj, self.k_proj, self.v_proj)
        return None if self.q_proj.bias is None else torch.cat([it.bias for it in parts])

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        key_padding_mask: torch.Tensor | None = None,
        need_weights: bool = True,
        attn_mask: torch.Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        if is_causal and attn_mask is None:
            raise Error("is_causal is a hint about attn_mask, so give that too")
        is_batched = query.ndim == 3

        def heads(rows: torch.Tensor) -> torch.Tensor:
            """[batch, heads, positions, head_dim]"""
            batch = rows[None] if not is_batched else rows.movedim(1 - self.batch_first, 0)
            return batch.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

        q, k, v = heads(self.q_proj(query)), heads(self.k_proj(key)), heads(self.v_proj(value))
        mask = None if attn_mask is None else _additive(attn_mask, q.dtype)
        if mask is not None and mask.ndim == 3:
            mask = mask.unflatten(0, (-1, self.num_heads))
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q.dtype).reshape(q.shape[0], 1, 1, -1)
            mask = padding if mask is None else mask + padding

        weights = None
        if need_weights:
            scores = q @ k.transpose(2, 3) / math.sqrt(self.head_dim)
            weights = (scores if mask is None else scores + mask).softmax(-1)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
        rows = mixed.transpose(1, 2).flatten(2)
        if not is_batched:
            return self.out_proj(rows[0]), None if weights is None else weights[0]
        return self.out_proj(rows.movedim(0, 1 - self.batch_first)), weights

    def _split(self, state: dict[str, Any]) -> dict[str, tuple[torch.Tensor, torch.Tensor | None]]:
        names = ("q_proj", "k_proj", "v_proj")
        joined, bias = state.get("in_proj_weight"), state.get("in_proj_bias")
        weights = [state[f"{it}_weight"] for it in names] if joined is None else joined.chunk(3)
        pairs = zip(weights, [None] * 3 if bias is None else bias.chunk(3), strict=True)
        output = state["out_proj.weight"], state.get("out_proj.bias")
        return {**dict(zip(names, pairs, strict=True)), "out_proj": output}
