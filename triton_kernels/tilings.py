"""The configurations that each kernel can be launched in. This file does not import Triton.

All of them compile without spills and fit their GPU's shared memory. None has been timed: `ditfuse tune` does that.
"""

from typing import Any, NamedTuple

# For the row kernels: elements that a thread holds, in place of 16.
ROW_VARIANTS = {"more-warps": 8, "fewer-warps": 32}


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys}x{self.stages}"


# For 16-bit heads of up to 128. The first is the default.
_BY_FAMILY = {
    "sm_75": [Tiling(32, 16, 4, 1)],  # Triton uses no tensor cores before sm_80.
    "sm_80": [Tiling(128, 32, 8, 3), Tiling(64, 64, 4, 3)],
    "sm_86": [Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 3)],
    "sm_90": [Tiling(128, 128, 8, 3), Tiling(128, 128, 8, 2), Tiling(128, 64, 8, 3)],
    "sm_100": [Tiling(128, 128, 8, 2), Tiling(128, 64, 8, 3)],
    "sm_120": [Tiling(128, 32, 8, 3), Tiling(64, 32, 4, 2)],
    "cdna": [Tiling(128, 32, 4, 1), Tiling(128, 32, 4, 2), Tiling(128, 64, 4, 1)],
    "rdna": [Tiling(64, 16, 8, 1)],
}
_INT8 = {**_BY_FAMILY, "sm_75": [], "sm_100": [Tiling(128, 64, 8, 3)]}
_FP8_VALUES = {
    "sm_86": [Tiling(128, 32, 8, 3)],
    "sm_90": [Tiling(128, 128, 8, 3), Tiling(128, 64, 8, 3)],
    "sm_100": [Tiling(128, 64, 8, 3)],
    "sm_120": [Tiling(128, 32, 8, 3)],
}


def _variants(*tables: dict[str, list[Any]]) -> tuple[str, ...]:
    return tuple(sorted({str(tiling) for table in tables for tilings in table.values() for tiling in tilings[1:]}))


class ProductTiling(NamedTuple):
    tokens: int
    columns: int
    depth: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.tokens}x{self.columns}x{self.depth}"


_SMALL_CACHE = [ProductTiling(128, 128, 64, 8, 4), ProductTiling(128, 128, 128, 8, 3), ProductTiling(64, 128, 64, 4, 4)]
_PRODUCTS = {
    "sm_75": [],
    "sm_80": [ProductTiling(128, 128, 128, 8, 3), ProductTiling(128, 128, 64, 8, 4)],
    "sm_86": _SMALL_CACHE,
    "sm_90": [ProductTiling(128, 256, 128, 8, 3), ProductTiling(128, 128, 128, 8, 4)],
    "sm_100": [ProductTiling(128, 128, 128, 8, 3), ProductTiling(128, 128, 64, 8, 4)],
    "sm_120": _SMALL_CACHE,
    "cdna": [ProductTiling(128, 128, 128, 8, 2), ProductTiling(128, 256, 64, 8, 2)],
    "rdna": [ProductTiling(64, 64, 64, 4, 1), ProductTiling(64, 128, 64, 8, 1)],
}
# Each kernel's other ways, by name.
VARIANTS = {
    **dict.fromkeys(("norm_modulate", "qk_norm_rope", "activation"), tuple(ROW_VARIANTS)),
    "attention": _variants(_BY_FAMILY),
    "int8_attention": _variants(_INT8, _FP8_VALUES),
    "int8_product": _variants(_PRODUCTS),
}


def product_tilings(architecture: str | None) -> list[ProductTiling]:
    """The default and then the other candidates."""
    return _PRODUCTS[_family(architecture or "sm_90")]


def _family(architecture: str) -> str:
    if architecture.startswith("gfx"):
        return "cdna" if architecture.startswith("gfx9") else "rdna"
    number = int(architecture[3:])
    if number < 80:
        return "sm_75"
    # Any that is not named is taken to have mma.sync, and 99 KB of shared memory for a block.
    return {80: "sm_80", 86: "sm_86", 89: "sm_86", 90: "sm_90", 100: "sm_100", 103: "sm_100"}.get(number, "sm_120")


def attention_tilings(
    architecture: str | None, width: int, itemsize: int, int8: bool = False, fp8: bool = False
) -> list[Tiling]:
    """The default and then the other candidates, or none where all would spill. None is the interpreter.

    `itemsize` is the output's. `int8` is said of the queries and keys, and `fp8` of the values.
    """
    family = _family(architecture or "sm_90")
    if int8 and (itemsize != 2 or width > 128) and architecture:
        return []
    if int8 and architecture:
        return _FP8_VALUES.get(family, []) if fp8 else _INT8[family]
    if itemsize == 2 and width <= 128:
        # Masking the columns of a head that is padded takes registers.
        cramped = 64 < width < 128 and family in ("sm_80", "sm_86", "sm_120")
        return [Tiling(128, 16, 8, 2)] if cramped else _BY_FAMILY[family]
    if family == "rdna" or (family == "sm_75" and width > 128):
        return []
    if itemsize == 4:
        return [Tiling(32, 32, 4, 1) if width <= 64 and family != "sm_75" else Tiling(16, 16, 4, 1)]
    return [Tiling(32 if width <= 256 else 16, 16, 4, 1)]
