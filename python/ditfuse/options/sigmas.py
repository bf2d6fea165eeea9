"""The parser of --sigmas."""

import itertools
from typing import Any

from .parsers import number, several


def sigmas(value: Any) -> tuple[float, ...]:
    listed = value.tolist() if hasattr(value, "tolist") else value
    words = [word for item in several(str)(listed) for word in item.strip("[] ").replace(",", " ").split()]
    levels = several(number(0, 1))(words)
    if not any(levels) or len(levels) > 1001 or any(later >= earlier for earlier, later in itertools.pairwise(levels)):
        raise ValueError("falling noise levels, such as 1,0.75,0.5,0.25")
    return levels


sigmas.takes_list = True  # type: ignore[attr-defined]
