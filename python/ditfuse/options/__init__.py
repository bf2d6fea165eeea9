"""Every option, once: its type, limits and help serve Python keywords, flags and config files alike.

The command line's --help reads this, so it must not import torch.
"""

from .engine import (
    ApproximateOptions,
    EngineOptions,
    FileOptions,
    MemoryOptions,
    ModelOptions,
    ParallelOptions,
    WarmupOptions,
)
from .fields import label, option, option_names, parse_value
from .files import QUALITIES
from .reading import accepted, engine_options, from_client, parse_options, refuse
from .sampling import (
    MAX_BLOCKS,
    MAX_FRAMES,
    MAX_SEED,
    MAX_SIDE,
    CommonOptions,
    FamilyOptions,
    LongLiveOptions,
    SamplingOptions,
)

__all__ = [
    "MAX_BLOCKS",
    "MAX_FRAMES",
    "MAX_SEED",
    "MAX_SIDE",
    "QUALITIES",
    "ApproximateOptions",
    "CommonOptions",
    "EngineOptions",
    "FamilyOptions",
    "FileOptions",
    "LongLiveOptions",
    "MemoryOptions",
    "ModelOptions",
    "ParallelOptions",
    "SamplingOptions",
    "WarmupOptions",
    "accepted",
    "engine_options",
    "from_client",
    "label",
    "option",
    "option_names",
    "parse_options",
    "parse_value",
    "refuse",
]
