"""diffusers' `Attention`, with QK-norm and RoPE in one pass."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..errors import InputError
from ..ops._layout import check_storages
from ._norms import LayerNorm, RMSNorm
from .functional import scaled_dot_product_attention

_QK_NORMS = ("rms_norm", "rms_norm_across_heads", "layer_norm", "layer_norm_across_heads", "fp32_layer_norm")
Rotation = tuple[Tensor, Tensor]


class Attention(nn.Module):
    """Self-attention, cross-attention, or with `added_kv_proj_dim` joint attention over the text and then the image.

    The upcast options change nothing, since scores are always summed and normalised in fp32.
    """

    def __init__(
        self,
        query_dim: int,
        cross_attention_dim: int | None = None,
        heads: int = 8,
        kv_heads: int | None = None,
        dim_head: int = 64,
        dropout: float = 0.0,
        bias: bool = False,
        upcast_attention: bool = False,
        upcast_softmax: bool = False,
        cross_attention_norm: str | None = None,
        cross_attention_norm_num_groups: int = 32,
        qk_norm: str | None = None,
        added_kv_proj_dim: int | None = None,
        added_proj_bias: bool = True,
        norm_num_groups: int | None = None,
        spatial_norm_dim: int | None = None,
        out_bias: bool = True,
        scale_qk: bool = True,
        only_cross_attention: bool = False,
        eps: float = 1e-5,
        rescale_output_factor: float = 1.0,
        residual_connection: bool = False,
        _from_deprecated_attn_block: bool = False,
        processor: Any = None,
        out_dim: int | None = None,
        out_context_dim: int | None = None,
        context_pre_only: bool | None = None,
        pre_only: bool = False,
        elementwise_affine: bool = True,
        is_causal: bool = False,
    ) -> None:
        super().__init__()
        for name, value, accepted in (
            ("qk_norm", qk_norm, (None, *_QK_NORMS)),
            ("cross_attention_norm", cross_attention_norm, (None, "layer_norm")),
            ("spatial_norm_dim", spatial_norm_dim, (None,)),
            ("only_cross_attention", only_cross_attention, (False,)),
            ("processor", processor, (None,)),
        ):
            if value not in accepted:
                raise InputError(f"{name} is {value!r}; ditfuse's Attention takes {' or '.join(map(repr, accepted))}")
        self.joint = added_kv_proj_dim is not None
        if self.joint and (context_pre_only is None or (qk_norm or "").endswith("across_heads")):
            raise InputError(
                "added_kv_proj_dim means joint attention: it needs context_pre_only, and a per-head qk_norm"
            )
        inner = out_dim or heads * dim_head
        source = cross_attention_dim or query_dim
        kv_inner = inner if kv_heads is None else kv_heads * dim_head
        if inner % kv_inner or inner % dim_head:
            raise InputError(
                f"{inner} channels do not make heads of {dim_head} that {kv_heads or heads} key heads divide"
            )
        self.heads = inner // dim_head
        self.dim_head = dim_head
        self.scale = dim_head**-0.5 if scale_qk else 1.0
        self.is_causal = is_causal
        self.residual_connection = residual_connection
        self.rescale_output_factor = rescale_output_factor

        def head_norm(width: int, affine: bool = elementwise_affine) -> nn.Module | None:
            if qk_norm is None:
                return None
            kind = RMSNorm if qk_norm.startswith("rms") else LayerNorm
            return kind(width, eps) if "across" in qk_norm else kind(dim_head, eps, affine and "fp32" not in qk_norm)

        self.group_norm = None if norm_num_groups is None else nn.GroupNorm(norm_num_groups, query_dim, eps)
        self.norm_q = head_norm(inner)
        self.norm_k = head_norm(kv_inner)
        self.norm_cross = LayerNorm(source) if cross_attention_norm else None
        self.to_q = nn.Linear(query_dim, inner, bias)
        self.to_k = nn.Linear(source, kv_inner, bias)
        self.to_v = nn.Linear(source, kv_inner, bias)
        self.to_out = None
        if not pre_only:
            self.to_out = nn.Sequential(nn.Linear(inner, out_dim or query_dim, out_bias), nn.Dropout(dropout))
        if added_kv_proj_dim is not None:
            self.add_q_proj, self.add_k_proj, self.add_v_proj = (
                nn.Linear(added_kv_proj_dim, width, added_proj_bias) for width in (inner, kv_inner, kv_inner)
            )
            self.to_add_out = None if context_pre_only else nn.Linear(inner, out_context_dim or query_dim, out_bias)
            # In diffusers these two have weights whenever they are RMSNorms.
            affine = elementwise_affine or qk_norm == "rms_norm"
            self.norm_added_q = head_norm(inner, affine)
            self.norm_added_k = head_norm(kv_inner, affine)

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotation: Rotation | None = None,
    ) -> Any:
        """For [B, S, C] or [B, C, H, W]. Joint attention returns (hidden states, encoder hidden states).

        The mask is bool or additive: [B, S_kv], [B, S|1, S_kv] or [B, H|1, S|1, S_kv]. `rotation` is (cos, sin) from
        `RotaryEmbedding`.
        """
        check_storages(hidden_states=hidden_states, encoder_hidden_states=encoder_hidden_states, mask=attention_mask)
        x = hidden_states
        text = encoder_hidden_states
        mask = attention_mask
        if x.ndim not in (3, 4) or (self.joint and text is None):
            raise InputError(
                "hidden_states must be [B, S, C] or [B, C, H, W], and joint attention needs the encoder's too"
            )
        x = x.flatten(2).mT if x.ndim == 4 else x
        x = x if self.group_norm is None else self.group_norm(x.mT).mT
        split = text.shape[1] if self.joint and text is not None else 0
        source = x if text is None or self.joint else text if self.norm_cross is None else self.norm_cross(text)

        q, k, v = self._heads(self.to_q(x), self.to_k(source), self.to_v(source))
        q, k = _norm_rope(q, k, self.norm_q, self.norm_k, rotation, slice(split, None))
        if self.joint:
            text_q, text_k, text_v = self._heads(self.add_q_proj(text), self.add_k_proj(text), self.add_v_proj(text))
            text_q, text_k = _norm_rope(text_q, text_k, self.norm_added_q, self.norm_added_k, rotation, slice(split))
            q, k, v = (torch.cat(parts, 1) for parts in ((text_q, q), (text_k, k), (text_v, v)))
        if mask is not None and mask.ndim < 4:
            mask = mask.reshape(mask.shape[0], 1, -1, mask.shape[-1])
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        y = scaled_dot_product_attention(q, k, v, mask, 0.0, self.is_causal, self.scale, q.shape[1] != k.shape[1])
        y = y.transpose(1, 2).flatten(2)

        x = y[:, split:] if self.to_out is None else self.to_out(y[:, split:])
        x = x.mT.unflatten(2, hidden_states.shape[2:]) if hidden_states.ndim == 4 else x
        x = x + hidden_states if self.residual_connection else x
        x = x if self.rescale_output_factor == 1 else x / self.rescale_output_factor
        if not self.joint:
            return x
        return x, y[:, :split] if self.to_add_out is None else self.to_add_out(y[:, :split])

    def _heads(self, *tensors: Tensor) -> list[Tensor]:
        return [t.unflatten(-1, (-1, self.dim_head)) for t in tensors]


def _is_fusable(norm: Any, x: Tensor) -> bool:
    """An offloaded norm gets its weights only when it is called."""
    is_ours = isinstance(norm, (RMSNorm, LayerNorm)) and norm.eps is not None
    return is_ours and (norm.weight is None or norm.weight.device == x.device)


def _norm_rope(
    q: Tensor, k: Tensor, q_norm: Any, k_norm: Any, rotation: Rotation | None, tokens: slice
) -> tuple[Tensor, Tensor]:
    cos, sin = (None, None) if rotation is None else (table[..., tokens, :] for table in rotation)
    if _is_fusable(q_norm, q) and type(k_norm) is type(q_norm):
        kind = "rms" if isinstance(q_norm, RMSNorm) else "layer"
        options = {"eps": q_norm.eps, "norm": kind, "q_bias": q_norm.bias, "k_bias": k_norm.bias}
        return ops.qk_norm_rope(q, k, q_norm.weight, k_norm.weight, cos, sin, **options)
    if q_norm is not None:
        q, k = (
            norm(t.flatten(2).unflatten(2, (-1, *norm.normalized_shape))).view(t.shape)
            for norm, t in ((q_norm, q), (k_norm, k))
        )
    return (q, k) if cos is None else ops.qk_norm_rope(q, k, None, None, cos, sin)
