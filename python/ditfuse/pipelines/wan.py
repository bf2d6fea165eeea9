"""Wan2.1 and Wan2.2, from text, from an image, or from a first frame and a last."""

import dataclasses
import html
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import ftfy
import torch
from PIL import Image
from torch import Tensor

from .. import ops
from ..errors import InputError, note
from ..io.checkpoint import Checkpoint
from ..io.images import cropped
from ..models.context import Context
from ..models.wan import TEXT_LEN, WanCond, WanConfig, WanDiT
from ..options import EngineOptions, SamplingOptions, label, parse_value
from ..options.parsers import number
from ..runtime.component import ComponentSpec
from ..runtime.family import Family, Latents, Stage
from ..runtime.request import Request
from ..runtime.schedulers import DMDScheduler
from ..runtime.weights import WeightStore
from . import encoders, tokenizing
from .wan_defaults import AUTHORS_SHIFTS, CONVERTERS_SHIFT, DEFAULTS, distilled

DEMO_WORDS = "a red, green, blue or yellow circle, square or triangle moving left, right, up or down"


def build_dit(config: dict[str, Any]) -> WanDiT:
    return WanDiT(WanConfig.read(config))


def padded_text(states: Tensor, **more: Any) -> WanCond:
    """Wan attends to 512 rows, zeros after the prompt. One zero row, weighted by their count, does the same."""
    padding = TEXT_LEN - states.shape[1]
    if padding == 0 or ops.default_backend("attention") in ops.LIBRARY_BACKENDS:  # Those take no key_bias.
        return WanCond(torch.nn.functional.pad(states, (0, 0, 0, padding)), **more)
    key_bias = states.new_zeros(1, states.shape[1] + 1, dtype=torch.float32)
    key_bias[0, -1] = math.log(padding)
    return WanCond(torch.nn.functional.pad(states, (0, 0, 0, 1)), key_bias, **more)


class Cond(NamedTuple):
    dit: WanCond
    image: Tensor | None = None  # a given first frame's latents, or channels to go beside the noisy latents

    def with_first_frame(self, latents: Tensor) -> Tensor:
        if self.image is None or not self.dit.has_first_frame:
            return latents
        return torch.cat((self.image, latents[:, :, 1:]), 2)

    def dit_input(self, latents: Tensor) -> Tensor:
        if self.image is None or self.dit.has_first_frame:
            return self.with_first_frame(latents)
        return torch.cat((latents, self.image), 1)


class WanLineage(Family):
    """UMT5 and a Wan VAE round a Wan DiT, which is what Wan, MOVA and LongLive all have."""

    resampling = Image.Resampling.LANCZOS

    def add_vae_and_text_encoder(self, vae_folder: str = "vae") -> None:
        """Once there is a `dit`."""
        self.vae = self.add(vae_folder, "vae", encoders.wan_vae, self.checkpoint.part(vae_folder, self.engine.vae_path))
        self.text_encoder = self.add("text_encoder", "text_encoder", encoders.t5_encoder)
        self.tokenizer = tokenizing.load_tokenizer(self.checkpoint)
        dit = self.dit.model.config
        vae = self.vae.model
        # With an image, a mask and the image's latents go in beside the noisy ones.
        self.needs_image = dit.in_channels == 2 * vae.channels + vae.time_stride
        latent = dit.out_channels if self.needs_image else dit.in_channels
        self.require_fit(latent=(latent, vae.channels), text=(dit.text_dim, self.text_encoder.model.config.d_model))
        frames, rows, columns = dit.patch_size
        self.size_rules = {
            "height": (rows * vae.stride,) * 2,
            "width": (columns * vae.stride,) * 2,
            "num_frames": (vae.frame_count(frames), frames * vae.time_stride),
        }

    def set_boundary(self, ratio: Any) -> None:
        checked = parse_value("boundary_ratio", number(0, 1), ratio)
        self.defaults = dataclasses.replace(self.defaults, boundary_ratio=checked)

    def is_low_noise(self, timestep: float, options: SamplingOptions) -> bool:
        """Whether a second expert has taken over."""
        return timestep < (options.boundary_ratio or 0) * self.scheduler_config.get("num_train_timesteps", 1000)

    def resolve(self, request: Request, given: Collection[str]) -> Request:
        if self.needs_image and not request.options.image_path:
            raise InputError(f"{self.model_id} makes a video from an image; give one as image_path (--image-path)")
        return request

    def tokenize(self, prompt: str) -> tokenizing.Tokens:
        """The encoder masks padding out, so none is given to it."""
        text = " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())
        tokens = tokenizing.tokenize(self.tokenizer, text, TEXT_LEN, "Wan")
        if self.model_id == "demo" and self.tokenizer.unk_token_id in tokens.ids:
            note(f"the demo is an install check, and knows only these words: {DEMO_WORDS}")
        return tokens

    def encode(self, weights: WeightStore, tokens: Sequence[tokenizing.Tokens]) -> Iterator[Tensor]:
        (model,) = weights.use(self.text_encoder)
        for text in tokens:
            yield model(**text.inputs(self.device)).last_hidden_state.to(self.dit.dtype)

    def image_frames(self, options: SamplingOptions) -> int:
        return options.num_frames if self.needs_image else 1

    def encode_images(self, weights: WeightStore, request: Request, tiled: bool) -> Any:
        """The latents. Where the DiT takes them as more channels, those that mark the given frames go before them."""
        options = request.options
        first, *last = (self._pixels(image, options) for image in request.images)
        (vae,) = weights.use(self.vae)
        latents = vae.encode(first, self.image_frames(options), tiled, *last)[None]
        if not self.needs_image:
            return latents
        mask = latents.new_zeros(1, vae.time_stride, *latents.shape[2:])
        mask[:, :, 0] = 1
        if last:
            mask[:, -1, -1] = 1
        return torch.cat((mask, latents), 1)

    def _pixels(self, image: Image.Image, options: SamplingOptions) -> Tensor:
        size = options.width, options.height
        return self.pixels_of(cropped(image, *size).resize(size, self.resampling))

    def latent_shapes(self, options: SamplingOptions) -> dict[str, tuple[int, ...]]:
        vae = self.vae.model
        frames = (options.num_frames - 1) // vae.time_stride + 1
        return {"visual": (1, vae.channels, frames, options.height // vae.stride, options.width // vae.stride)}

    def token_count(self, options: SamplingOptions) -> int:
        return math.prod(self.dit.model.grid(self.latent_shapes(options)["visual"]))

    def predict(self, nets: Sequence[Any], latents: Latents, timestep: Tensor, cond: Any, ctx: Context) -> Latents:
        return {"visual": nets[0](cond.dit_input(latents["visual"]), timestep, cond.dit, ctx)}


class Wan(WanLineage):
    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        super().__init__(checkpoint, engine, device)
        boundary = checkpoint.index.get("boundary_ratio")
        names = ["transformer"] if boundary is None else ["transformer", "transformer_2"]
        self.experts = [self.add(name, "dit" if boundary is None else "expert", build_dit) for name in names]
        self.dit = self.experts[0]
        self.add_vae_and_text_encoder()
        first = self.dit.model.config
        last = self.experts[-1].model.config
        self.require_fit(
            input=(last.in_channels, first.in_channels),
            text=(last.text_dim, first.text_dim),
            CLIP=(last.image_dim or 0, first.image_dim or 0),
        )
        self.image_encoder: ComponentSpec | None = None
        if first.image_dim:
            if not (engine.image_encoder_path or (checkpoint.folder / "image_encoder").is_dir()):
                raise InputError(
                    f"the transformer is Wan2.1 I2V's or FLF2V's; {checkpoint.source} has no image_encoder"
                )
            self.image_encoder = self.add("image_encoder", "image_encoder", encoders.clip_image_encoder)
            clip = self.image_encoder.model.config
            self.require_fit(CLIP=(first.image_dim, clip.hidden_size))
            both_frames = 2 * ((clip.image_size // clip.patch_size) ** 2 + 1)
            if first.pos_embed_seq_len not in (None, both_frames):
                raise InputError(f"the transformer takes {first.pos_embed_seq_len} CLIP tokens, and not {both_frames}")
            self._image_processor = encoders.load_image_processor(checkpoint)
        # TI2V takes an image as its first latent frame, at timestep 0.
        self._pins_first_frame = bool(checkpoint.index.get("expand_timesteps"))
        self._choose_variant()
        self.own_options = {"dmd_denoising_steps"}
        if self.needs_image or self._pins_first_frame:
            self.own_options.add("image_path")
        if first.pos_embed_seq_len or (self.needs_image and not first.image_dim):
            self.own_options.add("last_image_path")
        if boundary is not None:
            self.own_options |= {"guidance_scale_2", "boundary_ratio"}
            self.own_engine_options = ("transformer_2_path",)
            self.set_boundary(boundary)

    def _choose_variant(self) -> None:
        self.choose_model(DEFAULTS, self._told_from_checkpoint())
        if self.checkpoint.index["_class_name"] == "WanDMDPipeline" and not self.engine.model_id:
            self.defaults = distilled(self.defaults)
        shift = self.scheduler_config.get("flow_shift")
        # Wan2.1's image models can run from each other's folders.
        is_borrowed = self.image_encoder is not None and (self.engine.model_id or self.engine.transformer_path)
        is_released = shift == CONVERTERS_SHIFT or (is_borrowed and shift in (5, 16))
        if is_released and self.model_id in AUTHORS_SHIFTS:
            self.use_authors_shift(AUTHORS_SHIFTS[self.model_id])

    def _told_from_checkpoint(self) -> str:
        if self.dit.model.config.pos_embed_seq_len:
            return "Wan2.1-FLF2V-14B-720P"
        if self._pins_first_frame:
            return "Wan2.2-TI2V-5B"
        if len(self.experts) == 2:
            return "Wan2.2-I2V-A14B" if self.needs_image else "Wan2.2-T2V-A14B"
        if self.needs_image:  # The two releases differ only in their shift.
            return "Wan2.1-I2V-14B-720P" if self.scheduler_config.get("flow_shift") == 5 else "Wan2.1-I2V-14B-480P"
        return "Wan2.1-T2V-14B" if self.dit.model.width >= 5120 else "Wan2.1-T2V-1.3B"

    def resolve(self, request: Request, given: Collection[str]) -> Request:
        options = super().resolve(request, given).options
        if options.last_image_path and options.num_frames == 1:
            raise InputError("with a last_image_path (--last-image-path), a video needs more than one frame")
        if self.dit.model.config.pos_embed_seq_len and not options.last_image_path:
            raise InputError(
                f"{self.model_id} needs the last frame too; give it as last_image_path (--last-image-path)"
            )
        changes: dict[str, Any] = {}
        if "dmd_denoising_steps" not in given and (options.scheduler or options.sigmas):
            # They replace FastWan's own steps, which are for lcm.
            solver = options.scheduler or ("lcm" if options.dmd_denoising_steps else None)
            options = dataclasses.replace(options, dmd_denoising_steps=None, scheduler=solver)
        if steps := options.dmd_denoising_steps:
            _check_dmd_steps(options, given)
            changes = {"num_inference_steps": len(steps), "flow_shift": None}
            # Such models have their guidance distilled into them.
            changes |= {} if "guidance_scale" in given else {"guidance_scale": 1.0}
        follows = "guidance_scale" in given or steps or options.guidance_scale_2 is None
        if len(self.experts) == 2 and "guidance_scale_2" not in given and follows:
            changes["guidance_scale_2"] = changes.get("guidance_scale", options.guidance_scale)
        return request._replace(options=dataclasses.replace(options, **changes))

    def _scales(self, options: SamplingOptions) -> list[float]:
        """Each expert's; 1 is off. As in the reference, the second may go below 1 only if the first is guided."""
        first = max(options.guidance_scale, 1)
        second = options.guidance_scale_2
        return [first] if second is None or len(self.experts) == 1 else [first, second if first > 1 else max(second, 1)]

    def is_guided(self, options: SamplingOptions) -> bool:
        return max(self._scales(options)) > 1

    def encode_images(self, weights: WeightStore, request: Request, tiled: bool) -> tuple[Tensor, Tensor | None]:
        """The latents, and CLIP's view."""
        seen = None
        if self.image_encoder:
            views = [cropped(image, request.options.width, request.options.height) for image in request.images]
            pixels = self._image_processor(images=views, return_tensors="pt").pixel_values.to(self.device)
            states = weights.use(self.image_encoder)[0](pixels, output_hidden_states=True).hidden_states[-2]
            seen = states.flatten(0, 1)[None]
        return super().encode_images(weights, request, tiled), seen

    def scheduler(self, options: SamplingOptions) -> Any:
        return DMDScheduler(options.dmd_denoising_steps) if options.dmd_denoising_steps else super().scheduler(options)

    def stage(self, timestep: float, options: SamplingOptions) -> Stage:
        expert = -1 if self.is_low_noise(timestep, options) else 0
        scale = self._scales(options)[expert]
        return Stage((self.experts[expert],), None if scale == 1 else scale)

    def cond(self, text: Tensor, image: Any, options: SamplingOptions) -> Cond:
        latents, seen = image or (None, None)
        return Cond(padded_text(text, image=seen, has_first_frame=bool(image) and self._pins_first_frame), latents)

    def finish(self, latents: Latents, cond: Cond) -> Latents:
        return {"visual": cond.with_first_frame(latents["visual"])}


def _check_dmd_steps(options: SamplingOptions, given: Collection[str]) -> None:
    clashes = [label(name) for name in ("flow_shift", "scheduler", "sigmas") if name in given]
    if "num_inference_steps" in given and options.num_inference_steps != len(options.dmd_denoising_steps or ()):
        clashes.append("other --num-inference-steps")
    if clashes:
        advice = "" if "dmd_denoising_steps" in given else ", or replace this model's own with --scheduler lcm"
        raise InputError(
            f"--dmd-denoising-steps lists every timestep as the model gets it, so give no {clashes[0]}{advice}"
        )
