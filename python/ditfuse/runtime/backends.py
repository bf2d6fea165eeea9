"""Which kernels each activity runs on."""

import contextlib

from .. import ops
from ..options import EngineOptions


def backends_for(engine: EngineOptions, activity: str) -> contextlib.AbstractContextManager:
    named = (activity == "text_encoder" and engine.text_encoder_attention_backend) or engine.attention_backend
    # Native attention takes only some head sizes and dtypes, so it must be asked for by itself.
    attention = named or ("auto" if engine.kernel_backend in ("cuda", "hip") else None)
    return ops.use_backend(engine.kernel_backend, attention=attention)
