"""The released models' sizes, at their default requests."""

from typing import NamedTuple

import torch


class Model(NamedTuple):
    family: str  # whose blocks it has
    tokens: int
    cpu_tokens: int  # For a video, a few frames; a whole clip's attention would take a CPU minutes.
    heads: int
    hidden: int  # the feed-forward layer's width
    head_size: int = 128
    batch: int = 1

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def rms(self) -> bool:
        """The block's norm; otherwise LayerNorm."""
        return self.family == "z-image"

    @property
    def across_heads(self) -> bool:
        """The QK norm; otherwise per head."""
        return self.family in ("wan", "wan-5b", "longlive", "mova")

    def tokens_on(self, device: torch.device) -> int:
        return self.cpu_tokens if device.type == "cpu" else self.tokens


MODELS = {
    "wan-1.3b": Model("wan", 32760, 4680, 12, 8960),
    "wan-14b": Model("wan", 32760, 4680, 40, 13824),
    "z-image": Model("z-image", 4128, 4128, 30, 10240),  # Ming-Omni's DiT too
    "qwen-image": Model("qwen-image", 6889, 6889, 24, 12288),
    "wan-5b": Model("wan-5b", 27280, 2640, 24, 14336),
    "longlive": Model("longlive", 7040, 1760, 24, 14336),
    "mova": Model("mova", 43120, 2640, 40, 13824),
    "flux.1": Model("flux.1", 4608, 4608, 24, 12288),
    "flux.2-klein-4b": Model("flux.2", 4608, 4608, 24, 9216),
    "flux.2-klein-9b": Model("flux.2", 4608, 4608, 32, 12288),
    "flux.2-dev": Model("flux.2", 4608, 4608, 48, 18432),
}
# Between them, these have every kind of norm and of attention.
USUAL_MODELS = ("wan-1.3b", "wan-14b", "z-image", "qwen-image")


def own_model(batch: int, tokens: int, heads: int, head_size: int) -> Model:
    return Model("flux.1", tokens, tokens, heads, 4 * heads * head_size, head_size, batch)
