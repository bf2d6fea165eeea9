"""Finds the linear layers of any model's repeated blocks, and rounds them to 8 bits."""

import collections
import re
from collections.abc import Iterable
from types import MethodType
from typing import Any

from torch import nn

from ..errors import InputError
from ._apply import modules_of
from ._blocks import RUNS_ONCE, is_list
from ._hooks import holders
from ._quantized_linear import METHODS, QuantizedLinear
from ._report import Entry, QuantizationReport

_MODULATION = re.compile(r"modulation|adaln|(^|[._])mod(\.|$)|norm[^.]*\.linear", re.IGNORECASE)
_ROUTER = re.compile(r"(^|\.)(router|gate)$")
_ADAPTER = re.compile(r"(^|\.)lora_")
_NARROWEST = 16


def quantize(target: Any, method: str = "int8", *, ignored_layers: Iterable[str] = ()) -> QuantizationReport:
    """Converts the linear layers of a model's repeated blocks to "int8" or "fp8", in place and for good.

    Of a pipeline it converts the denoisers. A layer whose path contains one of `ignored_layers` is left as it is.
    """
    method = "int8" if method == "convrot_int8" else method
    if method not in METHODS:
        raise InputError(f"method is {method!r}; it must be {' or '.join(METHODS)}")
    modules = dict(modules_of(target))
    layers = {path: module for path, module in modules.items() if isinstance(module, nn.Linear)}
    ignored = [ignored_layers] if isinstance(ignored_layers, str) else list(ignored_layers)
    if unknown := [part for part in ignored if not any(part in path for path in layers)]:
        raise InputError(f"ignored_layers has {unknown[0]!r}, which is in no linear layer's path")
    in_blocks = {module for parent in modules.values() for block in _blocks_in(parent) for module in block.modules()}
    owners = collections.Counter(id(p) for module in modules.values() for p in module.parameters(recurse=False))
    offloaded = {part for module in modules.values() if _is_offloaded(module) for part in module.modules()}
    converted = []
    skipped = []
    for path, layer in layers.items():
        kind = type(layer).__name__
        if isinstance(layer, QuantizedLinear):
            reason = None if layer.method == method else f"it is in {layer.method} already"
        elif not isinstance(target, nn.Module) and RUNS_ONCE.search(path.partition(".")[0]):
            reason = "it runs only once; to convert that model, pass it by itself"
        elif layer not in in_blocks:
            reason = "it is outside the repeated blocks"
        elif any(part in path for part in ignored):
            reason = "it is in ignored_layers"
        elif layer in offloaded:
            reason = "its weight is offloaded; quantise before offloading"
        elif not (reason := _sensitivity(path, layer) or _obstacle(layer, owners)):
            beneath_hooks = _holders_of_forward(layer) if "forward" in vars(layer) else []
            QuantizedLinear.convert(layer, method)
            for holder, name in beneath_hooks:
                setattr(holder, name, MethodType(QuantizedLinear.forward, layer))
        if reason:
            skipped.append(Entry(path, kind, reason))
        else:
            converted.append(Entry(path, "Linear", method))
    return QuantizationReport(tuple(converted), tuple(skipped))


def _blocks_in(parent: nn.Module) -> list[nn.Module]:
    members = [child for child in parent.children() if child._modules]
    if not is_list(parent):
        return []
    counts = collections.Counter(map(type, members))

    def is_block(member: nn.Module) -> bool:
        """A list may have only one of a kind, which then is more than a layer and its activation."""
        layers = sum(isinstance(module, nn.Linear) for module in member.modules())
        return counts[type(member)] > 1 or (layers > 1 and not isinstance(parent, nn.Sequential))

    return list(filter(is_block, members))


def _is_offloaded(module: nn.Module) -> bool:
    """By a hook that keeps the weights elsewhere: diffusers' for groups, or accelerate's for a layer."""
    if "group_offloading" in getattr(vars(module).get("_diffusers_hook"), "hooks", ()):
        return True
    return "_hf_hook" in vars(module) and any(p.is_meta for p in module.parameters(recurse=False))


def _holders_of_forward(layer: nn.Linear) -> list[tuple[Any, str]]:
    return holders(layer, lambda forward: getattr(forward, "__func__", None) is nn.Linear.forward)


def _sensitivity(path: str, layer: nn.Linear) -> str | None:
    if _ADAPTER.search(path):
        return "it is a LoRA's"
    if _MODULATION.search(path):
        return "it makes a modulation, on which every token depends"
    if _ROUTER.search(path) and layer.out_features < layer.in_features:
        return "it chooses experts"
    return "it is too narrow to gain" if min(layer.in_features, layer.out_features) < _NARROWEST else None


def _obstacle(layer: Any, owners: collections.Counter[int]) -> str | None:
    if type(layer) is not nn.Linear or type(layer.weight) is not nn.Parameter or layer.weight.itemsize not in (2, 4):
        return "it is no plain linear layer in fp32, fp16 or bf16"
    if not _holders_of_forward(layer):
        return "something else has replaced its forward"
    return "its weight is shared" if owners[id(layer.weight)] > 1 else None
