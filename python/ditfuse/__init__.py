"""Fused kernels, lean diffusion transformers and a small runner.

Importing this is instant: torch and the rest load when a name below is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._version import __version__
from .errors import BackendError, DitfuseWarning, InputError, RunError

if TYPE_CHECKING:
    from . import ops
    from .pipelines import load
    from .runtime.output import Output
    from .runtime.pipeline import Pipeline

__all__ = [
    "BackendError",
    "DitfuseWarning",
    "InputError",
    "Output",
    "Pipeline",
    "RunError",
    "__version__",
    "load",
    "ops",
]

_HOMES = {"load": ".pipelines", "Output": ".runtime.output", "Pipeline": ".runtime.pipeline"}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module(".ops", __name__)
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
