"""What a family of models supplies to the runtime: its facts and its maths, and nothing of placement or ranks."""

import abc
import dataclasses
import re
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..errors import InputError
from ..io.checkpoint import Checkpoint, Part
from ..models.context import Context
from ..options import EngineOptions, SamplingOptions
from .component import Builder, ComponentSpec, Role
from .device import DTYPES
from .request import Request, SizeRules
from .schedulers import first_step, fixed_shift, make_scheduler
from .weights import WeightStore

# "visual" is the video's, [1, C, T, H, W], or the image's, [1, C, H, W]. A model with sound has "audio" too.
Latents = dict[str, Tensor]
# From prompts to their encodings. Recent ones are remembered.
Encode = Callable[[Sequence[str]], dict[str, Any]]
# Every step's modulation is held at once up to this many steps. For Qwen-Image, that is 0.4 GiB a branch.
MOST_TABLED_STEPS = 100


class Stage(NamedTuple):
    """How a step is predicted. With no components, its velocity is zero."""

    components: tuple[ComponentSpec, ...]
    guidance: float | None = None  # None for a single branch


class Step(NamedTuple):
    number: int  # 0 for the starting noise
    latents: Latents


class Sampled(NamedTuple):
    """A finished stretch of one output. For most models it is the whole."""

    latents: Latents
    final: bool = True


class Source(NamedTuple):
    """The image that an output is redrawn from."""

    latents: Tensor
    mask: Tensor | None  # 1 where it is redrawn and 0 where it is kept


class Sampler(Protocol):
    """The runtime's side of making one output."""

    prompt: str
    options: SamplingOptions
    image: Any  # what `encode_images` gave, on the device

    def text(self, prompt: str) -> Any:
        """A prompt's encoding, on the device."""

    def noise(self, shape: Sequence[int]) -> Tensor:
        """The next draw from the output's seed."""

    def starting_noise(self, drawn: Tensor, first_frame: int = 0) -> Tensor:
        """The caller's own visual noise in place of `drawn`, if there is any, from that latent frame on."""

    def denoise(
        self, latents: Latents, conds: Sequence[Any], source: Source | None = None
    ) -> Generator[Step, None, Latents]:
        """The loop, from noise. `conds` are the prompt's and, with guidance, the negative prompt's."""

    def clean_pass(self, latents: Latents, conds: Sequence[Any]) -> None:
        """One pass of each branch at timestep 0, for what it leaves in the conds."""

    def new_prompt(self, block: int, texts_of: Callable[[str], list[str]]) -> str | None:
        """What `set_prompt` has been given since the last block, if anything. Its texts are then encoded."""


class Family(abc.ABC):
    dit: ComponentSpec
    vae: ComponentSpec
    model_id: str
    defaults: SamplingOptions
    size_rules: SizeRules
    own_options: Collection[str] = ()  # the sampling options that it has, of those that not every model has
    own_engine_options: Collection[str] = ()
    shift_note = ""  # for requests that leave the shift open, where it is not the folder's
    fp16_works = True
    quantizes_text_encoder = True
    is_causal = False  # It makes frames a block at a time, attending to a cache.
    max_frames = 4093  # as far as Wan's own table of positions reaches
    needs_image = False
    needs_mask = False
    max_images = 1
    remembered_prompts = 16  # An encoding has at most 15 MiB.

    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self.engine = engine
        self.device = device
        self.components: list[ComponentSpec] = []
        self.scheduler_config = checkpoint.config("scheduler", "scheduler_config.json")

    def add(self, name: str, role: Role, build: Builder, part: Part | None = None) -> ComponentSpec:
        """Declares a network. `name` is its folder."""
        engine = self.engine
        texts = engine.text_encoder_precisions or ["fp32" if engine.dit_precision == "fp32" else "bf16"]
        precision = {
            "text_encoder": texts[min(sum(spec.role == role for spec in self.components), len(texts) - 1)],
            "image_encoder": engine.image_encoder_precision,
            "vae": engine.vae_precision,
        }.get(role, engine.dit_precision)
        part = part or self.checkpoint.part(name, getattr(engine, f"{name}_path", None))
        spec = ComponentSpec(name, role, part, build, DTYPES[precision])
        if role == "vae" and name != "audio_vae" and engine.vae_decode_precision:
            spec.dtype = DTYPES[engine.vae_decode_precision]  # Its encoder_dtype stays.
        if role == "text_encoder" and engine.text_encoder_quantization != "off":
            spec.quantization = engine.text_encoder_quantization
        if spec.is_dit or spec.quantization:
            spec.ignored_layers.update(*map(spec.layers_matching, engine.quantization_ignored_layers or ()))
        self.components.append(spec)
        return spec

    def choose_model(self, defaults: dict[str, SamplingOptions], told_from_checkpoint: str) -> None:
        given = str(self.engine.model_id or self.checkpoint.index.get("_model_id") or told_from_checkpoint)
        wanted = given.lower().rpartition("/")[2].removesuffix("-diffusers")
        names = [name for name in defaults if name.lower() in (wanted, re.sub(r"-(\d+b|480p|fullattn)$", "", wanted))]
        if not names:
            known = ", ".join(defaults)
            raise InputError(f"model_id (--model-id) is {given!r}; for this pipeline it must be one of {known}")
        self.model_id = names[0]
        self.defaults = defaults[self.model_id]

    def use_authors_shift(self, shift: float | None) -> None:
        """Where the folder's scheduler was not made for this variant. None is a shift that depends on the size."""
        own = fixed_shift(self.scheduler_config)
        if own == shift:
            return
        self.scheduler_config = {**self.scheduler_config, "use_dynamic_shifting": shift is None}
        self.defaults = dataclasses.replace(self.defaults, flow_shift=shift)
        self.shift_note = f"{self.model_id} runs with its authors' shift" + (f" of {shift:g}" if shift else "")
        self.shift_note += f"; --flow-shift {own:g} gives the folder's" if own else ", and not the folder's"

    def require_fit(self, **widths: tuple[int, int]) -> None:
        """For each kind of channel, how many the transformer takes and how many it would be given."""
        for kind, (taken, supplied) in widths.items():
            if taken != supplied:
                raise InputError(
                    f"the parts of {self.checkpoint.source} do not fit: the transformer takes {taken} {kind} "
                    f"channels, and would be given {supplied}"
                )

    # Checking a request

    def resolve(self, request: Request, given: Collection[str]) -> Request:
        """The request with all that follows from the options named in `given`. It may refuse a combination."""
        return request

    def adjusted_frames(self, frames: int) -> int:
        """The count that SGLang would round this one to."""
        first, step = self.size_rules["num_frames"]
        return first + frames // step * step if step else first

    def check_loras(self, files: Collection[Path]) -> None:  # noqa: B027
        """It may object to files that fit."""

    def components_for(self, request: Request | None) -> list[ComponentSpec]:
        return [self.vae] if request and request.saved else self.components

    def is_guided(self, options: SamplingOptions) -> bool:
        return options.guidance_scale > 1

    # Encoding

    @abc.abstractmethod
    def tokenize(self, prompt: str) -> Hashable:
        """All that the encoders read of a prompt."""

    def tokenize_all(self, prompts: Sequence[str], request: Request) -> Sequence[Hashable]:
        """The keys by which their encodings are remembered. An encoder that sees the images needs those in them."""
        return [self.tokenize(prompt) for prompt in prompts]

    @abc.abstractmethod
    def encode(self, weights: WeightStore, tokens: Sequence[Any]) -> Iterable[Any]:
        """Each one's encoding: a tensor, or a tuple of them. One that is yielded leaves the device at once."""

    def prompts_at_once(self, request: Request) -> int:
        """How many of a request's prompts are encoded before any is sampled."""
        return 128

    def encode_texts(self, encode: Encode, prompts: list[str], options: SamplingOptions) -> dict[str, Any]:
        """Every text that the outputs of these prompts need."""
        return encode([*prompts, options.negative_prompt] if self.is_guided(options) else prompts)

    def encode_images(self, weights: WeightStore, request: Request, tiled: bool) -> Any:
        """For a model that has image_path among its own options."""
        raise NotImplementedError

    def pixels_of(self, image: Image.Image) -> Tensor:
        """As a VAE takes them: [3, H, W] from -1 to 1, on the device."""
        return torch.from_numpy(np.array(image)).to(self.device).permute(2, 0, 1) / 255 * 2 - 1

    def image_frames(self, options: SamplingOptions) -> int:
        """The length of the clip that an image is encoded as."""
        return 1

    def reference_sizes(self, request: Request) -> list[tuple[int, int]]:
        """The width and height at which each image is encoded, where that need not be the output's."""
        return []

    # Sampling

    @abc.abstractmethod
    def latent_shapes(self, options: SamplingOptions) -> dict[str, tuple[int, ...]]:
        """In the order in which their noise is drawn."""

    @abc.abstractmethod
    def token_count(self, options: SamplingOptions) -> int:
        """In one pass of the DiT, not counting text."""

    def extra_tokens(self, request: Request) -> int:
        """Those that the request's images add to each pass."""
        return 0

    def scheduler(self, options: SamplingOptions) -> Any:
        return make_scheduler(self.scheduler_config, options)

    def total_steps(self, options: SamplingOptions) -> int:
        solver = self.scheduler(options)
        return len(solver.timesteps) - first_step(solver, options)

    def stage(self, timestep: float, options: SamplingOptions) -> Stage:
        return Stage((self.dit,), options.guidance_scale if self.is_guided(options) else None)

    def cond(self, text: Any, image: Any, options: SamplingOptions) -> Any:
        """What `predict` takes for one branch, from the encodings."""
        return text

    def branch_prompts(self, sampler: Sampler) -> list[str]:
        options = sampler.options
        return [sampler.prompt, options.negative_prompt] if self.is_guided(options) else [sampler.prompt]

    def conds(self, sampler: Sampler) -> list[Any]:
        return [self.cond(sampler.text(text), sampler.image, sampler.options) for text in self.branch_prompts(sampler)]

    def predict(self, nets: Sequence[Any], latents: Latents, timestep: Tensor, cond: Any, ctx: Context) -> Latents:
        """One branch's velocities. `nets` are the modules of the stage's components."""
        return {"visual": nets[0](latents["visual"], timestep, cond, ctx)}

    def guide(self, cond: Tensor, uncond: Tensor, scale: float, options: SamplingOptions) -> Tensor:
        return cfg(cond, uncond, scale)

    def finish(self, latents: Latents, cond: Any) -> Latents:
        return latents

    def sample(self, sampler: Sampler) -> Iterator[Step | Sampled]:
        """Makes one output. Other requests may use the weights at every yield."""
        conds = self.conds(sampler)
        noise = {name: sampler.noise(shape) for name, shape in self.latent_shapes(sampler.options).items()}
        noise["visual"] = sampler.starting_noise(noise["visual"])
        latents = yield from sampler.denoise(noise, conds)
        yield Sampled(self.finish(latents, conds[0]))

    def decode_audio(self, weights: WeightStore, latents: Tensor, options: SamplingOptions) -> tuple[np.ndarray, int]:
        """float32 [channels, samples], and their rate. For a model that has audio latents."""
        raise NotImplementedError

    # Estimates for the memory plan, in bytes

    def text_bytes(self, request: Request | None) -> int:
        """The text encoders' activations, for 512 tokens."""
        encoders = [spec for spec in self.components if spec.role == "text_encoder"]
        return max(96 * 512 * spec.model.config.hidden_size * spec.dtype.itemsize for spec in encoders)

    def dit_bytes(self, options: SamplingOptions, tokens: int, branches: int) -> int:
        """The DiT's activations, where it runs so many tokens and branches."""
        steps = options.num_inference_steps if options.num_inference_steps <= MOST_TABLED_STEPS else 1
        return self.dit.model.activation_values(tokens, branches, steps) * self.dit.dtype.itemsize

    def audio_bytes(self, options: SamplingOptions) -> int:
        return 0

    def cache_bytes(self, options: SamplingOptions) -> int:
        """What stays on the device through every stage."""
        return 0


def cfg(cond: Tensor, uncond: Tensor, scale: float) -> Tensor:
    """Classifier-free guidance."""
    return uncond + scale * (cond - uncond)
