"""Finds what can be fused in a model or a pipeline, and puts it in place or takes it out."""

import sys
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

from .. import ops
from ..errors import DitfuseWarning, InputError
from . import _attention, _flux, _flux2, _norms, _qwen_image, _vae, _wan, _wan_original, _z_image
from ._blocks import RUNS_ONCE, blocks_of
from ._captured import CapturedForward
from ._forward import FusedForward
from ._instance import fused_forward
from ._recipe import Recipe, forward_owners, submodule
from ._report import Entry, Report
from ._trial import likeness, takes_same_arguments, trial_fault

# By class name, so that a copy of diffusers' file in another package counts too. The trial has the last word.
_BLOCKS = {**_wan.BLOCKS, **_flux.BLOCKS, **_flux2.BLOCKS, **_qwen_image.BLOCKS, **_z_image.BLOCKS}


def patch(target: Any, *, attention_precision: str | None = None) -> Report:
    """Fuse a model, or every model of a pipeline, in place. Weights, classes and other instances stay as they are.

    `attention_precision` is that of `ops.attention`, for self-attention, or "off". None leaves it as it is.
    """
    if attention_precision not in (None, "off", *ops.ATTENTION_PRECISIONS):
        accepted = ", ".join(ops.ATTENTION_PRECISIONS)
        raise InputError(f"attention_precision is {attention_precision!r}; it must be {accepted} or off")
    roots = _roots(target)
    denoisers = [root for name, root in roots.items() if not RUNS_ONCE.search(name)]
    patcher = _Patcher(attention_precision, {block for root in denoisers for block in blocks_of(root)})
    for path, module in modules_of(target):
        patcher.visit(path, module)
    if attention_precision not in (None, "off") and not any(attention_precision in e.detail for e in patcher.fused):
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


def _block_recipes(module: nn.Module) -> tuple[Recipe, ...]:
    for owner in forward_owners(module):
        if owner.__name__ in _BLOCKS:
            return (_BLOCKS[owner.__name__],)
    return _wan_original.recipes_for(module)


class _Patcher:
    def __init__(self, attention_precision: str | None, blocks: set[nn.Module]) -> None:
        self._blocks = blocks
        self._attention_precision = attention_precision
        self.fused: list[Entry] = []
        self.skipped: list[Entry] = []
        self.faults: dict[str, str] = {}
        self._handled: set[nn.Module] = set()
        self._verdicts: dict[tuple, str | None] = {}

    def visit(self, path: str, module: nn.Module) -> None:
        kind = type(module).__name__
        if module in self._handled:
            return
        if recipes := _block_recipes(module):
            self._fuse(path, module, recipes, sys.modules.get(forward_owners(module)[-1].__module__))
        elif module in self._blocks:
            fused_forward(module) or CapturedForward(module).install()
        elif recipes := _norms.recipes_for(module) or _vae.recipes_for(module):
            self._fuse(path, module, recipes, None)
        elif kind.endswith("Block") or ("norm" in kind.lower() and not module._modules):
            self.skipped.append(Entry(path, kind, "not recognised"))

    def _fuse(self, path: str, module: nn.Module, recipes: tuple[Recipe, ...], home: Any) -> None:
        """`home` is the Python module that defines the block, and its attention processors."""
        kind = type(module).__name__
        self._handled.add(module)
        forward = fused_forward(module) or self._install(module, recipes, home)
        if isinstance(forward, str):
            self.skipped.append(Entry(path, kind, forward))
            self._handled.update(module.modules())
            return
        recipe = forward.recipe
        if self._attention_precision and recipe.fuses.startswith(_attention.FUSES):  # So it is no cross-attention.
            forward.attention_precision = None if self._attention_precision == "off" else self._attention_precision
        if obstacle := forward.obstacle(module):
            self.skipped.append(Entry(path, kind, f"for as long as {obstacle}"))
        else:
            attention = " ".join(filter(None, (forward.attention_precision, "attention")))
            self.fused.append(Entry(path, kind, recipe.fuses.replace("attention", attention)))
        self._handled.update(submodule(module, name) for name in (*recipe.inlines, *recipe.reads))
        for name, options in recipe.parts.items():
            if options:
                self._fuse(f"{path}.{name}".lstrip("."), submodule(module, name), options, home)

    def _install(self, module: nn.Module, recipes: tuple[Recipe, ...], home: Any) -> FusedForward | str:
        """With the first recipe that passes its trial, or else why there is none."""
        faults = []
        like = likeness(module)
        for recipe in [r for r in recipes if takes_same_arguments(module, r)] or recipes:
            if reason := recipe.unless(module):
                return reason
            processor = getattr(home, recipe.processor, None) if recipe.processor else None
            if (key := (recipe, processor, like)) not in self._verdicts:
                self._verdicts[key] = trial_fault(module, recipe, processor)
            if fault := self._verdicts[key]:
                faults.append(fault)
                continue
            forward = FusedForward(module, recipe, processor)
            return forward if forward.install() else "something else has replaced its forward"
        self.faults.setdefault(type(module).__name__, faults[0])
        return faults[0]
