"""Tells a model's repeated blocks, and the layers in them, by their structure alone."""

import re
from typing import Any

from torch import nn

# A pipeline's parts that run once, and so have little time to save.
RUNS_ONCE = re.compile(r"vae|encoder|vocoder|safety_checker")
_IS_VAE = re.compile(r"vae|autoencoder", re.IGNORECASE)
# Attention alone has this many, and no feed-forward layer has.
_MANY_LINEARS = 4


def is_linear(module: Any) -> bool:
    """However it is wrapped or quantised."""
    return all(isinstance(module.__dict__.get(name), int) for name in ("in_features", "out_features"))


def is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower() and not module._modules


def linears_in(module: Any) -> list[nn.Module]:
    if is_linear(module):
        return [module]
    return [layer for child in module.children() for layer in linears_in(child)]


def is_list(module: nn.Module) -> bool:
    is_numbered = isinstance(module, nn.ModuleDict) and all(map(str.isdigit, module))
    return is_numbered or isinstance(module, (nn.ModuleList, nn.Sequential))


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _could_be_block(module: nn.Module) -> bool:
    linears = len(linears_in(module))
    has_norm = any(map(is_norm, module.modules()))
    return has_forward(module) and linears >= (2 if has_norm else _MANY_LINEARS)


def _innermost(module: nn.Module, is_member: bool) -> list[nn.Module]:
    inner = [block for child in module.children() for block in _innermost(child, is_list(module))]
    return inner or [module] * (is_member and _could_be_block(module))


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The innermost members of its lists that have a block's layers. Failing those, the model may be a block itself."""
    return [] if _IS_VAE.search(type(model).__name__) else _innermost(model, True)
