"""Fused ops for diffusion transformers.

Every op takes `backend=` (automatic by default) and `out=`, which may be the input itself or any strided view.
An op with two results takes `out=(a, b)`, either of which may be None.
"""

from ._activation import bias_gelu, geglu, swiglu
from ._attend import ATTENTION_PRECISIONS, attention
from ._backends import LIBRARY_BACKENDS, backend_order, default_backend, use_backend
from ._buffers import empty, reusing_buffers
from ._dequantize import dequantize
from ._fp8 import Fp8
from ._int8 import Int8
from ._linear import linear, takes_fp8
from ._norm import gated_residual, norm_modulate, quantize_fp8, quantize_int8, residual_norm_modulate
from ._rope import norm_rope, qk_norm, qk_norm_rope, rope

__all__ = [
    "ATTENTION_PRECISIONS",
    "LIBRARY_BACKENDS",
    "Fp8",
    "Int8",
    "attention",
    "backend_order",
    "bias_gelu",
    "default_backend",
    "dequantize",
    "empty",
    "gated_residual",
    "geglu",
    "linear",
    "norm_modulate",
    "norm_rope",
    "qk_norm",
    "qk_norm_rope",
    "quantize_fp8",
    "quantize_int8",
    "residual_norm_modulate",
    "reusing_buffers",
    "rope",
    "swiglu",
    "takes_fp8",
    "use_backend",
]
