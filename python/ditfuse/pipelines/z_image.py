"""Z-Image and Z-Image-Turbo."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..io.checkpoint import Checkpoint
from ..models.z_image import TEXT_LEN, ZImageConfig, ZImageDiT
from ..options import EngineOptions, SamplingOptions
from ..runtime.schedulers import fixed_shift
from ..runtime.weights import WeightStore
from . import encoders, tokenizing
from .editing import IMAGE_OPTIONS
from .image import ImageFamily, image_defaults

DEFAULTS = {"Z-Image-Turbo": image_defaults(9, 0.0), "Z-Image": image_defaults(50, 5.0, cfg_normalization=1.0)}
SHIFTS = {"Z-Image-Turbo": 3.0, "Z-Image": 6.0}


def build_dit(config: dict[str, Any]) -> ZImageDiT:
    return ZImageDiT(ZImageConfig.read(config))


def guide(cond: Tensor, uncond: Tensor, scale: float, most_growth: float | None) -> Tensor:
    """The scale counts from the prompt's prediction, so 0 is off."""
    guided = cond + scale * (cond - uncond)
    return guided * (most_growth * cond.norm() / guided.norm()).clamp(max=1) if most_growth else guided


class ZImage(ImageFamily):
    own_options = (*IMAGE_OPTIONS, "cfg_normalization")
    usual_masked_strength = 1.0

    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        super().__init__(checkpoint, engine, device)
        self.dit = self.add("transformer", "dit", build_dit)
        self.vae = self.add("vae", "vae", encoders.image_vae)
        self.text_encoder = self.add("text_encoder", "text_encoder", encoders.language_model(last_layer=-2))
        self.tokenizer = tokenizing.load_tokenizer(checkpoint, chats=True)
        config = self.dit.model.config
        self.require_fit(text=(config.cap_feat_dim, self.text_encoder.model.config.hidden_size))
        self.set_sizes(2, 4 * config.in_channels)
        # The two releases differ only in their shift.
        shift = fixed_shift(self.scheduler_config)
        self.choose_model(DEFAULTS, "Z-Image" if shift == SHIFTS["Z-Image"] else "Z-Image-Turbo")
        if shift in SHIFTS.values():
            self.use_authors_shift(SHIFTS[self.model_id])

    def is_guided(self, options: SamplingOptions) -> bool:
        return options.guidance_scale > 0

    def tokenize(self, prompt: str) -> tokenizing.Tokens:
        """The reference drops its padding's rows, and a causal encoder's others do not depend on them."""
        text = tokenizing.chat(self.tokenizer, prompt, thinking=True)
        return tokenizing.tokenize(self.tokenizer, text, TEXT_LEN, self.model_id)

    def encode(self, weights: WeightStore, tokens: Sequence[tokenizing.Tokens]) -> Iterator[Tensor]:
        (model,) = weights.use(self.text_encoder)
        for text in tokens:
            yield encoders.hidden_states(model, text.inputs(self.device)).to(self.dit.dtype)

    def guide(self, cond: Tensor, uncond: Tensor, scale: float, options: SamplingOptions) -> Tensor:
        return guide(cond, uncond, scale, options.cfg_normalization)
