"""A `forward` of one instance's own: how it is put in place and taken out, and what copies and pickles get."""

import abc
import copy
import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ._blocks import is_linear
from ._hooks import MARK, PLAIN_LINEARS, holders, is_class_forward, is_hooked

# What a patched instance gains besides `forward`. copy and pickle look for their methods on the instance.
ATTRIBUTES = (MARK, "__getstate__", "__deepcopy__")


class _Thread(threading.local):
    # A block is being captured here, or run from its capture. It needs to see its layers' own maths.
    capturing = False
    cast: Any = None
    run: Any = None


thread = _Thread()


class InstanceForward(abc.ABC):
    def __init__(self, module: nn.Module) -> None:
        # Weak, so that deleting a model frees its memory at once.
        self.module = weakref.ref(module)
        self.active = True
        self.attention_precision: str | None = None
        self.checked = type(module).forward
        self.function: Callable | None = None

    @abc.abstractmethod
    def run(self, module: Any, args: tuple, kwargs: dict[str, Any]) -> Any: ...

    def run_original(self, module: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        # Dynamo cannot call a method through one of diffusers' block classes, so use our own reference where it holds.
        original = self.checked if type(module).forward is self.checked else type(module).forward
        return original(module, *args, **kwargs)

    def install(self) -> bool:
        """Takes the place of the class's `forward`, beneath any hooks. False if that place is out of reach."""
        module: Any = self.module()
        if not (places := holders(module, lambda forward: is_class_forward(forward, module))):
            return False

        # Dynamo knows a plain function by its code, and any other callable by its identity: it would compile each
        # block of a model separately, and give up after a few.
        def forward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() and thread.capturing:
                return self.run_original(self.module(), args, kwargs)
            return self.run(self.module(), args, kwargs)

        forward.__code__ = _code_for(forward.__code__, type(module).__name__)
        forward.__signature__ = inspect.signature(self._original())  # type: ignore[attr-defined]
        self.function = forward
        for holder, name in places:
            setattr(holder, name, forward)
        vars(module).update(zip(ATTRIBUTES, (self, self._unpatched_state, self._deep_copy), strict=True))
        return True

    def remove(self) -> None:
        module: Any = self.module()
        # Someone else's wrapper may hold the function where we cannot reach.
        self.active = False
        for holder, name in holders(module, lambda forward: forward is self.function):
            if holder is module and name == "forward":
                del module.forward
            else:
                setattr(holder, name, self._original())
        for name in ATTRIBUTES:
            del vars(module)[name]

    def _original(self) -> Callable:
        module: Any = self.module()
        return types.MethodType(type(module).forward, module)

    def _unpatched_state(self) -> dict[str, Any]:
        """A pickled model loads unpatched: ditfuse may be absent there, or the other library a different release."""
        state = {k: v for k, v in vars(self.module()).items() if k not in (*ATTRIBUTES, "_compiled_call_impl")}
        if state.get("forward") is self.function:
            del state["forward"]
        return {name: self._original() if value is self.function else value for name, value in state.items()}

    def _deep_copy(self, memo: dict) -> nn.Module:
        module: Any = self.module()
        twin = memo[id(module)] = object.__new__(type(module))
        twin.__setstate__(copy.deepcopy(self._unpatched_state(), memo))
        forward = copy.copy(self)
        forward.module = weakref.ref(twin)
        forward.install()
        return twin


@functools.cache
def _code_for(code: types.CodeType, kind: str) -> types.CodeType:
    """Dynamo limits recompilations for each code object, so each class gets its own, as it had before."""
    return code.replace(co_name=f"fused_{kind}")


def fused_forward(module: nn.Module) -> Any:
    """The module's `InstanceForward`, or None."""
    return vars(module).get(MARK)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list, dict)):
            found += tensors_in(value.values() if isinstance(value, dict) else value)
        elif fields := getattr(type(value), "__dataclass_fields__", None):
            found += tensors_in([getattr(value, name, None) for name in fields])
    return found


def needs_gradient(module: nn.Module, tensors: list[Tensor]) -> bool:
    """The kernels have no backward pass, and the original's is the one that training expects.

    A trainer may keep its adapters outside the model, and reach them from a hook or from a layer of its own.
    """
    if not torch.is_grad_enabled():
        return False
    layers = list(module.modules())[1:]
    is_open = any(is_hooked(layer) or (is_linear(layer) and type(layer) not in PLAIN_LINEARS) for layer in layers)
    return is_open or any(t.requires_grad for t in (*tensors, *module.parameters()))
