"""Estimates of the memory that each stage of a request needs besides weights."""

import math

from ..options import SamplingOptions
from .distributed.degrees import Degrees
from .family import Family
from .request import Request


def _own_tokens(family: Family, options: SamplingOptions, degrees: Degrees, extra: int = 0) -> int:
    ranks = degrees.ring * degrees.ulysses * (1 if family.is_guided(options) else degrees.cfg)
    return -(-(family.token_count(options) + extra) // ranks)


def _dit_bytes(family: Family, options: SamplingOptions, degrees: Degrees, tokens: int, branches: int) -> int:
    """Of what grows with the tokens, --tp-size splits all but four copies of the residual stream."""
    whole = family.dit_bytes(options, tokens, branches)
    streams = 4 * tokens * family.dit.model.width * family.dit.dtype.itemsize
    split = whole - family.dit_bytes(options, 0, branches) - streams
    return whole - split + split // degrees.tp


def certain_dit_bytes(family: Family, options: SamplingOptions, degrees: Degrees) -> int:
    """The part of the DiT's estimate that is sure enough to refuse a request by."""
    whole = _dit_bytes(family, options, degrees, _own_tokens(family, options, degrees), 1)
    tokens = whole - family.dit_bytes(options, 0, 1)
    return (2 * tokens // 3) + family.cache_bytes(options) // (degrees.world // degrees.dp) // 2


def activation_bytes(
    family: Family, options: SamplingOptions, request: Request | None, degrees: Degrees, tiled: bool
) -> dict[str, int]:
    """An estimate for each stage that the request has. Without a request, it may have any."""
    vae = family.vae.model
    itemsize = family.vae.dtype.itemsize

    def pixels_at_once(size: tuple[int, int]) -> int:
        return math.prod(min(side, vae.tile_pixels) if tiled else side for side in size)

    size = options.width, options.height
    latents = 4 * sum(map(math.prod, family.latent_shapes(options).values()))
    latents = 0 if family.is_causal else latents  # A block's are small, and a whole video's are never held.
    decoding = vae.decoding_values(pixels_at_once(size), options.num_frames) * itemsize
    stages = {"vae": max(decoding, family.audio_bytes(options)) + 3 * latents}
    if request and request.saved:
        return stages
    guided = family.is_guided(options)
    extra = family.extra_tokens(request) if request else 0
    tokens = _own_tokens(family, options, degrees, extra)
    is_split = tokens < family.token_count(options) + extra
    stream = tokens * family.dit.model.width * family.dit.dtype.itemsize
    copies = 3 * bool(options.sparse_attention) + 6 * bool(options.step_cache) + 6 * is_split
    copies += bool(options.attention_precision)  # Its other copies fit where the feed-forward layer's rows will be.
    gathers = degrees.tp > 1 and family.dit.gathers(options.quantization)
    rounds = not gathers and (options.quantization or family.dit.has_int8_file)
    copies += 3 * bool(rounds or options.attention_precision)
    stages["dit"] = _dit_bytes(family, options, degrees, tokens, 2 if guided and degrees.cfg == 1 else 1)
    stages["dit"] += copies * stream + 16 * latents + 1024 * tokens  # A scheduler's history, and RoPE tables.
    stages["dit"] += gathers * tokens * family.dit.gathered_width * 5  # In fp32, and again in int8.
    stages["text_encoder"] = family.text_bytes(request)
    if request.images if request else "image_path" in family.own_options:
        stages["image_encoder"] = stages["text_encoder"]  # A vision encoder's are smaller.
        references = family.reference_sizes(request) if request else []
        largest = max(map(pixels_at_once, references or [size]))
        values = vae.encoding_values(largest, family.image_frames(options))
        stages["vae_encoder"] = values * family.vae.encoder_dtype.itemsize
    if family.is_causal:  # The decoder's history, too, lasts from block to block.
        history = vae.history_values(options.height * options.width * (2 if tiled else 1)) * itemsize
        lasting = family.cache_bytes(options) // (degrees.world // degrees.dp)
        for stage in ("dit", "text_encoder", "vae"):
            stages[stage] += lasting + history * (tiled or stage != "vae")
    return stages
