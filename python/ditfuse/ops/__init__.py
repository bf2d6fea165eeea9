"""Fused ops for diffusion transformers.

Every op takes `backend=` (automatic by default) and `out=`, which may be the input itself or any strided view.
An op with two results takes `out=(a, b)`, either of which may be None.
"""

from ._attention import attention
from ._backends import LIBRARY_BACKENDS, backend_order, default_backend, use_backend
from ._linear import linear
from ._norm import gated_residual, norm_modulate, residual_norm_modulate
from ._rope import qk_norm, qk_norm_rope, rope

__all__ = [
    "LIBRARY_BACKENDS",
    "attention",
    "backend_order",
    "default_backend",
    "gated_residual",
    "linear",
    "norm_modulate",
    "qk_norm",
    "qk_norm_rope",
    "residual_norm_modulate",
    "rope",
    "use_backend",
]
