"""A tiny random build of each of diffusers' image and video transformers, to try `patch` on without a checkpoint."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError, suggestion
from . import _pictures, _videos
from ._sample import SIZES, Sample

_TABLE = {**_pictures.TABLE, **_videos.TABLE}
NAMES: tuple[str, ...] = tuple(sorted(_TABLE))


def build(name: str) -> tuple[nn.Module, Callable[[int], dict[str, Any]]]:
    """The model, and a function that gives the keyword arguments of one call.

    The function's argument lengthens the picture and the text. The same argument gives the same values, in new tensors.
    """
    if name not in _TABLE:
        raise InputError(f"there is no tiny build of {name}{suggestion(name, NAMES)}")
    kind = getattr(importlib.import_module("diffusers.models.transformers"), name, None)
    if kind is None:
        raise InputError(f"this release of diffusers has no {name}")
    arguments, settings = _TABLE[name]
    sizes = {key: SIZES[key] for key in inspect.signature(kind.__init__).parameters if key in SIZES}
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        model = kind(**sizes | settings).eval()
        for layer in model.modules():
            for key, parameter in layer.named_parameters(recurse=False):
                parameter.data = _random(layer, key, parameter)

    def inputs(extra: int) -> dict[str, Any]:
        with torch.device("cpu"):
            return {**arguments(Sample(model, extra)), "return_dict": False}

    return model, inputs


def _random(layer: nn.Module, key: str, initial: Tensor) -> Tensor:
    """Values that keep activations of order one."""
    values = torch.randn(initial.shape, dtype=torch.float32)
    if isinstance(layer, nn.Embedding):
        return values
    if bool((initial == 1).all()):  # A norm's weight. Some add the one themselves, and start at zero.
        return 1 + 0.2 * values
    if key == "weight" and values.ndim > 1:
        return 0.8 * values / values[0].numel() ** 0.5
    if values.ndim == 3 and min(values.shape) > 1:  # A matrix for each expert.
        return 0.8 * values / values.shape[1] ** 0.5
    return 0.2 * values
