"""diffusers' adaptive norms, whose scale and shift come from a conditioning vector."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from .._requirements import require
from ..errors import InputError
from ..ops._layout import check_storages
from ._norms import LayerNorm, RMSNorm


def _check_norm_type(norm_type: str, *known: str) -> None:
    if norm_type not in known:
        raise InputError(f"norm_type is {norm_type!r}; it must be {' or '.join(known)}")


def _tables(linear: nn.Module, conditioning: Tensor | None, count: int, name: str) -> tuple[Tensor, ...]:
    if conditioning is None:
        raise InputError(f"this layer needs its conditioning: pass {name}=")
    check_storages(**{name: conditioning})
    return linear(silu(conditioning)).chunk(count, -1)


class AdaLayerNorm(nn.Module):
    """With `chunk_dim` 0, one conditioning vector serves the whole batch. With 1, each sample has its own."""

    def __init__(
        self,
        embedding_dim: int,
        num_embeddings: int | None = None,
        output_dim: int | None = None,
        norm_elementwise_affine: bool = False,
        norm_eps: float = 1e-5,
        chunk_dim: int = 0,
    ) -> None:
        super().__init__()
        self.chunk_dim = chunk_dim
        width = output_dim // 2 if output_dim else embedding_dim
        self.emb = None if num_embeddings is None else nn.Embedding(num_embeddings, embedding_dim)
        self.linear = nn.Linear(embedding_dim, 2 * width)
        self.norm = LayerNorm(width, norm_eps, norm_elementwise_affine)

    def forward(self, x: Tensor, timestep: Tensor | None = None, temb: Tensor | None = None) -> Tensor:
        halves = _tables(self.linear, temb if self.emb is None else self.emb(timestep), 2, "temb")
        return self.norm(x, *(reversed(halves) if self.chunk_dim == 1 else halves))


class AdaLayerNormZero(nn.Module):
    """Returns the modulated x, attention's gate, and the feed-forward layer's shift, scale and gate."""

    def __init__(
        self, embedding_dim: int, num_embeddings: int | None = None, norm_type: str = "layer_norm", bias: bool = True
    ) -> None:
        super().__init__()
        _check_norm_type(norm_type, "layer_norm", "fp32_layer_norm")
        self.emb = None
        if num_embeddings is not None:
            require("AdaLayerNormZero with num_embeddings", ["diffusers"])
            from diffusers.models.embeddings import CombinedTimestepLabelEmbeddings

            self.emb = CombinedTimestepLabelEmbeddings(num_embeddings, embedding_dim)
        self.linear = nn.Linear(embedding_dim, 6 * embedding_dim, bias)
        # Ours always computes in fp32, so only diffusers' choice of eps tells the two types apart.
        self.norm = LayerNorm(embedding_dim, 1e-6 if norm_type == "layer_norm" else 1e-5, elementwise_affine=False)

    def forward(
        self,
        x: Tensor,
        timestep: Tensor | None = None,
        class_labels: Tensor | None = None,
        hidden_dtype: torch.dtype | None = None,
        emb: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        conditioning = emb if self.emb is None else self.emb(timestep, class_labels, hidden_dtype=hidden_dtype)
        shift, scale, *others = _tables(self.linear, conditioning, 6, "emb")
        return self.norm(x, scale, shift), *others


class AdaLayerNormZeroSingle(nn.Module):
    """For single-stream blocks. Returns the modulated x and the gate."""

    def __init__(self, embedding_dim: int, norm_type: str = "layer_norm", bias: bool = True) -> None:
        super().__init__()
        _check_norm_type(norm_type, "layer_norm")
        self.linear = nn.Linear(embedding_dim, 3 * embedding_dim, bias)
        self.norm = LayerNorm(embedding_dim, 1e-6, elementwise_affine=False)

    def forward(self, x: Tensor, emb: Tensor | None = None) -> tuple[Tensor, Tensor]:
        shift, scale, gate = _tables(self.linear, emb, 3, "emb")
        return self.norm(x, scale, shift), gate


class AdaLayerNormSingle(nn.Module):
    """PixArt's one set of six tables for all blocks, and the embedded timestep. `LayerNorm` applies the tables."""

    def __init__(self, embedding_dim: int, use_additional_conditions: bool = False) -> None:
        require("AdaLayerNormSingle", ["diffusers"])
        from diffusers.models.embeddings import PixArtAlphaCombinedTimestepSizeEmbeddings

        super().__init__()
        self.emb = PixArtAlphaCombinedTimestepSizeEmbeddings(
            embedding_dim, embedding_dim // 3, use_additional_conditions
        )
        self.linear = nn.Linear(embedding_dim, 6 * embedding_dim)

    def forward(
        self,
        timestep: Tensor,
        added_cond_kwargs: dict[str, Any] | None = None,
        batch_size: int | None = None,
        hidden_dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, Tensor]:
        sizes = {"resolution": None, "aspect_ratio": None, **(added_cond_kwargs or {})}
        embedded = self.emb(timestep, batch_size=batch_size, hidden_dtype=hidden_dtype, **sizes)
        return self.linear(silu(embedded)), embedded


class AdaLayerNormContinuous(nn.Module):
    """A model's last norm. Unlike the Zero forms, its table has the scale first."""

    def __init__(
        self,
        embedding_dim: int,
        conditioning_embedding_dim: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        bias: bool = True,
        norm_type: str = "layer_norm",
    ) -> None:
        super().__init__()
        _check_norm_type(norm_type, "layer_norm", "rms_norm")
        self.linear = nn.Linear(conditioning_embedding_dim, 2 * embedding_dim, bias)
        options = embedding_dim, eps, elementwise_affine
        self.norm = RMSNorm(*options) if norm_type == "rms_norm" else LayerNorm(*options, bias)

    def forward(self, x: Tensor, conditioning_embedding: Tensor) -> Tensor:
        check_storages(conditioning_embedding=conditioning_embedding)
        return self.norm(x, *self.linear(silu(conditioning_embedding).to(x.dtype)).chunk(2, -1))
