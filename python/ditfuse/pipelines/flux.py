"""FLUX.1 (dev, schnell) and FLUX.2 (dev, klein). Their DiTs attend to the text's padding, so it is encoded too."""

from collections.abc import Collection

import torch
from torch import Tensor

from ..io.checkpoint import Checkpoint
from ..models.flux import Flux2Config, Flux2DiT, FluxConfig, FluxDiT
from ..models.joint import JointText
from ..runtime.denoise import extrapolated
from ..runtime.options import EngineOptions, SamplingOptions
from . import parts
from .picture import PicturePipeline, picture_defaults

FLUX1 = {"FLUX.1-dev": picture_defaults(50, 3.5), "FLUX.1-schnell": picture_defaults(4, 0.0)}
KLEIN = {"FLUX.2-klein": picture_defaults(4, 1.0), "FLUX.2-klein-base": picture_defaults(50, 4.0)}
FLUX2 = {"FLUX.2-dev": picture_defaults(50, 4.0)}
TEXT_ROWS = 512
# What FLUX.2 dev was trained with, line break included.
SYSTEM_MESSAGE = (
    "You are an AI that reasons about image descriptions. You give structured responses focusing on object "
    "relationships, object\nattribution and actions without speculation."
)


class FluxPipeline(PicturePipeline):
    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        super().__init__(checkpoint, engine, device)
        self.dit = self.add("transformer", "dit", lambda config: FluxDiT(FluxConfig.read(config)))
        self.vae = self.add("vae", "vae", parts.picture_vae)
        self.clip = self.add("text_encoder", "text_encoder", parts.clip_text_encoder)
        self.t5 = self.add("text_encoder_2", "text_encoder", parts.t5_encoder)
        self.tokenizers = parts.load_tokenizer(checkpoint), parts.load_tokenizer(checkpoint, "tokenizer_2")
        dit, channels = self.dit.outline.config, self.vae.outline.config.latent_channels
        self.require_fit(
            latent=(dit.in_channels, 4 * channels),
            text=(dit.joint_attention_dim, self.t5.outline.config.d_model),
            CLIP=(dit.pooled_projection_dim, self.clip.outline.config.hidden_size),
        )
        self.set_sizes(channels)
        self.choose_model(FLUX1, "FLUX.1-dev" if dit.guidance_embeds else "FLUX.1-schnell")
        self.extras = ("true_cfg_scale", "embedded_cfg_scale")[: 1 + dit.guidance_embeds]

    def settled(self, options: SamplingOptions, given: Collection[str]) -> SamplingOptions:
        if not self.dit.outline.config.guidance_embeds:
            self.note_unused_guidance(options)
        return self.with_synonym(options, given, "embedded_cfg_scale")

    def is_guided(self, options: SamplingOptions) -> bool:
        return (options.true_cfg_scale or 1) > 1

    def encode(self, prompt: str) -> tuple[Tensor, Tensor]:
        limit = self.clip.outline.config.max_position_embeddings
        # CLIP gives only a summary, and prompts pass its 77 tokens all the time.
        short, _ = parts.tokenized(self.tokenizers[0], prompt, limit, self.device, None, padding="max_length")
        ids, _ = parts.tokenized(self.tokenizers[1], prompt, TEXT_ROWS, self.device, "FLUX.1", padding="max_length")

        def run_encoders() -> tuple[Tensor, Tensor]:
            clip, t5 = self.use(self.clip, self.t5)
            return t5(ids).last_hidden_state.to(self.dit.dtype), clip(short).pooler_output

        return self.recalled(prompt, run_encoders)

    def text(self, encoded: tuple[Tensor, Tensor], options: SamplingOptions) -> JointText:
        return JointText(*encoded, guidance=torch.full((1,), float(options.guidance_scale), device=self.device))

    def combine(self, towards: Tensor, away: Tensor, options: SamplingOptions) -> Tensor:
        return extrapolated(towards, away, options.true_cfg_scale or 1)


class Flux2Pipeline(PicturePipeline):
    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        super().__init__(checkpoint, engine, device)
        self._klein = checkpoint.index["_class_name"] == "Flux2KleinPipeline"
        self._layers = (9, 18, 27) if self._klein else (10, 20, 30)
        self.dit = self.add("transformer", "dit", lambda config: Flux2DiT(Flux2Config.read(config)))
        self.vae = self.add("vae", "vae", parts.picture_vae)
        self.text_encoder = self.add("text_encoder", "text_encoder", parts.language_model(self._layers[-1]))
        self.tokenizer = parts.load_tokenizer(checkpoint, chats=True)
        dit, channels, text = (
            self.dit.outline,
            self.vae.outline.config.latent_channels,
            self.text_encoder.outline.config,
        )
        self.require_fit(latent=(dit.channels, 4 * channels), text=(dit.text_width, 3 * text.hidden_size))
        self.set_sizes(channels)
        if self._klein:
            self.choose_model(KLEIN, "FLUX.2-klein" if checkpoint.index.get("is_distilled") else "FLUX.2-klein-base")
        else:
            self.choose_model(FLUX2, "FLUX.2-dev")
            self.extras = ("embedded_cfg_scale",)

    def settled(self, options: SamplingOptions, given: Collection[str]) -> SamplingOptions:
        if self.model_id == "FLUX.2-klein":
            self.note_unused_guidance(options)
        return self.with_synonym(options, given, "embedded_cfg_scale")

    def is_guided(self, options: SamplingOptions) -> bool:
        return self.model_id == "FLUX.2-klein-base" and options.guidance_scale > 1

    def encode(self, prompt: str) -> Tensor:
        if self._klein:
            text = parts.chat(self.tokenizer, prompt, thinking=False)
        else:
            turns = {"system": SYSTEM_MESSAGE, "user": prompt.replace("[IMG]", "")}
            messages = [{"role": role, "content": [{"type": "text", "text": said}]} for role, said in turns.items()]
            text = self.tokenizer.apply_chat_template(messages, tokenize=False)
        options = {"padding": "max_length", "add_special_tokens": self._klein}
        ids, mask = parts.tokenized(self.tokenizer, text, TEXT_ROWS, self.device, self.model_id, **options)
        states = self.recalled(
            prompt, lambda: parts.hidden_states(self.use(self.text_encoder)[0], ids, mask, self._layers)
        )
        return states.to(self.dit.dtype)

    def text(self, encoded: Tensor, options: SamplingOptions) -> JointText:
        guidance = torch.full((1,), float(options.guidance_scale), device=self.device)
        return JointText(encoded, guidance=None if self._klein else guidance)

    def latent_shape(self, options: SamplingOptions) -> tuple[int, ...]:
        """Its noise is drawn already in patches."""
        batch, channels, rows, columns = super().latent_shape(options)
        return batch, 4 * channels, rows // 2, columns // 2

    def shift(self, options: SamplingOptions) -> float:
        """The authors' fit: a line in the token count for 10 steps and another for 200."""
        tokens = self.token_count(options)
        few, many = 8.73809524e-05 * tokens + 1.89833333, 0.00016927 * tokens + 0.45666666
        return many if tokens > 4300 else few + (many - few) * (options.num_inference_steps - 10) / 190

    def vae_input(self, latents: Tensor) -> Tensor:
        norm = self.vae.module.bn
        mean, std = norm.running_mean[:, None, None], (norm.running_var[:, None, None] + norm.eps).sqrt()
        return torch.pixel_shuffle(latents * std + mean, 2)
