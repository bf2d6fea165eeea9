"""FLUX.1 (dev, schnell, Kontext) and FLUX.2 (dev, klein). Their DiTs attend to the text's padding too."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..io.checkpoint import Checkpoint
from ..models.flux import Flux2Config, Flux2DiT, FluxConfig, FluxDiT
from ..models.mmdit import TEXT_LEN, MMDiTCond
from ..options import EngineOptions, SamplingOptions
from ..runtime.family import Stage
from ..runtime.request import Request
from ..runtime.weights import WeightStore
from . import encoders, tokenizing
from .editing import IMAGE_OPTIONS, MOST_REFERENCES, REFERENCE_OPTIONS
from .image import ImageFamily, image_defaults
from .image_sizes import USUAL_AREA, Size, at_area, floored, kontext_size, resized, within_area
from .tokenizing import Tokens

KONTEXT = "FLUX.1-Kontext-dev"
FLUX1 = {
    "FLUX.1-dev": image_defaults(50, 3.5),
    "FLUX.1-schnell": image_defaults(4, 0.0),
    KONTEXT: image_defaults(28, 2.5),
}
KLEIN = {"FLUX.2-klein": image_defaults(4, 1.0), "FLUX.2-klein-base": image_defaults(50, 4.0)}
FLUX2 = {"FLUX.2-dev": image_defaults(50, 4.0)}
# What FLUX.2 dev was trained with, line break included.
SYSTEM_MESSAGE = (
    "You are an AI that reasons about image descriptions. You give structured responses focusing on object "
    "relationships, object\nattribution and actions without speculation."
)


class Flux(ImageFamily):
    own_engine_options = ("max_sequence_length",)

    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        super().__init__(checkpoint, engine, device)
        self.dit = self.add("transformer", "dit", lambda config: FluxDiT(FluxConfig.read(config)))
        self.vae = self.add("vae", "vae", encoders.image_vae)
        self.clip = self.add("text_encoder", "text_encoder", encoders.clip_text_encoder)
        self.t5 = self.add("text_encoder_2", "text_encoder", encoders.t5_encoder)
        self.clip_tokenizer = tokenizing.load_tokenizer(checkpoint)
        self.t5_tokenizer = tokenizing.load_tokenizer(checkpoint, "tokenizer_2")
        config = self.dit.model.config
        self.require_fit(
            text=(config.joint_attention_dim, self.t5.model.config.d_model),
            CLIP=(config.pooled_projection_dim, self.clip.model.config.hidden_size),
        )
        self.set_sizes(2, config.in_channels)
        plain = "FLUX.1-dev" if config.guidance_embeds else "FLUX.1-schnell"
        self.choose_model(FLUX1, KONTEXT if "Kontext" in checkpoint.index["_class_name"] else plain)
        is_dev = self.model_id != "FLUX.1-schnell"
        has_config = (checkpoint.folder / "transformer/config.json").is_file()
        if has_config and is_dev != bool(checkpoint.config("transformer").get("guidance_embeds")):
            self.use_authors_shift(None if is_dev else 1.0)
        guidance = ("true_cfg_scale", "embedded_cfg_scale") if config.guidance_embeds else ("true_cfg_scale",)
        self.own_options = (*IMAGE_OPTIONS, *guidance)
        if self.model_id == KONTEXT:
            self.own_options = (*REFERENCE_OPTIONS, *guidance)
            self.usual_masked_strength = 1.0
            self.samples_posterior = False

    def reference_size(self, size: Size, area: int | None) -> Size:
        return at_area(size, area) if area and area != USUAL_AREA else kontext_size(size)

    def resolve(self, request: Request, given: Collection[str]) -> Request:
        if not self.dit.model.config.guidance_embeds:
            self.note_unused_guidance(request.options)
        return self.with_synonym(super().resolve(request, given), given, "embedded_cfg_scale")

    def is_guided(self, options: SamplingOptions) -> bool:
        return (options.true_cfg_scale or 1) > 1

    def tokenize(self, prompt: str) -> tuple[Tokens, Tokens]:
        # CLIP gives only a summary, and prompts pass its 77 tokens all the time, so that gets no note.
        clip_len = self.clip.model.config.max_position_embeddings
        short = tokenizing.tokenize(self.clip_tokenizer, prompt, clip_len, None, padding="max_length")
        t5_len = self.engine.max_sequence_length
        return short, tokenizing.tokenize(self.t5_tokenizer, prompt, t5_len, "FLUX.1", padding="max_length")

    def encode(self, weights: WeightStore, tokens: Sequence[tuple[Tokens, Tokens]]) -> Iterator[tuple[Tensor, Tensor]]:
        clip, t5 = weights.use(self.clip, self.t5)
        for short, whole in tokens:
            pooled = clip(short.inputs(self.device)["input_ids"]).pooler_output
            states = t5(whole.inputs(self.device)["input_ids"]).last_hidden_state
            yield states.to(self.dit.dtype), pooled

    def stage(self, timestep: float, options: SamplingOptions) -> Stage:
        return Stage((self.dit,), options.true_cfg_scale if self.is_guided(options) else None)

    def cond(self, text: tuple[Tensor, Tensor], image: Any, options: SamplingOptions) -> MMDiTCond:
        guidance = torch.full((1,), float(options.guidance_scale), device=self.device)
        return MMDiTCond(*text, guidance, references=image or ())


class Flux2(ImageFamily):
    own_options: Collection[str] = REFERENCE_OPTIONS
    max_images = MOST_REFERENCES
    usual_masked_strength = 0.8
    samples_posterior = False
    mask_interpolation = "bilinear"

    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        super().__init__(checkpoint, engine, device)
        self._is_klein = "Klein" in checkpoint.index["_class_name"]
        self._layers = (9, 18, 27) if self._is_klein else (10, 20, 30)
        self.dit = self.add("transformer", "dit", lambda config: Flux2DiT(Flux2Config.read(config)))
        self.vae = self.add("vae", "vae", encoders.image_vae)
        self.text_encoder = self.add("text_encoder", "text_encoder", encoders.language_model(self._layers[-1]))
        self.tokenizer = tokenizing.load_tokenizer(checkpoint, chats=True, pads="right" if self._is_klein else "left")
        config = self.dit.model.config
        self.require_fit(text=(config.joint_attention_dim, 3 * self.text_encoder.model.config.hidden_size))
        self.set_sizes(1, config.in_channels)
        if self._is_klein:
            self.choose_model(KLEIN, "FLUX.2-klein" if checkpoint.index.get("is_distilled") else "FLUX.2-klein-base")
        else:
            self.choose_model(FLUX2, "FLUX.2-dev")
            self.own_options = (*REFERENCE_OPTIONS, "embedded_cfg_scale")

    def reference_size(self, size: Size, area: int | None) -> Size:
        """It is never scaled up."""
        return floored(within_area(size, area or USUAL_AREA), self.token_side)

    def fit_reference(self, image: Image.Image, size: Size, area: int | None) -> Image.Image:
        """What does not fill a token is cut off the edges."""
        width, height = map(max, within_area(image.size, area or USUAL_AREA), size)
        left = (width - size[0]) // 2
        top = (height - size[1]) // 2
        return resized(image, (width, height)).crop((left, top, left + size[0], top + size[1]))

    def fit_source(self, image: Image.Image, size: Size) -> Image.Image:
        """At its usual size, the reference pipeline scales it in two steps."""
        if size == self.reference_size(image.size, None):
            image = resized(image, within_area(image.size, USUAL_AREA))
        return resized(image, size)

    def resolve(self, request: Request, given: Collection[str]) -> Request:
        if self.model_id == "FLUX.2-klein":
            self.note_unused_guidance(request.options)
        return self.with_synonym(super().resolve(request, given), given, "embedded_cfg_scale")

    def is_guided(self, options: SamplingOptions) -> bool:
        return self.model_id == "FLUX.2-klein-base" and options.guidance_scale > 1

    def tokenize(self, prompt: str) -> Tokens:
        if self._is_klein:
            text = tokenizing.chat(self.tokenizer, prompt, thinking=False)
        else:
            turns = {"system": SYSTEM_MESSAGE, "user": prompt.replace("[IMG]", "")}
            messages = [{"role": role, "content": [{"type": "text", "text": said}]} for role, said in turns.items()]
            text = self.tokenizer.apply_chat_template(messages, tokenize=False)
        return tokenizing.tokenize(
            self.tokenizer, text, TEXT_LEN, self.model_id, padding="max_length", add_special_tokens=self._is_klein
        )

    def encode(self, weights: WeightStore, tokens: Sequence[Tokens]) -> Iterator[Tensor]:
        (model,) = weights.use(self.text_encoder)
        for text in tokens:
            yield encoders.hidden_states(model, text.inputs(self.device), self._layers).to(self.dit.dtype)

    def cond(self, text: Tensor, image: Any, options: SamplingOptions) -> MMDiTCond:
        guidance = torch.full((1,), float(options.guidance_scale), device=self.device)
        return MMDiTCond(text, guidance=None if self._is_klein else guidance, references=image or ())

    def shift(self, options: SamplingOptions) -> float:
        """The authors' fit: a line in the token count for 10 steps and another for 200."""
        tokens = self.token_count(options)
        few = 8.73809524e-05 * tokens + 1.89833333
        many = 0.00016927 * tokens + 0.45666666
        return many if tokens > 4300 else few + (many - few) * (options.num_inference_steps - 10) / 190
