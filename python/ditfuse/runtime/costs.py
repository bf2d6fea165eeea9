"""What a tuning table says of the approximations: on some cards and at some sizes, one is slower as well as lossy."""

import torch

from ..errors import note
from ..ops import _tables
from ..options import SamplingOptions


def form_of(kind: str, width: int, dtype: torch.dtype) -> str:
    return f"cost of {kind} {str(dtype)[6:]} {width}"


def warn_of_slow_approximations(
    options: SamplingOptions, sage: bool, width: int, tokens: int, dtype: torch.dtype, device: torch.device
) -> None:
    asked = {
        "sparse": options.sparse_attention and f"--sparse-attention at a sparsity of {options.sparsity:g}",
        str(options.quantization): options.quantization and f"--quantization {options.quantization}",
        f"{options.attention_precision} attention": options.attention_precision
        and f"--attention-precision {options.attention_precision}",
        "sage": sage and "--attention-backend sage",
    }
    for kind, flag in asked.items():
        cost = _tables.cost_of(device, form_of(kind, width, dtype), (tokens,)) if flag else None
        if cost is None or "exact" not in cost.seconds:
            continue
        seconds = cost.seconds.get("approximate", 0)
        if kind == "sparse":
            # Attention grows with the square of the length, and putting the tokens in order only with the length.
            seconds = cost.seconds.get("half masked", 0) * 2 * (1 - (options.sparsity or 0))
            seconds += cost.seconds.get("reordering", 0) * cost.lengths[0] / tokens
        if (ratio := seconds / cost.seconds["exact"]) > 1:
            part = "the products" if kind == options.quantization else "attention"
            measured = f"by `ditfuse tune`'s measurement, it makes {part} take {ratio:.2f} times as long at this size"
            note(f"{flag} is slower than the exact run on this device: {measured}")
