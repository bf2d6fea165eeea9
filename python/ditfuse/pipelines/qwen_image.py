"""Qwen-Image."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import note
from ..io.checkpoint import Checkpoint
from ..models.mmdit import TEXT_LEN, MMDiTCond
from ..models.qwen_image import QwenImageConfig, QwenImageDiT
from ..options import EngineOptions, SamplingOptions
from ..runtime.family import cfg
from ..runtime.request import Request
from ..runtime.weights import WeightStore
from . import encoders, tokenizing
from .editing import IMAGE_OPTIONS
from .image import ImageFamily, image_defaults

# The one that its authors publish with the model.
NEGATIVE_PROMPT_2512 = (
    "低分辨率，低画质，肢体畸形，手指畸形，画面过饱和，蜡像感，人脸无细节，过度光滑，"  # noqa: RUF001
    "画面具有AI感。构图混乱。文字模糊，扭曲。"  # noqa: RUF001
)
DEFAULTS = {
    "Qwen-Image": image_defaults(50, 4.0, " "),
    "Qwen-Image-2512": image_defaults(50, 4.0, NEGATIVE_PROMPT_2512),
}
# What the model was trained with. The DiT does not see the part before the prompt.
TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
PREAMBLE_TOKENS = 34


class QwenImage(ImageFamily):
    own_options: Collection[str] = (*IMAGE_OPTIONS, "true_cfg_scale")
    tokenizer_folder = "tokenizer"

    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        super().__init__(checkpoint, engine, device)
        self.dit = self.add("transformer", "dit", lambda config: QwenImageDiT(QwenImageConfig.read(config)))
        self.vae = self.add("vae", "vae", encoders.wan_vae)
        self.text_encoder = self.add("text_encoder", "text_encoder", encoders.language_model())
        self.tokenizer = tokenizing.load_tokenizer(checkpoint, self.tokenizer_folder)
        config = self.dit.model.config
        self.require_fit(text=(config.joint_attention_dim, self.text_encoder.model.config.hidden_size))
        self.set_sizes(2, config.in_channels)
        self.choose_release()

    def choose_release(self) -> None:
        """The two have the same configs."""
        is_2512 = self.checkpoint.source == "Qwen/Qwen-Image-2512"
        self.choose_model(DEFAULTS, "Qwen-Image-2512" if is_2512 else "Qwen-Image")
        if self.dit.model.config.zero_cond_t:
            note(
                f"the transformer is Qwen-Image-Edit-2511's, and is run as {self.model_id}, which takes no references; "
                "to edit, give --model-path the folder of that release"
            )

    def resolve(self, request: Request, given: Collection[str]) -> Request:
        if request.options.guidance_scale == 1:  # The model cards give that beside true_cfg_scale, to no effect.
            given = [name for name in given if name != "guidance_scale"]
        return self.with_synonym(super().resolve(request, given), given, "true_cfg_scale")

    def tokenize(self, prompt: str) -> tokenizing.Tokens:
        return tokenizing.tokenize(self.tokenizer, TEMPLATE.format(prompt), PREAMBLE_TOKENS + TEXT_LEN, self.model_id)

    def encode(self, weights: WeightStore, tokens: Sequence[tokenizing.Tokens]) -> Iterator[Tensor]:
        (model,) = weights.use(self.text_encoder)
        for text in tokens:
            yield encoders.hidden_states(model, text.inputs(self.device))[:, PREAMBLE_TOKENS:].to(self.dit.dtype)

    def cond(self, text: Tensor, image: Any, options: SamplingOptions) -> MMDiTCond:
        return MMDiTCond(text, references=image or ())

    def guide(self, cond: Tensor, uncond: Tensor, scale: float, options: SamplingOptions) -> Tensor:
        """Each token keeps the length that the prompt's own prediction has."""
        own = torch.pixel_unshuffle(cond, 2)
        guided = torch.pixel_unshuffle(cfg(cond, uncond, scale), 2)
        return torch.pixel_shuffle(guided * (own.norm(dim=1, keepdim=True) / guided.norm(dim=1, keepdim=True)), 2)
