"""What a patched module has for a `forward`: the fused code when nothing stands in its way, else the original."""

import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ._hooks import holders, is_class_forward, is_hooked
from ._recipe import Recipe, submodule

_MARK = "_ditfuse_forward"
# What a patched instance gains besides `forward`. copy and pickle look for their methods on the instance.
ATTRIBUTES = (_MARK, "__getstate__", "__deepcopy__")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class FusedForward:
    def __init__(self, module: nn.Module, recipe: Recipe, processor: type | None) -> None:
        # Weak, so that deleting a model frees its memory at once.
        self.module = weakref.ref(module)
        self.recipe = recipe
        self.active = True
        self.attention_precision: str | None = None
        # The code that passed the trial.
        self.checked = type(module).forward
        self.processor = processor
        self.processor_call = None if processor is None else processor.__call__
        self.kinds = tuple((path, type(submodule(module, path))) for path in (*recipe.inlines, *recipe.reads))
        self._function: Callable | None = None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if self.obstacle(module) is None and self._takes(module, _tensors((*args, *kwargs.values()))):
            result = self.recipe.forward(module, *args, **kwargs)
            if result is not None:
                return result
        # Dynamo cannot call a method through one of diffusers' block classes, so use our own reference where it holds.
        original = self.checked if type(module).forward is self.checked else type(module).forward
        return original(module, *args, **kwargs)

    def obstacle(self, module: Any) -> str | None:
        """Why the original must run for now. Asked on every call, since hooks and processors come and go."""
        if not self.active or type(module).forward is not self.checked:
            return "its class has changed since it was patched"
        if self.processor is not None:
            kind = type(module.processor)
            if kind is not self.processor or kind.__call__ is not self.processor_call:
                return f"it has the attention processor {kind.__name__}"
            if module.processor._parallel_config is not None:
                return "it uses context parallelism"
        for path, kind in self.kinds:
            part = submodule(module, path)
            if type(part) is not kind:
                return f"its {path} has been replaced"
            if part is not None and path in self.recipe.inlines and is_hooked(part):
                return f"its {path} has a hook"
        return self.recipe.unless(module)

    def _takes(self, module: nn.Module, tensors: list[Tensor]) -> bool:
        if not tensors or any(type(t) is not Tensor or t.is_nested for t in tensors):
            return False
        x = tensors[0]
        if x.dtype not in _DTYPES or not (x.is_cpu or x.is_cuda) or not (x.ndim == 3 or self.recipe.any_axes):
            return False
        # The kernels have no backward pass, and the original's is the one that training expects.
        return not torch.is_grad_enabled() or not any(t.requires_grad for t in (*tensors, *module.parameters()))

    def install(self) -> bool:
        """Takes the place of the class's `forward`, beneath any hooks. False if that place is out of reach."""
        module: Any = self.module()
        if not (places := holders(module, lambda forward: is_class_forward(forward, module))):
            return False

        # Dynamo knows a plain function by its code, and any other callable by its identity: it would compile each
        # block of a model separately, and give up after a few.
        def forward(*args: Any, **kwargs: Any) -> Any:
            return self.run(*args, **kwargs)

        forward.__code__ = _code_for(forward.__code__, type(module).__name__)
        forward.__signature__ = inspect.signature(self._original())  # type: ignore[attr-defined]
        self._function = forward
        for holder, name in places:
            setattr(holder, name, forward)
        vars(module).update(zip(ATTRIBUTES, (self, self._unpatched_state, self._deep_copy), strict=True))
        return True

    def remove(self) -> None:
        module: Any = self.module()
        # Someone else's wrapper may hold the function where we cannot reach.
        self.active = False
        for holder, name in holders(module, lambda forward: forward is self._function):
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
        if state.get("forward") is self._function:
            del state["forward"]
        return {name: self._original() if value is self._function else value for name, value in state.items()}

    def _deep_copy(self, memo: dict) -> nn.Module:
        module: Any = self.module()
        twin = memo[id(module)] = object.__new__(type(module))
        twin.__setstate__(copy.deepcopy(self._unpatched_state(), memo))
        fused = copy.copy(self)
        fused.module = weakref.ref(twin)
        fused.install()
        return twin


@functools.cache
def _code_for(code: types.CodeType, kind: str) -> types.CodeType:
    """Dynamo limits recompilations for each code object, so each class gets its own, as it had before."""
    return code.replace(co_name=f"fused_{kind}")


def fused_forward(module: nn.Module) -> FusedForward | None:
    return vars(module).get(_MARK)


def precision_of(attn: nn.Module) -> str | None:
    """A twin in its trial has none."""
    forward = getattr(attn, _MARK, None)
    return None if forward is None else forward.attention_precision


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list, dict)):
            found += _tensors(value.values() if isinstance(value, dict) else value)
    return found
