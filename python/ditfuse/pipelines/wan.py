"""Wan2.1 text to video."""

import dataclasses
import html
import math
import warnings
from typing import Any

import ftfy
import torch
from diffusers import AutoencoderKLWan
from torch import Tensor
from transformers import AutoTokenizer, UMT5Config, UMT5EncoderModel

from .. import ops
from ..errors import DitfuseWarning, InputError, first_line
from ..io.checkpoint import Checkpoint
from ..models.wan import WanConfig, WanDiT, WanText
from ..runtime.component import Component
from ..runtime.denoise import Predictor, guided
from ..runtime.devices import DTYPES
from ..runtime.options import EngineOptions, SamplingOptions
from ..runtime.pipeline import Pipeline

TEXT_ROWS = 512
# The default that Wan's authors publish with the model.
NEGATIVE_PROMPT = (
    "Bright tones, overexposed, static, blurred details, subtitles, style, works, paintings, images, static, "
    "overall gray, worst quality, low quality, JPEG compression residue, ugly, incomplete, extra fingers, "
    "poorly drawn hands, poorly drawn faces, deformed, disfigured, misshapen limbs, fused fingers, still picture, "
    "messy background, three legs, many people in the background, walking backwards"
)
DEFAULTS = {
    # negative prompt, height, width, frames, fps, steps, guidance
    "Wan2.1-T2V-1.3B": SamplingOptions(NEGATIVE_PROMPT, 480, 832, 81, 16, 50, 3.0),
    "Wan2.1-T2V-14B": SamplingOptions(NEGATIVE_PROMPT, 720, 1280, 81, 16, 50, 5.0),
    "demo": SamplingOptions("", 64, 64, 17, 16, 20, 2.0),
}
DEMO_WORDS = "a red, green, blue or yellow circle, square or triangle moving left, right, up or down"


def build_dit(config: dict[str, Any]) -> WanDiT:
    sizes = {field.name: config[field.name] for field in dataclasses.fields(WanConfig) if field.name in config}
    return WanDiT(WanConfig(**sizes))


def build_text_encoder(config: dict[str, Any]) -> UMT5EncoderModel:
    encoder = UMT5EncoderModel(UMT5Config.from_dict(config))
    # Checkpoints store this table once, and not every transformers release ties it when the config says nothing.
    encoder.encoder.embed_tokens = encoder.shared
    return encoder


class WanPipeline(Pipeline):
    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions) -> None:
        super().__init__(checkpoint, engine)
        if checkpoint.index.get("boundary_ratio") is not None or checkpoint.index.get("expand_timesteps"):
            raise InputError(f"{checkpoint.source} is a Wan2.2 pipeline; ditfuse runs Wan2.1 text to video")
        text_precision = engine.text_encoder_precisions or ("fp32" if engine.dit_precision == "fp32" else "bf16")
        self.dit = Component(
            checkpoint, "transformer", build_dit, self.device, DTYPES[engine.dit_precision], WanDiT.fp32_names
        )
        self.vae = Component(checkpoint, "vae", AutoencoderKLWan.from_config, self.device, DTYPES[engine.vae_precision])
        self.text_encoder = Component(
            checkpoint,
            "text_encoder",
            build_text_encoder,
            self.device,
            DTYPES[text_precision],
            in_fp32=[".wo."] if text_precision == "fp16" else [],  # Its output passes fp16's largest value.
            offload=engine.text_encoder_cpu_offload,
        )
        dit, vae, text = self.dit.outline.config, self.vae.outline.config, self.text_encoder.outline.config
        if (dit.in_channels, dit.text_dim) != (vae.z_dim, text.d_model):
            raise InputError(
                f"the parts of {checkpoint.source} do not fit: the transformer takes {dit.in_channels} latent and "
                f"{dit.text_dim} text channels, but the VAE has {vae.z_dim} and the text encoder {text.d_model}"
            )
        self.tokenizer = _load_tokenizer(checkpoint)
        self.model_id = _model_id(engine.model_id or checkpoint.index.get("_model_id"), dit)
        self.defaults = DEFAULTS[self.model_id]
        self._strides = vae.scale_factor_temporal, vae.scale_factor_spatial
        frames, rows, columns = dit.patch_size
        self.size_rules = {
            "height": (rows * self._strides[1],) * 2,
            "width": (columns * self._strides[1],) * 2,
            "num_frames": (1 + (frames - 1) * self._strides[0], frames * self._strides[0]),
        }

    def encode(self, prompt: str) -> Tensor:
        """[1, tokens, text_dim]. The encoder masks padding out, so none is given to it."""
        tokens = self.tokenizer(
            " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split()), verbose=False
        ).input_ids
        if len(tokens) > TEXT_ROWS:
            warnings.warn(f"a prompt has {len(tokens)} tokens; Wan reads only the first {TEXT_ROWS}", DitfuseWarning, 2)
            tokens = tokens[: TEXT_ROWS - 1] + tokens[-1:]
        if self.model_id == "demo" and self.tokenizer.unk_token_id in tokens:
            warnings.warn(f"the demo is an install check, and knows only these words: {DEMO_WORDS}", DitfuseWarning, 2)
        ids = torch.tensor([tokens], device=self.device)
        return self.text_encoder.load()(ids, torch.ones_like(ids)).last_hidden_state

    def latent_shape(self, options: SamplingOptions) -> tuple[int, ...]:
        (time, space), channels = self._strides, self.vae.outline.config.z_dim
        return 1, channels, (options.num_frames - 1) // time + 1, options.height // space, options.width // space

    def predictor(self, positive: Tensor, negative: Tensor | None, options: SamplingOptions) -> Predictor:
        dit = self.dit.load()
        rotation = dit.rotation(self.latent_shape(options), self.device)

        def branch(states: Tensor) -> Predictor:
            text = padded_text(states)
            return lambda latents, timestep: dit(latents, timestep, text, rotation)

        return (
            branch(positive) if negative is None else guided(branch(positive), branch(negative), options.guidance_scale)
        )

    def decode(self, latents: Tensor, tiled: bool) -> Tensor:
        vae = self.vae.load()
        vae.use_tiling = tiled
        mean, std = (latents.new_tensor(v).view(-1, 1, 1, 1) for v in (vae.config.latents_mean, vae.config.latents_std))
        try:
            return vae.decode((latents * std + mean).to(vae.dtype)).sample[0]
        finally:
            vae.clear_cache()


def padded_text(states: Tensor) -> WanText:
    """Wan attends to 512 rows, zeros after the prompt. One zero row, weighted by their count, does the same."""
    padding = TEXT_ROWS - states.shape[1]
    if padding == 0 or ops.default_backend("attention") in ops.LIBRARY_BACKENDS:  # Those take no key_bias.
        return WanText(torch.nn.functional.pad(states, (0, 0, 0, padding)))
    key_bias = states.new_zeros(1, states.shape[1] + 1, dtype=torch.float32)
    key_bias[0, -1] = math.log(padding)
    return WanText(torch.nn.functional.pad(states, (0, 0, 0, 1)), key_bias)


def _load_tokenizer(checkpoint: Checkpoint) -> Any:
    folder = checkpoint.whole_folder("tokenizer")
    # With neither file, transformers makes an empty tokenizer, for which every prompt is the same.
    if not any((folder / name).is_file() for name in ("tokenizer.json", "spiece.model")):
        raise InputError(f"{folder} has no tokenizer.json or spiece.model")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise InputError(f"the tokenizer in {folder} cannot be read: {first_line(error)}") from None


def _model_id(given: str | None, config: WanConfig) -> str:
    if given is None:
        return "Wan2.1-T2V-14B" if config.width >= 5120 else "Wan2.1-T2V-1.3B"
    for name in DEFAULTS:
        if name.lower() == str(given).lower().rpartition("/")[2].removesuffix("-diffusers"):
            return name
    raise InputError(f"model_id (--model-id) is {given!r}; for this pipeline it must be one of {', '.join(DEFAULTS)}")
