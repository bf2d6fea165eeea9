"""Qwen-Image."""

from collections.abc import Collection

import torch
from torch import Tensor

from ..io.checkpoint import Checkpoint
from ..models.joint import JointText
from ..models.qwen_image import QwenImageConfig, QwenImageDiT
from ..runtime.options import EngineOptions, SamplingOptions
from . import parts
from .picture import PicturePipeline, picture_defaults

DEFAULTS = {"Qwen-Image": picture_defaults(50, 4.0, " ")}
# What the model was trained with. The DiT does not see the part before the prompt.
TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
PREAMBLE_TOKENS, TEXT_ROWS = 34, 512


class QwenImagePipeline(PicturePipeline):
    extras = ("true_cfg_scale",)

    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        super().__init__(checkpoint, engine, device)
        self.dit = self.add("transformer", "dit", lambda config: QwenImageDiT(QwenImageConfig.read(config)))
        self.vae = self.add("vae", "vae", parts.wan_vae)
        self.text_encoder = self.add("text_encoder", "text_encoder", parts.language_model())
        self.tokenizer = parts.load_tokenizer(checkpoint)
        dit, channels, text = self.dit.outline, self.vae.outline.config.z_dim, self.text_encoder.outline.config
        self.require_fit(latent=(dit.channels, 4 * channels), text=(dit.text_width, text.hidden_size))
        self.set_sizes(channels)
        self.choose_model(DEFAULTS, "Qwen-Image")

    def settled(self, options: SamplingOptions, given: Collection[str]) -> SamplingOptions:
        return self.with_synonym(options, given, "true_cfg_scale")

    def encode(self, prompt: str) -> Tensor:
        limit = PREAMBLE_TOKENS + TEXT_ROWS
        ids, mask = parts.tokenized(self.tokenizer, TEMPLATE.format(prompt), limit, self.device, self.model_id)
        states = self.recalled(prompt, lambda: parts.hidden_states(self.use(self.text_encoder)[0], ids, mask))
        return states[:, PREAMBLE_TOKENS:].to(self.dit.dtype)

    def text(self, encoded: Tensor, options: SamplingOptions) -> JointText:
        return JointText(encoded)

    def combine(self, towards: Tensor, away: Tensor, options: SamplingOptions) -> Tensor:
        """Each token keeps the length that the prompt's own prediction has."""
        own, guided = (torch.pixel_unshuffle(x, 2) for x in (towards, super().combine(towards, away, options)))
        return torch.pixel_shuffle(guided * (own.norm(dim=1, keepdim=True) / guided.norm(dim=1, keepdim=True)), 2)

    def vae_input(self, latents: Tensor) -> Tensor:
        mean, std = parts.channel_statistics(self.vae.outline, latents)
        return latents * std + mean
