"""--step-cache as diffusers' first-block cache, which is the same method as ours."""

import inspect
from typing import Any

import diffusers
from diffusers.hooks._helpers import TransformerBlockRegistry

from .blueprints import Task


def is_possible(pipe: Any, task: Task) -> bool:
    """The pipeline must tell its branches apart, and diffusers must know what the blocks return."""
    transformer = getattr(pipe, "transformer", None)
    if not hasattr(transformer, "enable_cache") or "cache_context" not in inspect.getsource(task.kind):
        return False
    lists = [child for name, child in transformer.named_children() if name.endswith(("blocks", "layers"))]  # type: ignore[union-attr]
    try:
        return sum(bool(TransformerBlockRegistry.get(type(block))) for blocks in lists for block in blocks) > 1
    except ValueError:
        return False


def switch(transformer: Any, threshold: float | None) -> None:
    """What it had kept is forgotten."""
    if getattr(transformer, "is_cache_enabled", False):
        transformer.disable_cache()
    if threshold:
        transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=threshold))
