"""Layers over the fused ops. Those with a namesake in torch or diffusers take its arguments and its state dict."""

from . import functional
from ._adaptive import (
    AdaLayerNorm,
    AdaLayerNormContinuous,
    AdaLayerNormSingle,
    AdaLayerNormZero,
    AdaLayerNormZeroSingle,
)
from ._attention import Attention
from ._norms import LayerNorm, RMSNorm
from ._rotary import QKNorm, QKNormRoPE, RotaryEmbedding

__all__ = [
    "AdaLayerNorm",
    "AdaLayerNormContinuous",
    "AdaLayerNormSingle",
    "AdaLayerNormZero",
    "AdaLayerNormZeroSingle",
    "Attention",
    "LayerNorm",
    "QKNorm",
    "QKNormRoPE",
    "RMSNorm",
    "RotaryEmbedding",
    "functional",
]
