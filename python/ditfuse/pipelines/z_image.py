"""Z-Image and Z-Image-Turbo."""

from typing import Any

import torch
from torch import Tensor

from ..io.checkpoint import Checkpoint
from ..models.z_image import Caption, ZImageConfig, ZImageDiT
from ..runtime.options import EngineOptions, SamplingOptions
from . import parts
from .picture import PicturePipeline, picture_defaults

DEFAULTS = {"Z-Image-Turbo": picture_defaults(9, 0.0), "Z-Image": picture_defaults(50, 5.0, cfg_normalization=1.0)}
TEXT_ROWS = 512


def build_dit(config: dict[str, Any]) -> ZImageDiT:
    return ZImageDiT(ZImageConfig.read(config))


class ZImageParts(PicturePipeline):
    """The DiT, the VAE and the guidance, for any source of captions."""

    def add_z_image_parts(self, caption_width: int) -> None:
        self.dit, self.vae = self.add("transformer", "dit", build_dit), self.add("vae", "vae", parts.picture_vae)
        dit, channels = self.dit.outline.config, self.vae.outline.config.latent_channels
        self.require_fit(latent=(dit.in_channels, channels), text=(dit.cap_feat_dim, caption_width))
        self.set_sizes(channels)

    def text(self, encoded: Tensor, options: SamplingOptions) -> Caption:
        return Caption(encoded)

    def combine(self, towards: Tensor, away: Tensor, options: SamplingOptions) -> Tensor:
        """Its scale counts from the prompt's prediction, so 0 is off."""
        guided = towards + options.guidance_scale * (towards - away)
        if not options.cfg_normalization:
            return guided
        return guided * (options.cfg_normalization * towards.norm() / guided.norm()).clamp(max=1)


class ZImagePipeline(ZImageParts):
    extras = ("cfg_normalization",)

    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        super().__init__(checkpoint, engine, device)
        self.text_encoder = self.add("text_encoder", "text_encoder", parts.language_model(last_layer=-2))
        self.tokenizer = parts.load_tokenizer(checkpoint, chats=True)
        self.add_z_image_parts(self.text_encoder.outline.config.hidden_size)
        # The two releases differ only in their shift.
        self.choose_model(DEFAULTS, "Z-Image" if self.scheduler_config.get("shift") == 6 else "Z-Image-Turbo")

    def is_guided(self, options: SamplingOptions) -> bool:
        return options.guidance_scale > 0

    def encode(self, prompt: str) -> Tensor:
        """The reference drops its padding's rows, and a causal encoder's others do not depend on them."""
        text = parts.chat(self.tokenizer, prompt, thinking=True)
        ids, mask = parts.tokenized(self.tokenizer, text, TEXT_ROWS, self.device, self.model_id)
        return self.recalled(
            prompt, lambda: parts.hidden_states(self.use(self.text_encoder)[0], ids, mask).to(self.dit.dtype)
        )
