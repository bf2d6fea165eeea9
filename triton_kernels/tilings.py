"""The configurations that each kernel can be launched in. This file does not import Triton.

All of them compile without spills and fit their GPU's shared memory. None has been timed: `ditfuse tune` does that.
"""

from typing import NamedTuple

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
ATTENTION_VARIANTS = sorted({str(tiling) for tilings in _BY_FAMILY.values() for tiling in tilings[1:]})


def _family(architecture: str) -> str:
    if architecture.startswith("gfx"):
        return "cdna" if architecture.startswith("gfx9") else "rdna"
    number = int(architecture[3:])
    if number < 80:
        return "sm_75"
    # Any that is not named is taken to have mma.sync, and 99 KB of shared memory for a block.
    return {80: "sm_80", 86: "sm_86", 89: "sm_86", 90: "sm_90", 100: "sm_100", 103: "sm_100"}.get(number, "sm_120")


def attention_tilings(architecture: str | None, width: int, itemsize: int) -> list[Tiling]:
    """The default and then the other candidates, or none where all would spill. None is the interpreter."""
    family = _family(architecture or "sm_90")
    if itemsize == 2 and width <= 128:
        # Masking the columns of a head that is padded takes registers.
        cramped = 64 < width < 128 and family in ("sm_80", "sm_86", "sm_120")
        return [Tiling(128, 16, 8, 2)] if cramped else _BY_FAMILY[family]
    if family == "rdna" or (family == "sm_75" and width > 128):
        return []
    if itemsize == 4:
        return [Tiling(32, 32, 4, 1) if width <= 64 and family != "sm_75" else Tiling(16, 16, 4, 1)]
    return [Tiling(32 if width <= 256 else 16, 16, 4, 1)]
