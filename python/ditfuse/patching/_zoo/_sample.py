"""The sizes that the tiny models share, and the tensors that their calls are made of."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# All different, so that mixing two up shows.
BATCH = 2
HEADS = 5
HEAD = 32
WIDTH = HEADS * HEAD
FEED_FORWARD = 208
CHANNELS = 12
TEXT_WIDTH = 56
POOLED_WIDTH = 28
VISION_WIDTH = 44
VISION_TOKENS = 9
TIME_WIDTH = 64
AXES = (8, 12, 12)  # How RoPE divides a head between frames, rows and columns.
# For models with fewer heads of keys than of queries.
GROUPED_HEADS = 6
KEY_HEADS = 3
GROUPED_WIDTH = GROUPED_HEADS * HEAD

_NAMES_OF_SIZES: dict[Any, str] = {
    2: "num_layers n_layers num_hidden_layers depth num_single_layers num_refiner_layers n_refiner_layers"
    " num_mmdit_layers num_single_dit_layers mmdit_layers num_text_blocks num_visual_blocks",
    HEADS: "num_attention_heads num_heads n_heads n_kv_heads num_cross_attention_heads",
    HEAD: "attention_head_dim head_dim cross_attention_head_dim",
    WIDTH: "hidden_size dim model_dim caption_projection_dim cross_attention_dim",
    FEED_FORWARD: "ffn_dim ff_dim intermediate_size ffn_hidden_size",
    CHANNELS: "in_channels out_channels in_visual_dim out_visual_dim",
    TEXT_WIDTH: "joint_attention_dim text_dim text_embed_dim caption_channels cap_feat_dim context_in_dim in_text_dim",
    POOLED_WIDTH: "pooled_projection_dim in_text_dim2",
    TIME_WIDTH: "time_embed_dim time_embed_hidden_dim time_dim freq_dim condition_dim",
    AXES: "axes_dims_rope rope_axes_dim axes_dims axes_dim_rope rope_dim_list rope_dim",
}
# A model takes those that its class has an argument for. Its other arguments' defaults are a released checkpoint's.
SIZES = {name: size for size, names in _NAMES_OF_SIZES.items() for name in names.split()}

Arguments = dict[str, Any]


class Sample:
    """Seeded tensors for one call. `rows` and `columns` count tokens."""

    def __init__(self, model: Any, extra: int) -> None:
        self.model = model
        self.frames = 3
        self.rows = 4
        self.columns = 6 + 4 * extra
        self.length = 7 + 4 * extra
        self._generator = torch.Generator("cpu").manual_seed(extra)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def integers(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=self._generator)

    @property
    def area(self) -> int:
        return self.rows * self.columns

    @property
    def volume(self) -> int:
        return self.frames * self.area

    def picture(self, patch: int = 2, channels: int = CHANNELS) -> Tensor:
        return self(BATCH, channels, self.rows * patch, self.columns * patch)

    def video(self, patch: int = 2, channels: int = CHANNELS, frames: int | None = None) -> Tensor:
        return self(BATCH, channels, frames or self.frames, self.rows * patch, self.columns * patch)

    def tokens(self, count: int | None = None, channels: int = CHANNELS) -> Tensor:
        return self(BATCH, count or self.area, channels)

    def text(self, width: int = TEXT_WIDTH) -> Tensor:
        return self(BATCH, self.length, width)

    def pooled(self) -> Tensor:
        return self(BATCH, POOLED_WIDTH)

    def vision(self, width: int = VISION_WIDTH) -> Tensor:
        """What an image encoder gives."""
        return self(BATCH, VISION_TOKENS, width)

    def mask(self, length: int | None = None) -> Tensor:
        """As a tokenizer gives it, with more padding in the second prompt than in the first."""
        length = length or self.length
        return (torch.arange(length) < torch.tensor([[length - 1], [length - 3]])).long()

    def joint_mask(self) -> Tensor:
        """For the text and then the picture."""
        return torch.cat([self.mask(), torch.ones(BATCH, self.area, dtype=torch.long)], 1).bool()

    def times(self, scale: float = 1000) -> Tensor:
        """Exact in bf16, also where a model multiplies by 1,000."""
        return torch.tensor([0.25, 0.125], dtype=torch.float32) * scale

    def grid(self, frames: int = 1) -> Tensor:
        """Each token's frame, row and column."""
        return torch.cartesian_prod(*map(torch.arange, (frames, self.rows, self.columns)))

    def positions(self, frames: int = 1) -> Tensor:
        """The text's and then the picture's, which start where the text's end."""
        return torch.cat([torch.arange(self.length)[:, None].expand(-1, 3), self.grid(frames) + self.length])

    def call(self, latents: Tensor, scale: float = 1000, **others: Any) -> Arguments:
        """The three arguments that nearly every model takes, and others."""
        return {"hidden_states": latents, "encoder_hidden_states": self.text(), "timestep": self.times(scale), **others}

    def masked_call(self, latents: Tensor, scale: float = 1000, **others: Any) -> Arguments:
        return self.call(latents, scale, **{"encoder_attention_mask": self.mask(), **others})


# By class name: what makes a call's arguments, and the settings that differ from SIZES and the class's defaults.
Table = dict[str, tuple[Callable[[Sample], Arguments], dict[str, Any]]]
