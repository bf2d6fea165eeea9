"""What a family of models supplies to the runner."""

import abc
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..errors import InputError
from ..io.checkpoint import Checkpoint, Part
from . import decoding, devices
from .component import Builder, Component, Role
from .denoise import Predictor, StepCallback, denoise
from .options import EngineOptions, SamplingOptions
from .parallel.degrees import Degrees
from .parallel.ranks import Ranks
from .recent import RecentPrompts
from .request import SizeRules
from .schedulers import make_scheduler, noise


class Conditions(NamedTuple):
    """What the family's encoders made. Each is a tensor, or tuples and lists of them."""

    positive: Any
    negative: Any | None  # None turns guidance off.
    image: Any | None


class Sampled(NamedTuple):
    """A finished stretch of one output's latents. For most models it is the whole."""

    latents: Tensor
    final: bool = True
    audio_latents: Tensor | None = None


# (seed, what to call after each step) -> one output's latents
Sampler = Callable[[int, StepCallback], Iterator[Sampled]]


class Family(abc.ABC):
    """The part of a pipeline that differs from model to model."""

    dit: Component
    vae: Component
    model_id: str
    defaults: SamplingOptions
    size_rules: SizeRules
    extras: Collection[str] = ()  # the sampling options that it has, of those that not every model has
    engine_extras: Collection[str] = ()  # the same, of the engine options
    degrees = Degrees()
    fp16_works = True
    ring_works = True
    streams_blocks = False  # It makes frames a block at a time, and they are worth keeping if it is interrupted.
    max_frames = 4093  # as far as Wan's own table of positions reaches

    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        self.checkpoint, self.engine, self.device = checkpoint, engine, device
        self.components: list[Component] = []
        self.ranks = Ranks()
        self.recent = RecentPrompts(16)  # An encoding has at most 15 MiB.
        self.scheduler_config = checkpoint.config("scheduler", "scheduler_config.json")

    def add(self, name: str, role: Role, build: Builder, part: Part | None = None) -> Component:
        """The only way to get a network, so none can be left out of placement. `name` is its folder."""
        engine, exact = self.engine, "fp32" if self.engine.dit_precision == "fp32" else "bf16"
        texts = engine.text_encoder_precisions or (exact,)
        precision = {
            "text_encoder": texts[min(sum(c.role == role for c in self.components), len(texts) - 1)],
            "image_encoder": engine.image_encoder_precision,
            "vae": engine.vae_precision,
        }.get(role, engine.dit_precision)
        part = part or self.checkpoint.part(name, getattr(engine, f"{name}_path", None))
        self.components.append(Component(name, role, part, build, self.device, devices.DTYPES[precision]))
        self.components[-1].compiles = engine.enable_torch_compile
        return self.components[-1]

    def use(self, *wanted: Component) -> list[Any]:
        """Their modules, ready to run. Every other offloaded component leaves the device first."""
        for component in self.components:
            if component not in wanted:
                component.set_aside()
        return [component.load() for component in wanted]

    def choose_model(self, defaults: dict[str, SamplingOptions], told_from_checkpoint: str) -> None:
        given = str(self.engine.model_id or self.checkpoint.index.get("_model_id") or told_from_checkpoint)
        wanted = given.lower().rpartition("/")[2].removesuffix("-diffusers")
        for name in defaults:
            if name.lower() in (wanted, re.sub(r"-\d+b$", "", wanted)):
                self.model_id, self.defaults = name, defaults[name]
                return
        raise InputError(
            f"model_id (--model-id) is {given!r}; for this pipeline it must be one of {', '.join(defaults)}"
        )

    def require_fit(self, **widths: tuple[int, int]) -> None:
        """For each kind of channel, how many the transformer takes and how many it would be given."""
        for kind, (taken, supplied) in widths.items():
            if taken != supplied:
                raise InputError(
                    f"the parts of {self.checkpoint.source} do not fit: the transformer takes {taken} {kind} "
                    f"channels, and would be given {supplied}"
                )

    def check_loras(self, paths: Collection[str]) -> None:  # noqa: B027
        """May object to files that fit."""

    def settled(self, options: SamplingOptions, given: Collection[str]) -> SamplingOptions:
        """With the options that follow from others filled in. May refuse a combination."""
        return options

    def is_guided(self, options: SamplingOptions) -> bool:
        return options.guidance_scale > 1

    @abc.abstractmethod
    def encode(self, prompt: str) -> Any:
        """One prompt's conditioning."""

    def recalled(self, prompt: str, run_encoder: Callable[[], Any]) -> Any:
        """On the CPU. Tokenising is left outside, so that its notes are given every time."""
        return self.recent.encodings([prompt], lambda _: [tree_map_only(Tensor, Tensor.cpu, run_encoder())])[prompt]

    def encode_all(self, prompts: list[str], options: SamplingOptions) -> list[Any]:
        return [self.encode(prompt) for prompt in prompts]

    def encode_image(self, picture: Image.Image, options: SamplingOptions) -> Any:
        """For a model that has image_path among its extras."""
        raise NotImplementedError

    @abc.abstractmethod
    def latent_shape(self, options: SamplingOptions) -> tuple[int, ...]:
        """[1, C, T, H, W] for a video, and [1, C, H, W] for a picture."""

    @abc.abstractmethod
    def token_count(self, options: SamplingOptions) -> int:
        """In one pass of the DiT, not counting text."""

    def scheduler(self, options: SamplingOptions) -> Any:
        return make_scheduler(self.scheduler_config, options.num_inference_steps, options.flow_shift)

    @abc.abstractmethod
    def predictor(self, conditions: Conditions, options: SamplingOptions) -> Predictor:
        """One step's guided prediction. Whatever it caches lasts as long as it does."""

    def graph_obstacle(self, options: SamplingOptions) -> str | None:
        """Why a step cannot be replayed as a CUDA graph."""
        dits = [component for component in self.components if component.is_dit]
        obstacles = {
            "a model that makes its frames in blocks": self.streams_blocks,
            "several ranks": self.degrees.world > 1,
            "layerwise offload": self.engine.dit_layerwise_offload
            or any(c.placement.mode == "layerwise" for c in dits),
            "a quantised file": any(component.has_packed_weights for component in dits),
            "--step-cache": options.step_cache,
            "--sparse-attention": options.sparse_attention,
        }
        return next((name for name, present in obstacles.items() if present), None)

    def finished(self, latents: Tensor, conditions: Conditions) -> Sampled:
        return Sampled(latents)

    def sampler(self, conditions: Conditions, options: SamplingOptions) -> Sampler:
        predict = self.predictor(conditions, options)

        def sample(seed: int, on_step: StepCallback) -> Iterator[Sampled]:
            generator = torch.Generator("cpu").manual_seed(seed)
            start = noise(self.latent_shape(options), generator, self.device)
            yield self.finished(denoise(predict, self.scheduler(options), start, generator, on_step), conditions)

        return sample

    @abc.abstractmethod
    def vae_input(self, latents: Tensor) -> Tensor:
        """The latents on the VAE's own scale. The VAE is loaded."""

    def frame_count(self, latents: Tensor, at_start: bool = True) -> int:
        stride = self.vae.outline.config.scale_factor_temporal if latents.ndim == 5 else 1
        return latents.shape[2] * stride - (stride - 1) * at_start if latents.ndim == 5 else 1

    def decode_audio(self, latents: Any, options: SamplingOptions) -> tuple[np.ndarray, int]:
        """float32 [channels, samples], and their rate. For a model that samples audio latents."""
        raise NotImplementedError

    def activation_bytes(self, options: SamplingOptions) -> dict[str, int]:
        """An estimate for each stage, which the memory plan leaves room for."""
        tokens = self.token_count(options) // (self.ranks.degrees.ring * self.ranks.degrees.ulysses)
        pixels = options.width * options.height
        pixels = min(pixels, 512 * 512) if self.engine.vae_tiling else pixels
        copies = 16 + 4 * bool(options.sparse_attention) + 5 * bool(options.step_cache)
        return {
            "dit": copies * tokens * self.dit.outline.width * self.dit.dtype.itemsize,
            "vae": decoding.decoding_bytes(self.vae.outline, pixels, options.num_frames, self.vae.dtype.itemsize),
        }
