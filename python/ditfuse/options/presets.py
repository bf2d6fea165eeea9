"""A size preset, by its name or its numbers, stands for the largest size within it that the model can make."""

from collections.abc import Mapping
from typing import Any

from ..errors import note
from .files import SIZES
from .reading import parse_options
from .sampling import SamplingOptions

_SIDES = ("width", "height")


def with_rounded_preset(given: Mapping[str, Any], size_rules: Mapping[str, Any], model_id: str) -> dict[str, Any]:
    options = parse_options(SamplingOptions(), {side: given.get(side) for side in _SIDES})
    preset = options.width, options.height
    if preset not in SIZES.values():
        return dict(given)
    size = {}
    for side, value in zip(_SIDES, preset, strict=True):
        first, step = size_rules.get(side, (1, 1))
        size[side] = value - (value - first) % step if step else value
    if tuple(size.values()) != preset:
        note("{} cannot make {} x {}, so it makes {} x {}".format(model_id, *preset, *size.values()))
    return {**given, **size}
