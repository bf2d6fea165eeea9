"""LongLive 2.0: Wan2.2 TI2V-5B made block-causal, for video of any length."""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..errors import DitfuseWarning, InputError
from ..io.checkpoint import Checkpoint, single_file
from ..io.tensors import read_metadata
from ..models import nvfp4
from ..models.key_cache import KeyCache, QuantisedKeyCache, Window
from ..models.wan import WanLayout, WanText
from ..runtime.denoise import Predictor, StepCallback, denoise, extrapolated
from ..runtime.family import Conditions, Sampled, Sampler
from ..runtime.options import MAX_FRAMES, EngineOptions, SamplingOptions, parse_value
from ..runtime.output import Output
from ..runtime.parsers import nonblank
from ..runtime.passes import Pass, Passes
from ..runtime.request import Request
from ..runtime.schedulers import noise
from . import shots
from .wan import CHINESE_NEGATIVE_PROMPT, WanParts, build_dit, padded_text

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


class LongLivePipeline(WanParts):
    extras = ("image_path", *_RELEASED, *shots.OPTIONS)
    engine_extras = ("kv_cache_quant",)
    ring_works = False
    streams_blocks = True
    max_frames = MAX_FRAMES

    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        super().__init__(checkpoint, engine, device)
        self.dit = self.add("transformer", "dit", build_dit)
        self.add_wan_parts()
        self.model_id, self.defaults = "LongLive-2.0", _DEFAULTS
        self._next_prompt: str | None = None
        if self.needs_image or checkpoint.index.get("boundary_ratio") is not None:
            raise InputError(f"LongLive is built on Wan2.2 TI2V-5B, and {checkpoint.source} is another model")
        if engine.kv_cache_quant != "off" and self.dit.outline.config.attention_head_dim % nvfp4.GROUP:
            raise InputError(f"--kv-cache-quant needs a head size that is a multiple of {nvfp4.GROUP}")
        if engine.transformer_path is None:
            warnings.warn("LongLive's own weights are usually given as --transformer-path", DitfuseWarning, 2)

    def check_loras(self, paths: Collection[str]) -> None:
        merged = any(read_metadata(file).get("merged_lora") == "True" for file in self.dit.part.files())
        for path in paths if merged else ():
            if read_metadata(single_file(path)).get("container") == "generator_lora":
                message = f"this checkpoint has its few-step LoRA merged in; if {path} is that one, it now counts twice"
                warnings.warn(message, DitfuseWarning, 2)

    def check(self, prompts: Iterable[str], **given: Any) -> Request:
        request = super().check(prompts, **given)
        return request._replace(prompts=request.prompts or list(request.options.block_prompts or ())[:1])

    def settled(self, options: SamplingOptions, given: Collection[str]) -> SamplingOptions:
        block = options.num_frame_per_block
        capacity = 3 * block if options.local_attn_size == -1 else options.local_attn_size
        if capacity < block:
            raise InputError(f"--local-attn-size counts the block being made, so it must be {block} or more, or -1")
        if options.shot_clean_recache and not (options.multi_shot_sink and options.sink_size):
            raise InputError("--shot-clean-recache needs --multi-shot-sink and a --sink-size above 0")
        if options.use_relative_rope and self.engine.kv_cache_quant != "off":
            raise InputError("--kv-cache-quant stores rotated keys, so it cannot go with --use-relative-rope")
        apart = options.independent_first_frame or options.image_path is not None
        options = dataclasses.replace(options, local_attn_size=capacity, independent_first_frame=apart)
        blocks = sum(1 for _ in self._blocks(options))
        prompts = shots.block_prompts(options, blocks if "num_frames" in given else None)
        if prompts and "num_frames" not in given:
            frames = len(prompts) * block - (block - 1) * self._starts_with_one_frame(options)
            options = dataclasses.replace(options, num_frames=(frames - 1) * self.strides[0] + 1)
        spelled_out: dict[str, Any] = {**dict.fromkeys(shots.OPTIONS), "block_prompts": prompts}
        return dataclasses.replace(options, **spelled_out)

    def _starts_with_one_frame(self, options: SamplingOptions) -> bool:
        return options.independent_first_frame and options.image_path is None

    def _blocks(self, options: SamplingOptions) -> Iterator[range]:
        """Each one's latent frames. The last is made whole, and then cut to length."""
        first, size = int(self._starts_with_one_frame(options)), options.num_frame_per_block
        rest = (range(start, start + size) for start in range(first, self.latent_shape(options)[2], size))
        return itertools.chain([range(1)] * first, rest)

    def set_prompt(self, prompt: str) -> None:
        checked = parse_value("prompt", nonblank, prompt)
        if not self.pass_to_ranks("set_prompt", checked):
            self._next_prompt = checked

    def is_guided(self, options: SamplingOptions) -> bool:
        return options.guidance_scale != 1

    def encode_all(self, prompts: list[str], options: SamplingOptions) -> list[Any]:
        """For each, every text that its video may need."""
        listed = {
            text: self.encode(text) for text in dict.fromkeys(shots.lasting(options.block_prompts or (), options))
        }
        needs_own = [not listed or (self.is_guided(options) and text == options.negative_prompt) for text in prompts]
        return [(self.encode(text) if own else None, listed) for text, own in zip(prompts, needs_own, strict=True)]

    def encode_image(self, picture: Image.Image, options: SamplingOptions) -> Tensor:
        return self.image_latents(picture.resize((options.width, options.height), Image.Resampling.LANCZOS), 1)

    def token_count(self, options: SamplingOptions) -> int:
        return math.prod(self.dit.outline.grid(self.latent_shape(options))[1:]) * options.num_frame_per_block

    def activation_bytes(self, options: SamplingOptions) -> dict[str, int]:
        """The cache stays on the device through every stage."""
        config, tokens = self.dit.outline.config, self.token_count(options) // options.num_frame_per_block
        each = self.dit.dtype.itemsize if self.engine.kv_cache_quant == "off" else 9 / 16
        values = 2 * config.num_layers * options.local_attn_size * tokens * config.width * (1 + self.is_guided(options))
        cache, own = int(values * each) // (self.degrees.world // self.degrees.dp), super().activation_bytes(options)
        return {stage: cache + own.get(stage, 0) for stage in (*own, "text_encoder")}

    def scheduler(self, options: SamplingOptions) -> Any:
        flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": options.flow_shift}
        scheduler, steps = diffusers.UniPCMultistepScheduler(**flow), options.num_inference_steps
        scheduler.set_timesteps(sigmas=0.999 * (1 - np.arange(steps) / steps), device="cpu")
        scheduler.set_begin_index(0)
        return scheduler

    def predictor(self, conditions: Conditions, options: SamplingOptions) -> Predictor:
        raise TypeError("LongLive predicts one block at a time")

    def sampler(self, conditions: Conditions, options: SamplingOptions) -> Sampler:
        return functools.partial(self._sample, conditions, options)

    def run(self, request: Request, on_step: StepCallback | None = None) -> Iterator[Output]:
        self._next_prompt = None
        return super().run(request, on_step)

    def _live_script(self, options: SamplingOptions) -> dict[str, Tensor] | None:
        """The next blocks' prompts, encoded."""
        prompt, self._next_prompt = self._next_prompt, None
        return None if prompt is None else {text: self.encode(text).cpu() for text in shots.lasting([prompt], options)}

    def _sample(
        self, conditions: Conditions, options: SamplingOptions, seed: int, on_step: StepCallback
    ) -> Iterator[Sampled]:
        (_, channels, length, *size), steps = self.latent_shape(options), options.num_inference_steps
        generator, blocks = torch.Generator("cpu").manual_seed(seed), sum(1 for _ in self._blocks(options))
        video, (states, listed) = _Video(self, conditions, options), conditions.positive
        script = iter(shots.lasting(options.block_prompts or (), options))
        for number, frames in enumerate(self._blocks(options)):
            if live := self.ranks.from_first(lambda: self._live_script(options)):
                script, listed = iter(live), live
            if prompt := next(script, ""):
                states = listed[prompt].to(self.device)
            cut = number > 0 and bool(options.scene_cut_prefix) and prompt.startswith(options.scene_cut_prefix)

            def counted(done: int, _: int, latents: Tensor, before: int = number * steps) -> None:
                if done or not before:
                    on_step(before + done, blocks * steps, latents)

            # Block by block, the generator gives the same numbers as in one draw.
            start = noise((1, len(frames), channels, *size), generator, self.device).transpose(1, 2)
            predict = video.begin_block(frames, states, cut)
            latents = video.with_image(denoise(predict, self.scheduler(options), start, generator, counted))
            yield Sampled(latents[:, :, : length - frames.start].contiguous(), final=number + 1 == blocks)
            if number + 1 < blocks:
                video.remember(latents, cut)


class _Video:
    """What one output carries from block to block."""

    def __init__(self, pipeline: LongLivePipeline, conditions: Conditions, options: SamplingOptions) -> None:
        self._pipeline, self._options, self._first_frame = pipeline, options, conditions.image
        self.window, self._cuts = Window(options.local_attn_size, options.sink_size), 0
        kind = KeyCache if pipeline.engine.kv_cache_quant == "off" else QuantisedKeyCache
        frame_tokens = pipeline.token_count(options) // options.num_frame_per_block
        self._negative = [] if conditions.negative is None else [padded_text(conditions.negative[0])]
        self._caches = [kind(self.window, frame_tokens) for _ in range(1 + len(self._negative))]
        self._states: Tensor | None = None
        self._image: Tensor | None = None

    def begin_block(self, frames: range, states: Tensor, cut: bool) -> Predictor:
        options, self._cuts = self._options, self._cuts + cut
        self._image = self._first_frame if frames.start == 0 else None
        if states is not self._states:
            self._states, self._text = states, padded_text(states)
        self.window.admit(len(frames))
        self._positions = [(f + self._cuts * options.multi_shot_rope_offset) * options.t_scale for f in frames]
        return self._pass(clean=False)

    def with_image(self, latents: Tensor) -> Tensor:
        return latents if self._image is None else torch.cat((self._image, latents[:, :, 1:]), 2)

    def remember(self, latents: Tensor, cut: bool) -> None:
        """The clean pass, which leaves the finished block's keys and values in the cache."""
        options = self._options
        if cut and options.shot_clean_recache:
            self.window.forget_all_but_sink()
        self._pass(clean=True)(latents, 0.0)
        if cut and options.multi_shot_sink and options.sink_size:
            self.window.pin_block()

    def _pass(self, clean: bool) -> Predictor:
        pipeline, options, apart = self._pipeline, self._options, self._image is not None and not clean
        dit, device, shape = pipeline.dit.outline, pipeline.device, pipeline.latent_shape(options)
        shape, relative = (*shape[:2], len(self._positions), *shape[3:]), None
        # The clean pass must store every layer's keys, so it skips nothing.
        exact = dataclasses.replace(options, step_cache=None)
        passes = Passes(pipeline, exact if clean else options, [pipeline.dit], bool(self._negative))
        layout = dit.layout(shape, device, passes.split, apart, self._positions)
        if options.use_relative_rope:
            places = {slot: place * options.t_scale for place, slot in enumerate(self.window.order)}
            slots = sorted(places), self.window.block
            relative = tuple(dit.rotation([places[slot] for slot in some], shape, device) for some in slots)

        def branch(text: WanText, own: WanLayout) -> Pass:
            return lambda dits, x, timestep, shortcuts: dits[0](self.with_image(x), timestep, text, own, shortcuts)

        branches = []
        for text, cache in zip((self._text, *self._negative), self._caches, strict=True):
            cache.relative, cache.stores_through = relative, len(dit.blocks) - 1 if clean else None
            branches.append(branch(text, layout._replace(cache=cache)))
        combine = functools.partial(extrapolated, scale=options.guidance_scale)
        return passes.predictor(branches[0], branches[1] if self._negative else None, combine)
