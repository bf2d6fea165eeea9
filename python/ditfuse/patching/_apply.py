"""`patch` and `unpatch`, for a model or a pipeline."""

import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

from .. import ops
from ..errors import DitfuseWarning, InputError
from ._blocks import RUNS_ONCE, blocks_of
from ._instance import fused_forward
from ._patcher import Patcher
from ._report import Report


def patch(target: Any, *, attention_precision: str | None = None) -> Report:
    """Fuse a model, or every model of a pipeline, in place. Weights, classes and other instances stay as they are.

    `attention_precision` is that of `ops.attention`, for self-attention, or "off". None leaves it as it is.
    """
    if attention_precision not in (None, "off", *ops.ATTENTION_PRECISIONS):
        accepted = ", ".join(ops.ATTENTION_PRECISIONS)
        raise InputError(f"attention_precision is {attention_precision!r}; it must be {accepted} or off")
    roots = _roots(target)
    denoisers = [root for name, root in roots.items() if not RUNS_ONCE.search(name)]
    patcher = Patcher(attention_precision, {block for root in denoisers for block in blocks_of(root)})
    for path, module in modules_of(target):
        patcher.visit(path, module)
    if attention_precision not in (None, "off") and not patcher.may_attend:
        warnings.warn("attention_precision has no effect, since no attention was fused.", DitfuseWarning, stacklevel=2)
    for kind, fault in patcher.faults.items():
        warnings.warn(f"{kind} is left unpatched: {fault}.", DitfuseWarning, stacklevel=2)
    return Report(tuple(patcher.fused), tuple(patcher.skipped))


def unpatch(target: Any) -> None:
    """Undo `patch`. Hooks and adapters that were added since stay."""
    for _, module in modules_of(target):
        if forward := fused_forward(module):
            forward.remove()


def _roots(target: Any) -> dict[str, nn.Module]:
    roots = {"": target} if isinstance(target, nn.Module) else getattr(target, "__dict__", {})
    roots = {name: value for name, value in roots.items() if isinstance(value, nn.Module)}
    if not roots:
        kind = type(target).__name__
        raise InputError(f"expected a torch.nn.Module, or a pipeline with some as attributes; this {kind} has none")
    return roots


def modules_of(target: Any) -> Iterator[tuple[str, nn.Module]]:
    """Each once, parents first."""
    seen: set[nn.Module] = set()
    for name, root in _roots(target).items():
        yield from root.named_modules(seen, name)
