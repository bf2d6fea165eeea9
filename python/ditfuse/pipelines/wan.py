"""Wan2.1 and Wan2.2, from text or from an image."""

import dataclasses
import functools
import html
import math
import warnings
from collections.abc import Collection
from typing import Any

import ftfy
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .. import ops
from ..errors import DitfuseWarning, InputError, first_line
from ..io.checkpoint import Checkpoint
from ..models.wan import WanConfig, WanDiT, WanText
from ..runtime.component import Component
from ..runtime.denoise import Predictor, extrapolated
from ..runtime.family import Conditions, Sampled
from ..runtime.options import EngineOptions, SamplingOptions, parse_value
from ..runtime.parsers import number
from ..runtime.passes import Pass, Passes
from ..runtime.pipeline import Pipeline
from ..runtime.schedulers import Renoising
from . import parts

TEXT_ROWS = 512
# The defaults that Wan's authors publish with the models.
NEGATIVE_PROMPT = (
    "Bright tones, overexposed, static, blurred details, subtitles, style, works, paintings, images, static, "
    "overall gray, worst quality, low quality, JPEG compression residue, ugly, incomplete, extra fingers, "
    "poorly drawn hands, poorly drawn faces, deformed, disfigured, misshapen limbs, fused fingers, still picture, "
    "messy background, three legs, many people in the background, walking backwards"
)
CHINESE_NEGATIVE_PROMPT = "\N{FULLWIDTH COMMA}".join(
    "色调艳丽 过曝 静态 细节模糊不清 字幕 风格 作品 画作 画面 静止 整体发灰 最差质量 低质量 JPEG压缩残留 丑陋的 残缺的 "  # noqa: SIM905
    "多余的手指 画得不好的手部 画得不好的脸部 畸形的 毁容的 形态畸形的肢体 手指融合 静止不动的画面 杂乱的背景 三条腿 "
    "背景人很多 倒着走".split()
)
DEFAULTS = {
    # negative prompt, height, width, frames, fps, steps, guidance
    "Wan2.1-T2V-1.3B": SamplingOptions(NEGATIVE_PROMPT, 480, 832, 81, 16, 50, 3.0),
    "Wan2.1-T2V-14B": SamplingOptions(NEGATIVE_PROMPT, 720, 1280, 81, 16, 50, 5.0),
    "Wan2.1-I2V-14B-480P": SamplingOptions(NEGATIVE_PROMPT, 480, 832, 81, 16, 50, 5.0),
    "Wan2.1-I2V-14B-720P": SamplingOptions(NEGATIVE_PROMPT, 720, 1280, 81, 16, 50, 5.0),
    "Wan2.2-T2V-A14B": SamplingOptions(CHINESE_NEGATIVE_PROMPT, 720, 1280, 81, 16, 40, 4.0, guidance_scale_2=3.0),
    "Wan2.2-I2V-A14B": SamplingOptions(CHINESE_NEGATIVE_PROMPT, 720, 1280, 81, 16, 40, 3.5, guidance_scale_2=3.5),
    "Wan2.2-TI2V-5B": SamplingOptions(CHINESE_NEGATIVE_PROMPT, 704, 1280, 121, 24, 50, 5.0),
    "demo": SamplingOptions("", 64, 64, 17, 16, 20, 2.0),
}
DEMO_WORDS = "a red, green, blue or yellow circle, square or triangle moving left, right, up or down"


def build_dit(config: dict[str, Any]) -> WanDiT:
    return WanDiT(WanConfig.read(config))


class WanParts(Pipeline):
    """UMT5 and a Wan VAE round a Wan DiT, which is what every model of this lineage has."""

    def add_wan_parts(self, vae_folder: str = "vae") -> None:
        """Once there is a `dit`."""
        vae_files = self.checkpoint.part(vae_folder, self.engine.vae_path)
        self.vae = self.add(vae_folder, "vae", parts.wan_vae, vae_files)
        self.text_encoder = self.add("text_encoder", "text_encoder", parts.t5_encoder)
        self.tokenizer = parts.load_tokenizer(self.checkpoint)
        dit, vae = self.dit.outline.config, self.vae.outline.config
        self.strides = time, space = vae.scale_factor_temporal, vae.scale_factor_spatial
        # With an image, a mask and the image's latents go in beside the noisy ones.
        self.needs_image = dit.in_channels == 2 * vae.z_dim + time
        latent = dit.out_channels if self.needs_image else dit.in_channels
        self.require_fit(latent=(latent, vae.z_dim), text=(dit.text_dim, self.text_encoder.outline.config.d_model))
        frames, rows, columns = dit.patch_size
        self.size_rules = {
            "height": (rows * space,) * 2,
            "width": (columns * space,) * 2,
            "num_frames": (1 + (frames - 1) * time, frames * time),
        }

    def require_image(self, options: SamplingOptions) -> None:
        if self.needs_image and options.image_path is None:
            raise InputError(f"{self.model_id} makes a video from an image; give one as image_path (--image-path)")

    def boundary(self, options: SamplingOptions) -> float:
        """The timestep below which a second expert takes over."""
        return (options.boundary_ratio or 0) * self.scheduler_config.get("num_train_timesteps", 1000)

    def encode(self, prompt: str) -> Tensor:
        """[1, tokens, text_dim]. The encoder masks padding out, so none is given to it."""
        text = " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())
        ids, mask = parts.tokenized(self.tokenizer, text, TEXT_ROWS, self.device, "Wan")
        if self.model_id == "demo" and self.tokenizer.unk_token_id in ids[0].tolist():
            warnings.warn(f"the demo is an install check, and knows only these words: {DEMO_WORDS}", DitfuseWarning, 2)
        return self.recalled(
            prompt, lambda: self.use(self.text_encoder)[0](ids, mask).last_hidden_state.to(self.dit.dtype)
        )

    def image_latents(self, picture: Image.Image, frames: int) -> Tensor:
        """Of a clip that is the picture and then grey."""
        vae, pixels = self.use(self.vae)[0], torch.from_numpy(np.array(picture)).to(self.device).permute(2, 0, 1)
        clip = torch.zeros(1, 3, frames, picture.height, picture.width, dtype=self.vae.dtype, device=self.device)
        clip[0, :, 0] = pixels / 255 * 2 - 1
        try:
            latents = vae.encode(clip).latent_dist.mode().float()
        finally:
            vae.clear_cache()
        mean, std = parts.channel_statistics(vae, latents)
        return (latents - mean) / std

    def masked(self, latents: Tensor) -> Tensor:
        """Behind the channels that mark the first frame as given."""
        mask = latents.new_zeros(1, self.strides[0], *latents.shape[2:])
        mask[:, :, 0] = 1
        return torch.cat((mask, latents), 1)

    def latent_shape(self, options: SamplingOptions) -> tuple[int, ...]:
        (time, space), channels = self.strides, self.vae.outline.config.z_dim
        return 1, channels, (options.num_frames - 1) // time + 1, options.height // space, options.width // space

    def token_count(self, options: SamplingOptions) -> int:
        return math.prod(self.dit.outline.grid(self.latent_shape(options)))

    def vae_input(self, latents: Tensor) -> Tensor:
        mean, std = parts.channel_statistics(self.vae.outline, latents)
        return latents * std + mean


class WanPipeline(WanParts):
    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        super().__init__(checkpoint, engine, device)
        boundary = checkpoint.index.get("boundary_ratio")
        names = ["transformer"] if boundary is None else ["transformer", "transformer_2"]
        self.experts = [self.add(name, "dit" if boundary is None else "expert", build_dit) for name in names]
        self.dit = self.experts[0]
        self.add_wan_parts()
        config, last = self.dit.outline.config, self.experts[-1].outline.config
        self.require_fit(
            input=(last.in_channels, config.in_channels),
            text=(last.text_dim, config.text_dim),
            CLIP=(last.image_dim or 0, config.image_dim or 0),
        )
        self.image_encoder: Component | None = None
        if config.image_dim:
            self.image_encoder = self.add("image_encoder", "image_encoder", parts.clip_image_encoder)
            self.require_fit(CLIP=(config.image_dim, self.image_encoder.outline.config.hidden_size))
            self._image_processor = _load_image_processor(checkpoint)
        # TI2V takes an image as its first latent frame, at timestep 0.
        self._pins_first_frame = bool(checkpoint.index.get("expand_timesteps"))
        self.choose_model(DEFAULTS, self._told_from_checkpoint())
        self.extras = {"dmd_denoising_steps"}
        if self.needs_image or self._pins_first_frame:
            self.extras.add("image_path")
        if boundary is not None:
            self.extras |= {"guidance_scale_2", "boundary_ratio"}
            self.engine_extras = ("transformer_2_path",)
            ratio = parse_value("boundary_ratio", number(0, 1), boundary)
            self.defaults = dataclasses.replace(self.defaults, boundary_ratio=ratio)

    def _told_from_checkpoint(self) -> str:
        if self._pins_first_frame:
            return "Wan2.2-TI2V-5B"
        if len(self.experts) == 2:
            return "Wan2.2-I2V-A14B" if self.needs_image else "Wan2.2-T2V-A14B"
        if self.needs_image:  # The two releases differ only in their shift.
            return "Wan2.1-I2V-14B-720P" if self.scheduler_config.get("flow_shift") == 5 else "Wan2.1-I2V-14B-480P"
        return "Wan2.1-T2V-14B" if self.dit.outline.width >= 5120 else "Wan2.1-T2V-1.3B"

    def settled(self, options: SamplingOptions, given: Collection[str]) -> SamplingOptions:
        self.require_image(options)
        changes: dict[str, Any] = {}
        if steps := options.dmd_denoising_steps:
            if "flow_shift" in given or ("num_inference_steps" in given and options.num_inference_steps != len(steps)):
                raise InputError(
                    "--dmd-denoising-steps lists every timestep as the model gets it, "
                    "so give no --flow-shift, and no other --num-inference-steps"
                )
            # Such models have their guidance distilled into them.
            changes = {"num_inference_steps": len(steps)} | ({} if "guidance_scale" in given else {"guidance_scale": 1})
        follows = "guidance_scale" in given or steps or options.guidance_scale_2 is None
        if len(self.experts) == 2 and "guidance_scale_2" not in given and follows:
            changes["guidance_scale_2"] = changes.get("guidance_scale", options.guidance_scale)
        return dataclasses.replace(options, **changes)

    def _scales(self, options: SamplingOptions) -> list[float]:
        """Each expert's; 1 is off. As in the reference, the second may go below 1 only if the first is guided."""
        first, second = max(options.guidance_scale, 1), options.guidance_scale_2
        return [first] if second is None or len(self.experts) == 1 else [first, second if first > 1 else max(second, 1)]

    def is_guided(self, options: SamplingOptions) -> bool:
        return max(self._scales(options)) > 1

    def scheduler(self, options: SamplingOptions) -> Any:
        return Renoising(options.dmd_denoising_steps) if options.dmd_denoising_steps else super().scheduler(options)

    def encode_image(self, picture: Image.Image, options: SamplingOptions) -> tuple[Tensor, Tensor | None]:
        """The latents, and CLIP's view."""
        seen, sized = None, picture.resize((options.width, options.height), Image.Resampling.LANCZOS)
        if self._pins_first_frame:
            return self.image_latents(sized, 1), None
        if self.image_encoder:
            pixels = self._image_processor(images=picture, return_tensors="pt").pixel_values.to(self.device)
            seen = self.use(self.image_encoder)[0](pixels, output_hidden_states=True).hidden_states[-2]
        return self.masked(self.image_latents(sized, options.num_frames)), seen

    def predictor(self, conditions: Conditions, options: SamplingOptions) -> Predictor:
        boundary = self.boundary(options)
        experts = [
            self._expert_predictor(expert, scale, until, conditions, options)
            for expert, scale, until in zip(self.experts, self._scales(options), (boundary, 0), strict=False)
        ]

        def predict(latents: Tensor, timestep: float) -> Tensor:
            if conditions.image is not None and not self._pins_first_frame:
                latents = torch.cat((latents, conditions.image[0]), 1)
            return experts[-1 if timestep < boundary else 0](self.finished(latents, conditions).latents, timestep)

        return predict

    def _expert_predictor(
        self, expert: Component, scale: float, until: float, conditions: Conditions, options: SamplingOptions
    ) -> Predictor:
        pinned = conditions.image is not None and self._pins_first_frame
        guided = conditions.negative is not None and scale != 1
        passes = Passes(self, options, [expert], guided)
        layout = expert.outline.layout(self.latent_shape(options), self.device, passes.split, pinned)

        def branch(states: Any) -> Pass:
            text = padded_text(states, conditions.image and conditions.image[1])
            return lambda dits, latents, timestep, shortcuts: dits[0](latents, timestep, text, layout, shortcuts)

        negative = branch(conditions.negative) if guided else None
        combine = functools.partial(extrapolated, scale=scale)
        return passes.predictor(branch(conditions.positive), negative, combine, until)

    def finished(self, latents: Tensor, conditions: Conditions) -> Sampled:
        if conditions.image is None or not self._pins_first_frame:
            return Sampled(latents)
        return Sampled(torch.cat((conditions.image[0], latents[:, :, 1:]), 2))


def padded_text(states: Tensor, image: Tensor | None = None) -> WanText:
    """Wan attends to 512 rows, zeros after the prompt. One zero row, weighted by their count, does the same."""
    padding = TEXT_ROWS - states.shape[1]
    if padding == 0 or ops.default_backend("attention") in ops.LIBRARY_BACKENDS:  # Those take no key_bias.
        return WanText(torch.nn.functional.pad(states, (0, 0, 0, padding)), None, image)
    key_bias = states.new_zeros(1, states.shape[1] + 1, dtype=torch.float32)
    key_bias[0, -1] = math.log(padding)
    return WanText(torch.nn.functional.pad(states, (0, 0, 0, 1)), key_bias, image)


def _load_image_processor(checkpoint: Checkpoint) -> Any:
    import transformers

    folder = checkpoint.whole_folder("image_processor")
    # The Pillow one needs no torchvision, and is what the model was published with.
    kind = getattr(transformers, "CLIPImageProcessorPil", None) or transformers.CLIPImageProcessor
    try:
        return kind.from_dict(checkpoint.config("image_processor", "preprocessor_config.json"))
    except (TypeError, ValueError) as error:
        raise InputError(f"the image processor in {folder} cannot be read: {first_line(error)}") from None
