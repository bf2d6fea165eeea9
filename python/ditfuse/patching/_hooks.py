"""Living with hooks: torch's own, and those of accelerate and diffusers, which wrap an instance's `forward`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from ._quantized_linear import QuantizedLinear
from ._recipe import Mixer

# The attribute in which a patched module keeps its `InstanceForward`.
MARK = "_ditfuse_forward"
# These keep nothing, and use nothing but their own tensors.
PLAIN_LINEARS = (nn.Linear, QuantizedLinear, Mixer)


def is_class_forward(forward: Any, module: nn.Module) -> bool:
    """Removing a hook leaves the class's method behind on the instance, where it changes nothing."""
    return getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def is_hooked(module: nn.Module) -> bool:
    """Whether calling the module does anything besides its class's `forward`, or ours in its place."""
    if module._forward_hooks or module._forward_pre_hooks or has_global_hooks():
        return True
    if "forward" not in module.__dict__:
        return False
    forward = module.__dict__["forward"]
    is_ours = MARK in module.__dict__ and forward is module.__dict__[MARK].function
    return not is_ours and not is_class_forward(forward, module)


def may_overwrite(*makers: nn.Module) -> bool:
    """Whether what these layers return is ours alone. A hook or a wrapper may keep it, and a compiler plans its own."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    return all(type(layer) in PLAIN_LINEARS and not is_hooked(layer) for layer in makers)


def holders(module: nn.Module, wanted: Callable[[Any], bool]) -> list[tuple[Any, str]]:
    """The (object, attribute) pairs that hold a wanted `forward`, on the module or beneath its hooks."""
    places: list[tuple[Any, str]] = [(module, "forward"), (module, "_old_forward")]
    for link in getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ()):
        places += [(link, "forward"), (link, "original_forward")]
    return [(holder, name) for holder, name in places if wanted(getattr(holder, name, None))]
