"""Fused kernels, lean diffusion transformers and a small runner.

Importing this is instant: torch and the rest load when a name below is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import _requirements
from ._version import __version__
from .errors import BackendError, DecodingError, DitfuseWarning, InputError, RunError

if TYPE_CHECKING:
    from . import nn, ops, rewriting
    from .offline.generator import DiffGenerator, GenerationResult
    from .patching import patch, quantize, unpatch
    from .pipelines import load
    from .runtime.output import Output
    from .runtime.pipeline import Pipeline

__all__ = [
    "BackendError",
    "DecodingError",
    "DiffGenerator",
    "DitfuseWarning",
    "GenerationResult",
    "InputError",
    "Output",
    "Pipeline",
    "RunError",
    "__version__",
    "load",
    "nn",
    "ops",
    "patch",
    "quantize",
    "rewriting",
    "unpatch",
]

_HOMES = {
    "DiffGenerator": ".offline.generator",
    "GenerationResult": ".offline.generator",
    "load": ".pipelines",
    "Output": ".runtime.output",
    "Pipeline": ".runtime.pipeline",
    "patch": ".patching",
    "quantize": ".patching",
    "unpatch": ".patching",
}


def __getattr__(name: str) -> Any:
    if name in ("nn", "ops", "rewriting"):
        return importlib.import_module(f".{name}", __name__)
    if name in _HOMES:
        if _HOMES[name] != ".patching":
            _requirements.require(f"ditfuse.{name}", _requirements.RUNNER)
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
