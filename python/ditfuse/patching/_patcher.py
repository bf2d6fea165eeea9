"""Gives each module its recipe if that passes its trial, or else has it traced, and notes which for the report."""

from torch import nn

from . import _attention, _norms, _vae, _wan_original
from ._blocks import is_norm
from ._captured import CapturedForward
from ._forward import FusedForward
from ._instance import fused_forward
from ._recipe import Recipe, submodule
from ._report import Entry
from ._trial import likeness, takes_same_arguments, trial_fault

_OUT_OF_REACH = "something else has replaced its forward"


class Patcher:
    def __init__(self, attention_precision: str | None, blocks: set[nn.Module]) -> None:
        self._attention_precision = attention_precision
        self._blocks = blocks
        self.fused: list[Entry] = []
        self.skipped: list[Entry] = []
        self.faults: dict[str, str] = {}
        # Whether some attention is ours, or may turn out to be.
        self.may_attend = False
        self._handled: set[nn.Module] = set()
        # These lie in a traced block.
        self._covered: set[nn.Module] = set()
        self._verdicts: dict[tuple, str | None] = {}

    def visit(self, path: str, module: nn.Module) -> None:
        kind = type(module).__name__
        if module in self._handled:
            return
        if recipes := _wan_original.recipes_for(module):
            self._fuse(path, module, recipes)
        elif self._is_block(module) or type(fused_forward(module)) is CapturedForward:
            self._trace(path, module)
        elif recipes := _norms.recipes_for(module, module in self._covered) or _vae.recipes_for(module):
            self._fuse(path, module, recipes)
        elif module not in self._covered and (kind.endswith("Block") or is_norm(module)):
            self.skipped.append(Entry(path, kind, "not recognised"))

    def _is_block(self, module: nn.Module) -> bool:
        return module in self._blocks and not any(map(_wan_original.recipes_for, module.modules()))

    def _trace(self, path: str, module: nn.Module, reason: str | None = None) -> None:
        """`reason` is why it has no recipe."""
        kind = type(module).__name__
        self._handled.add(module)
        forward = fused_forward(module)
        if forward is None and not (forward := CapturedForward(module)).install():
            self.skipped.append(Entry(path, kind, _OUT_OF_REACH))
            return
        self._covered.update(module.modules())
        self._set_precision(forward)
        is_fused, detail = forward.account()
        self.may_attend |= forward.outcomes is None or "attention" in forward.fused()
        entry = Entry(path, kind, f"{detail}; no recipe applies, since {reason}" if reason else detail)
        (self.fused if is_fused else self.skipped).append(entry)

    def _fuse(self, path: str, module: nn.Module, recipes: tuple[Recipe, ...]) -> None:
        kind = type(module).__name__
        self._handled.add(module)
        forward = fused_forward(module)
        if not isinstance(forward, FusedForward):
            forward = self._install(module, recipes)
        if isinstance(forward, str):
            if recipes[0].can_be_traced and forward != _OUT_OF_REACH:
                self._trace(path, module, forward)
            else:
                self.skipped.append(Entry(path, kind, forward))
            return
        self._note(path, module, forward)
        recipe = forward.recipe
        for name, options in recipe.parts.items():
            part_path = f"{path}.{name}".lstrip(".")
            if options:
                self._fuse(part_path, submodule(module, name), options)
            else:
                self._trace(part_path, submodule(module, name))
        for part in (submodule(module, name) for name in (*recipe.inlines, *recipe.reads)):
            self._handled.add(part)
            # A norm that gains a hook is called after all.
            if part is not None and not fused_forward(part) and (recipes := _norms.recipes_for(part, in_block=True)):
                self._install(part, recipes)

    def _note(self, path: str, module: nn.Module, forward: FusedForward) -> None:
        recipe = forward.recipe
        kind = type(module).__name__
        obstacle = forward.obstacle(module)
        if obstacle and recipe.can_be_traced:
            self._trace(path, module, obstacle)
        elif obstacle:
            self.skipped.append(Entry(path, kind, f"for as long as {obstacle}"))
        else:
            attends = recipe.fuses.startswith(_attention.FUSES)  # So it is no cross-attention.
            if attends or recipe.parts:
                self._set_precision(forward)
            self.may_attend |= attends
            precision = forward.attention_precision if attends else None
            detail = recipe.fuses.replace("attention", f"{precision} attention") if precision else recipe.fuses
            self.fused.append(Entry(path, kind, detail))

    def _set_precision(self, forward: CapturedForward) -> None:
        if self._attention_precision:
            forward.attention_precision = None if self._attention_precision == "off" else self._attention_precision

    def _install(self, module: nn.Module, recipes: tuple[Recipe, ...]) -> FusedForward | str:
        """With the first recipe that passes its trial, or else why there is none."""
        faults = []
        like = likeness(module)
        for recipe in [r for r in recipes if takes_same_arguments(module, r)] or recipes:
            if reason := recipe.unless(module):
                return reason
            if (key := (recipe, like)) not in self._verdicts:
                self._verdicts[key] = trial_fault(module, recipe)
            if fault := self._verdicts[key]:
                faults.append(fault)
                continue
            if traced := fused_forward(module):
                traced.remove()
            forward = FusedForward(module, recipe)
            return forward if forward.install() else _OUT_OF_REACH
        if not recipes[0].can_be_traced:
            self.faults.setdefault(type(module).__name__, faults[0])
        return faults[0]
