"""Qwen-Image-Edit, 2509 and 2511. The language model sees each reference, and the DiT attends to its latents."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ..errors import InputError, note
from ..io.checkpoint import Checkpoint, Part
from ..io.tensors import read_headers
from ..models.layers import grid_positions
from ..options import EngineOptions
from ..runtime.request import Request
from ..runtime.weights import WeightStore
from . import encoders, tokenizing
from .editing import MOST_REFERENCES, REFERENCE_OPTIONS
from .image import image_defaults
from .image_sizes import USUAL_AREA, Size, at_area, resized
from .qwen_image import QwenImage

FIRST = "Qwen-Image-Edit"
DEFAULTS = {
    FIRST: image_defaults(50, 4.0, " "),
    "Qwen-Image-Edit-2509": image_defaults(40, 4.0, " "),
    "Qwen-Image-Edit-2511": image_defaults(40, 4.0, " "),
}
# What the models were trained with. The DiT does not see it.
PREAMBLE = (
    "<|im_start|>system\nDescribe the key features of the input image (color, shape, size, texture, objects, "
    "background), then explain how the user's text instruction should alter or modify the image. Generate a new image "
    "that meets the user's requirements while maintaining consistency with the original input where appropriate."
    "<|im_end|>\n<|im_start|>user\n"
)
PREAMBLE_TOKENS = 64
IMAGE_TOKEN = "<|image_pad|>"
PROMPT_TOKENS = 1024
GLANCE_AREA = 384 * 384  # The later releases' language model sees each image at this size.
TRAINED_REFERENCES = 3


class View(NamedTuple):
    """An image as the language model is given it. Equal pixels are equal keys of the prompt cache."""

    size: Size
    pixels: bytes


class Seen(NamedTuple):
    features: Tensor  # [rows x columns, width]
    rows: int
    columns: int


class QwenImageEdit(QwenImage):
    own_options = (*REFERENCE_OPTIONS, "true_cfg_scale")
    needs_image = True
    tokenizer_folder = "processor"

    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        super().__init__(checkpoint, engine, device)
        self.vision = self.add("image_encoder", "image_encoder", encoders.qwen_vision_tower, self._vision_part())
        self._processor = encoders.load_image_processor(checkpoint, "processor", "Qwen2VLImageProcessor")
        self._image_token = self.tokenizer.backend.token_to_id(IMAGE_TOKEN)
        if self._image_token is None:
            raise InputError(f"the tokenizer in {self.tokenizer.folder} has no {IMAGE_TOKEN}")
        self.max_images = 1 if self.model_id == FIRST else MOST_REFERENCES

    def choose_release(self) -> None:
        is_2511 = self.dit.model.config.zero_cond_t
        is_plus = "Plus" in self.checkpoint.index["_class_name"]
        self.choose_model(DEFAULTS, f"{FIRST}-2511" if is_2511 else f"{FIRST}-2509" if is_plus else FIRST)
        if is_2511 != self.model_id.endswith("2511"):
            raise InputError(
                f"model_id (--model-id) is {self.model_id}, but zero_cond_t, which marks 2511's transformer, is "
                f"{str(is_2511).lower()}; give --model-path the folder of that release"
            )

    def _vision_part(self) -> Part:
        """It shares the language model's files, except for llama.cpp's."""
        if self.engine.image_encoder_path:
            return self.checkpoint.part("text_encoder", self.engine.image_encoder_path)
        part = self.text_encoder.part
        if part.replaces and not any("visual." in key for key in read_headers(part.files())):
            note(f"{part.label} has no vision tower, so that is read from {self.checkpoint.source}")
            return self.checkpoint.part("text_encoder")
        return part

    def resolve(self, request: Request, given: Collection[str]) -> Request:
        if len(request.images) > TRAINED_REFERENCES:
            note(f"{self.model_id} works best with up to {TRAINED_REFERENCES} images")
        return super().resolve(request, given)

    def reference_size(self, size: Size, area: int | None) -> Size:
        return at_area(size, area or USUAL_AREA)

    def main_image(self, request: Request) -> Image.Image:
        return request.images[-1 if request.options.strength is None else 0]

    def _view_sizes(self, request: Request) -> list[Size]:
        area = request.options.reference_area or USUAL_AREA
        area = area if self.model_id == FIRST else min(area, GLANCE_AREA)
        return [at_area(image.size, area) for image in request.images]

    def _view_tokens(self, size: Size) -> int:
        patches = self._processor.get_number_of_image_patches(size[1], size[0], {})
        return patches // self._processor.merge_size**2

    def extra_tokens(self, request: Request) -> int:
        return super().extra_tokens(request) + sum(map(self._view_tokens, self._view_sizes(request)))

    def text_bytes(self, request: Request | None) -> int:
        seen = sum(map(self._view_tokens, self._view_sizes(request))) if request else 0
        return super().text_bytes(request) * (2 + math.ceil(seen / 512))

    def tokenize_all(
        self, prompts: Sequence[str], request: Request
    ) -> list[tuple[tokenizing.Tokens, tuple[View, ...]]]:
        sizes = self._view_sizes(request)
        views = tuple(
            View(size, resized(image, size).tobytes()) for image, size in zip(request.images, sizes, strict=True)
        )
        opening = PREAMBLE
        for number, size in enumerate(sizes, 1):
            opening += "" if self.model_id == FIRST else f"Picture {number}: "
            opening += f"<|vision_start|>{IMAGE_TOKEN * self._view_tokens(size)}<|vision_end|>"
        limit = len(self.tokenizer.backend.encode(opening)) + PROMPT_TOKENS
        texts = [f"{opening}{prompt}<|im_end|>\n<|im_start|>assistant\n" for prompt in prompts]
        return [(tokenizing.tokenize(self.tokenizer, text, limit, self.model_id), views) for text in texts]

    def encode(self, weights: WeightStore, tokens: Sequence[Any]) -> Iterator[Tensor]:
        """They are one request's, and so share their images."""
        (tower,) = weights.use(self.vision)
        images = [self._see(tower, view) for view in tokens[0][1]]
        (model,) = weights.use(self.text_encoder)
        for text, _ in tokens:
            inputs = text.inputs(self.device)
            embedded = model.embed_tokens(inputs.pop("input_ids"))
            positions = grid_positions(range(len(text.ids))).long().repeat(1, 3)
            end = 0
            for features, rows, columns in images:
                start = text.ids.index(self._image_token, end)
                end = start + len(features)
                embedded[0, start:end] = features
                # M-RoPE: an image's tokens have a row and a column, and the text goes on from the largest.
                positions[start:end] = positions[start] + grid_positions([0], range(rows), range(columns)).long()
                positions[end:] -= len(features) - max(rows, columns)
            inputs |= {"inputs_embeds": embedded, "position_ids": positions.T[:, None].to(self.device)}
            yield encoders.hidden_states(model, inputs)[:, PREAMBLE_TOKENS:].to(self.dit.dtype)

    def _see(self, tower: torch.nn.Module, view: View) -> Seen:
        patches = self._processor(images=[Image.frombytes("RGB", *view)], return_tensors="pt").to(self.device)
        features = tower(patches.pixel_values, grid_thw=patches.image_grid_thw).pooler_output
        return Seen(features, *(patches.image_grid_thw[0, 1:] // self._processor.merge_size).tolist())
