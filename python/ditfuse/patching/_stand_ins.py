"""What the tracer sees of a block: a shallow twin, with a stand-in for each layer that has to be called as it is.

Hooks, adapters and other libraries' quantised layers then run as ever, from inside the graph or between two graphs.
"""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from ._blocks import has_forward, is_linear, is_norm, linears_in
from ._code import methods_of, names_in
from ._hooks import is_hooked
from ._instance import ATTRIBUTES, thread
from ._quantized_linear import QuantizedLinear

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_NOT_SHARED = frozenset((*ATTRIBUTES, *_HOOKS, "forward", "_modules", "_compiled_call_impl"))


class SurpriseError(Exception):
    """A layer's result is not what the graph was traced for."""


class Cast:
    """The twins and the layers behind the stand-ins, for one call of a block."""

    def __init__(self, block: nn.Module, whole: bool, earlier: Mapping[int, nn.Module]) -> None:
        """Unless it is traced `whole`, the graph breaks at each of the block's larger parts.

        `earlier` twins, by their modules' ids, are used again.
        """
        self._earlier = earlier
        self.module = block
        self.whole = whole
        self.layers: list[nn.Module] = []
        # Equal for calls that one capture can serve.
        self.structure: list[Any] = []
        # The first hooked part that no graph can call.
        self.obstacle: nn.Module | None = None
        self._twins: list[tuple[nn.Module, nn.Module, dict[str, Any]]] = []
        self._kinds: dict[type, None] = {type(block): None}
        self.block = self._twin(block, self._children(block), None)
        self.methods = [method for kind in self._kinds for method in methods_of(kind)]
        self.structure += self.methods
        self.has_twins = bool(self._twins)
        # These are the user's own, and may talk to the block.
        self.has_torch_hooks = any(vars(layer)[name] for layer in self.layers for name in _HOOKS)

    def _children(self, module: nn.Module) -> dict[str, nn.Module]:
        """Those that have a twin."""
        twins = {}
        for name, child in module._modules.items():
            if child is not None and (twin := self._cast(child)) is not child:
                twins[name] = twin
        return twins

    def _cast(self, module: Any) -> nn.Module:
        kind = type(module)
        hooked = is_hooked(module)
        self.structure.append(kind)
        self._kinds[kind] = self._kinds[type(vars(module).get("processor"))] = None
        if kind is nn.Linear and not hooked and type(module.weight) is nn.Parameter:
            return module
        slot = len(self.layers)
        if is_linear(module) or (hooked and is_norm(module)):
            watched = hooked or kind is not QuantizedLinear
            width = module.out_features if is_linear(module) else None
            return self._twin(module, {}, _in_graph(slot, width, watched) if self.whole else _between_graphs(slot))
        children = self._children(module)
        if hooked and self.whole:
            self.obstacle = self.obstacle or module
        is_called = not self.whole and has_forward(module) and (hooked or children or len(linears_in(module)) > 1)
        return self._twin(module, children, _between_graphs(len(self.layers)) if is_called else None)

    def _twin(self, module: nn.Module, children: dict[str, nn.Module], stand_in: Callable | None) -> nn.Module:
        if not children and not stand_in:
            return module
        twin = self._earlier.get(id(module))
        if twin is None or type(twin) is not type(module):
            twin = object.__new__(type(module))
        vars(twin).clear()
        state = {name: value for name, value in vars(module).items() if name not in _NOT_SHARED}
        vars(twin).update(state, _modules={**module._modules, **children})
        vars(twin).update((name, collections.OrderedDict()) for name in _HOOKS)
        self._twins.append((module, twin, state))
        if stand_in:
            vars(twin)["forward"] = stand_in
            self.layers.append(module)
            self.structure.append(stand_in)
        return twin

    def twins(self) -> dict[int, nn.Module]:
        return {id(module): twin for module, twin, _ in self._twins}

    def synchronise(self) -> None:
        """What has been assigned to a twin or deleted from it goes to its module, and the other way."""
        for module, twin, state in self._twins:
            for source, other in ((twin, module), (module, twin)):
                for name, value in vars(source).items():
                    if state.get(name, state) is not value and name not in _NOT_SHARED:
                        state[name] = vars(other)[name] = value
                for name in state.keys() - vars(source).keys():
                    del state[name]
                    vars(other).pop(name, None)

    def call(self, slot: int, *args: Any, **kwargs: Any) -> Any:
        thread.capturing = False
        try:
            return self.layers[slot](*args, **kwargs)
        finally:
            thread.capturing = True


def _call_in_graph(cast: Cast, slot: int, x: Tensor) -> Any:
    """The graph has read the block's attributes before it began."""
    if not cast.has_torch_hooks:
        return cast.call(slot, x)
    before = [(part, dict(vars(part))) for part in cast.module.modules()]
    y = cast.call(slot, x)
    changed = {name for part, old in before for name, value in vars(part).items() if old.get(name, old) is not value}
    if read := changed & names_in(cast.methods):
        raise SurpriseError(f"a hook sets {min(read)}, which its code uses")
    return y


@functools.cache
def _in_graph(slot: int, width: int | None, watched: bool) -> Callable[[Tensor], Tensor]:
    """For a linear layer or, with no width, a norm. If it is `watched`, others may keep its input or its result."""

    def layer(x: Tensor) -> Tensor:
        sizes = x.shape if width is None else (*x.shape[:-1], width)
        is_cast = width is not None and torch.is_autocast_enabled(x.device.type)
        dtype = torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype
        if isinstance(x, FakeTensor):
            return x.new_empty(sizes, dtype=dtype)
        y = _call_in_graph(thread.cast, slot, x)
        if type(y) is not Tensor or (y.shape, y.dtype, y.device) != (sizes, dtype, x.device):
            kind = type(thread.cast.layers[slot]).__name__
            raise SurpriseError(f"a {kind} in it gives an unusual shape, dtype or device")
        return y.contiguous()

    layer.watched = watched  # type: ignore[attr-defined]
    return torch.compiler.allow_in_graph(layer)


@functools.cache
def _between_graphs(slot: int) -> Callable[..., Any]:
    def part(*args: Any, **kwargs: Any) -> Any:
        cast = thread.cast
        cast.synchronise()
        try:
            return cast.call(slot, *args, **kwargs)
        finally:
            cast.synchronise()

    return torch.compiler.disable(part)
