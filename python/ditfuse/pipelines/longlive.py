"""LongLive 2.0: Wan2.2 TI2V-5B made block-causal, for video of any length."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, note
from ..io.checkpoint import Checkpoint
from ..io.tensors import read_metadata
from ..models import nvfp4
from ..models.kv_cache import CausalBlock, KVCache, QuantizedKVCache, Window
from ..options import MAX_FRAMES, EngineOptions, LongLiveOptions, SamplingOptions, option_names
from ..runtime.family import Encode, Sampled, Sampler, Step
from ..runtime.request import Request
from ..runtime.schedulers import make_scheduler, with_solver
from . import shots
from .wan import Cond, WanLineage, build_dit, padded_text
from .wan_defaults import CHINESE_NEGATIVE_PROMPT

_RELEASED: dict[str, Any] = {
    "num_frame_per_block": 8,
    "local_attn_size": 32,
    "sink_size": 8,
    "multi_shot_sink": True,
    "multi_shot_rope_offset": 8.0,
    "scene_cut_prefix": "The scene transitions. ",
    "t_scale": 1.0,
    **dict.fromkeys(("independent_first_frame", "shot_clean_recache", "use_relative_rope"), False),
}
_DEFAULTS = SamplingOptions(CHINESE_NEGATIVE_PROMPT, 704, 1280, 61, 24, 4, 1.0, 5.0, **_RELEASED)


class LongLive(WanLineage):
    own_options = ("image_path", *option_names(LongLiveOptions))
    own_engine_options = ("kv_cache_quant",)
    is_causal = True
    max_frames = MAX_FRAMES

    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        super().__init__(checkpoint, engine, device)
        self.dit = self.add("transformer", "dit", build_dit)
        self.add_vae_and_text_encoder()
        self.model_id = "LongLive-2.0"
        self.defaults = _DEFAULTS
        if self.needs_image or checkpoint.index.get("boundary_ratio") is not None:
            raise InputError(f"LongLive is built on Wan2.2 TI2V-5B, and {checkpoint.source} is another model")
        if engine.kv_cache_quant != "off" and self.dit.model.config.attention_head_dim % nvfp4.GROUP:
            raise InputError(f"--kv-cache-quant needs a head size that is a multiple of {nvfp4.GROUP}")
        if engine.transformer_path is None and checkpoint.index["_class_name"] != "LongLive2Pipeline":
            note("LongLive's own weights are usually given as --transformer-path")

    def check_loras(self, files: Collection[Path]) -> None:
        merged = any(read_metadata(file).get("merged_lora") == "True" for file in self.dit.part.files())
        for file in files if merged else ():
            if read_metadata(file).get("container") == "generator_lora":
                note(f"this checkpoint has its few-step LoRA merged in; if {file} is that one, it now counts twice")

    def resolve(self, request: Request, given: Collection[str]) -> Request:
        options = request.options
        block = options.num_frame_per_block
        capacity = 3 * block if options.local_attn_size == -1 else options.local_attn_size
        if capacity < block:
            raise InputError(f"--local-attn-size counts the block being made, so it must be {block} or more, or -1")
        if options.shot_clean_recache and not (options.multi_shot_sink and options.sink_size):
            raise InputError("--shot-clean-recache needs --multi-shot-sink and a --sink-size above 0")
        if options.use_relative_rope and self.engine.kv_cache_quant != "off":
            raise InputError("--kv-cache-quant stores rotated keys, so it cannot go with --use-relative-rope")
        apart = options.independent_first_frame or bool(request.images)
        options = dataclasses.replace(options, local_attn_size=capacity, independent_first_frame=apart)
        options = shots.resolve(options, self._block_count(options) if "num_frames" in given else None)
        if (blocks := shots.scripted_blocks(options)) and "num_frames" not in given:
            frames = blocks * block - (block - 1) * _lone_first_frame(options)
            options = dataclasses.replace(options, num_frames=self.vae.model.frame_count(frames))
        prompts = request.prompts or list(itertools.islice(shots.script(options), 1))
        return request._replace(prompts=prompts, options=options)

    def adjusted_frames(self, frames: int) -> int:
        """Whole blocks."""
        block = self.defaults.num_frame_per_block
        latent_frames = 1 + frames // self.vae.model.time_stride
        return self.vae.model.frame_count(max(latent_frames // block, 1) * block)

    def _block_starts(self, options: SamplingOptions) -> range:
        """The first latent frame of each whole block. The last is made whole, and then cut to length."""
        return range(_lone_first_frame(options), self.latent_shapes(options)["visual"][2], options.num_frame_per_block)

    def _block_count(self, options: SamplingOptions) -> int:
        return _lone_first_frame(options) + len(self._block_starts(options))

    def is_guided(self, options: SamplingOptions) -> bool:
        return options.guidance_scale != 1

    def encode_texts(self, encode: Encode, prompts: list[str], options: SamplingOptions) -> dict[str, Any]:
        """With a list of prompts for the blocks, a request's own prompt only names its output."""
        return super().encode_texts(encode, list(dict.fromkeys(shots.script(options))) or prompts, options)

    def _frame_tokens(self, options: SamplingOptions) -> int:
        return math.prod(self.dit.model.grid(self.latent_shapes(options)["visual"])[1:])

    def token_count(self, options: SamplingOptions) -> int:
        return self._frame_tokens(options) * options.num_frame_per_block

    def cache_bytes(self, options: SamplingOptions) -> int:
        config = self.dit.model.config
        layer = 2 * options.local_attn_size * self._frame_tokens(options) * config.width * (1 + self.is_guided(options))
        if self.engine.kv_cache_quant == "off":
            return config.num_layers * layer * self.dit.dtype.itemsize
        return config.num_layers * layer * 9 // 16 + 3 * layer * self.dit.dtype.itemsize

    def scheduler(self, options: SamplingOptions) -> Any:
        steps = options.num_inference_steps
        if options.scheduler in ("euler", "lcm"):
            return make_scheduler({}, options)
        return make_scheduler(with_solver({}, "unipc"), options, sigmas=0.999 * (1 - np.arange(steps) / steps))

    def total_steps(self, options: SamplingOptions) -> int:
        return self._block_count(options) * options.num_inference_steps

    def sample(self, sampler: Sampler) -> Iterator[Step | Sampled]:
        options = sampler.options
        _, channels, length, *size = self.latent_shapes(options)["visual"]
        kind = KVCache if self.engine.kv_cache_quant == "off" else QuantizedKVCache
        video = Video(options, kind, self._frame_tokens(options), 2 if self.is_guided(options) else 1)
        negative = [sampler.text(options.negative_prompt)] if self.is_guided(options) else []
        script = shots.script(options)
        prompt = sampler.prompt
        whole_blocks = (range(start, start + options.num_frame_per_block) for start in self._block_starts(options))
        for number, frames in enumerate(itertools.chain([range(1)] * _lone_first_frame(options), whole_blocks)):
            if new := sampler.new_prompt(number, functools.partial(shots.lasting, options=options)):
                script = iter(shots.lasting(new, options))
            scripted = next(script, "")
            prompt = scripted or prompt
            cut = number > 0 and bool(options.scene_cut_prefix) and scripted.startswith(options.scene_cut_prefix)
            texts = [sampler.text(prompt), *negative]

            video.begin_block(frames, cut)
            conds = video.conds(texts, sampler.image if number == 0 else None)
            # Block by block, the generator gives the same numbers as in one draw.
            noise = sampler.noise((1, len(frames), channels, *size)).transpose(1, 2)
            noise = sampler.starting_noise(noise, frames.start)
            denoised = yield from sampler.denoise({"visual": noise}, conds)
            latents = conds[0].with_first_frame(denoised["visual"])
            is_last = frames.stop >= length
            yield Sampled({"visual": latents[:, :, : length - frames.start].contiguous()}, final=is_last)
            if is_last:
                return

            # The clean pass leaves the finished block's keys and values in the cache.
            if cut and options.shot_clean_recache:
                video.window.forget_all_but_sink()
            sampler.clean_pass({"visual": latents}, video.conds(texts, is_clean=True))
            if cut and options.multi_shot_sink and options.sink_size:
                video.window.pin_block()


def _lone_first_frame(options: SamplingOptions) -> int:
    return int(options.independent_first_frame and options.image_path is None)


class Video:
    """What one output carries from block to block."""

    def __init__(self, options: SamplingOptions, kind: type[KVCache], frame_tokens: int, branches: int) -> None:
        self.window = Window(options.local_attn_size, options.sink_size)
        self._options = options
        self._caches = [kind(self.window, frame_tokens) for _ in range(branches)]
        self._cuts = 0
        self._times: list[float] = []

    def begin_block(self, frames: range, cut: bool) -> None:
        self._cuts += cut
        self.window.admit(len(frames))
        offset = self._cuts * self._options.multi_shot_rope_offset
        self._times = [(frame + offset) * self._options.t_scale for frame in frames]

    def conds(self, texts: list[Tensor], image: Tensor | None = None, is_clean: bool = False) -> list[Cond]:
        times = self._times
        slot_times = None
        if self._options.use_relative_rope:
            places = {slot: place * self._options.t_scale for place, slot in enumerate(self.window.order)}
            times = [places[slot] for slot in self.window.block]
            slot_times = [places[slot] for slot in sorted(places)]
        blocks = [CausalBlock(cache, times, slot_times, is_clean) for cache in self._caches]
        pairs = zip(texts, blocks, strict=True)
        return [
            Cond(padded_text(text, has_first_frame=image is not None, causal=block), image) for text, block in pairs
        ]
