"""Ming-flash-omni-2.0 text to image: a language model's view of the prompt conditions a Z-Image DiT."""

import dataclasses
import functools
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, RunError, first_line
from ..io import conditions as condition_files
from ..io.checkpoint import Checkpoint
from ..models.ming_thinker import QUERIES, ThinkerConfig
from ..options import EngineOptions, SamplingOptions
from ..runtime.component import ComponentSpec
from ..runtime.device import check_fits_in_ram
from ..runtime.family import Encode, Sampler, Stage
from ..runtime.request import Request
from ..runtime.weights import WeightStore
from . import encoders, z_image
from .editing import IMAGE_OPTIONS
from .image import ImageFamily, image_defaults
from .ming_encoders import TOKENS_A_PASS, Encoders
from .ming_text import MingTokens, PromptTokenizer, glyph_text

DEFAULTS = {"Ming-flash-omni-2.0": image_defaults(30, 2.0)}
_CONDITION_FILES = "condition_path", "save_condition_path"


class Ming(ImageFamily):
    own_options = (*IMAGE_OPTIONS, *_CONDITION_FILES)
    usual_masked_strength = 1.0
    own_engine_options = ("tokenizer_path",)
    quantizes_text_encoder = False
    remembered_prompts = 32  # A condition has at most 5 MiB, and making it again reads the thinker's 192 GiB.

    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        super().__init__(checkpoint, engine, device)
        try:
            self.thinker_config = ThinkerConfig.read(checkpoint.config("")["llm_config"])
        except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise InputError(f"llm_config in {checkpoint.folder}/config.json: {first_line(error)}") from None
        self.dit = self.add("transformer", "dit", z_image.build_dit)
        self.vae = self.add("vae", "vae", encoders.image_vae)
        self.set_sizes(2, 4 * self.dit.model.config.in_channels)
        self.choose_model(DEFAULTS, "Ming-flash-omni-2.0")
        if engine.tokenizer_path:
            self.tokenizer = PromptTokenizer(Checkpoint(engine.tokenizer_path), self.thinker_config)

    @functools.cached_property
    def tokenizer(self) -> PromptTokenizer:
        return PromptTokenizer(self.checkpoint, self.thinker_config)

    @functools.cached_property
    def encoders(self) -> Encoders:
        return Encoders(self, self.thinker_config)

    def components_for(self, request: Request | None) -> list[ComponentSpec]:
        """The encoders are declared on demand, so that a supplied condition needs none of their files."""
        if _encodes(request):
            _ = self.tokenizer, self.encoders
        return super().components_for(request)

    def resolve(self, request: Request, given: Collection[str]) -> Request:
        """With a condition_path, no prompts means all of that file's."""
        request = super().resolve(request, given)
        options = request.options
        if options.negative_prompt:
            raise InputError(
                f"negative_prompt (--negative-prompt) is not supported by {self.model_id}, "
                "whose guidance steers away from a condition of zeros"
            )
        if options.condition_path and options.save_condition_path:
            raise InputError("--condition-path encodes nothing, so --save-condition-path has nothing to save; give one")
        given_paths = {name: getattr(options, name) for name in _CONDITION_FILES if getattr(options, name)}
        paths: dict[str, Any] = {name: os.path.abspath(os.path.expanduser(path)) for name, path in given_paths.items()}
        options = dataclasses.replace(options, **paths)
        if options.save_condition_path:
            condition_files.check_destination(Path(options.save_condition_path))
            # They are held, and then serialised, all together.
            needed = 2 * len(set(request.prompts)) * QUERIES * self.dit.model.config.cap_feat_dim * 4
            check_fits_in_ram(needed, "the conditions", "save fewer in each file")
        supplied = self._supplied(options.condition_path) if options.condition_path else None
        prompts = request.prompts or (supplied.prompts if supplied else [])
        for prompt in prompts:
            supplied.read(prompt) if supplied else self.tokenizer.ids(prompt)
        return request._replace(prompts=prompts, options=options)

    def _supplied(self, path: str) -> condition_files.ConditionFile:
        return condition_files.ConditionFile(Path(path), self.dit.model.config.cap_feat_dim)

    def tokenize(self, prompt: str) -> MingTokens:
        return MingTokens(tuple(self.tokenizer.ids(prompt)), self.encoders.glyph_ids(glyph_text(prompt)))

    def encode(self, weights: WeightStore, tokens: Sequence[MingTokens]) -> list[Tensor]:
        """fp32 [256, width], or [512, width] for a prompt that quotes text to draw."""
        conditions = self.encoders.conditions(weights, tokens)
        if not all(condition.isfinite().all() for condition in conditions):
            raise RunError(
                "a prompt's condition is not finite: a weight is damaged, or --text-encoder-precisions is too narrow"
            )
        return conditions

    def prompts_at_once(self, request: Request) -> int:
        return max(len(request.prompts) if request.options.save_condition_path else 0, super().prompts_at_once(request))

    def encode_texts(self, encode: Encode, prompts: list[str], options: SamplingOptions) -> dict[str, Any]:
        if options.condition_path:
            supplied = self._supplied(options.condition_path)
            return {prompt: supplied.read(prompt) for prompt in prompts}
        conditions = encode(prompts)
        if options.save_condition_path:
            condition_files.save(Path(options.save_condition_path), conditions, self.checkpoint.source)
        return conditions

    def text_bytes(self, request: Request | None) -> int:
        """For each token, an fp32 state and more inside a layer. No prompt has more tokens than bytes."""
        if request is None or not _encodes(request):
            return 0
        lengths = [len(prompt.encode()) + 2 * QUERIES for prompt in request.prompts[:TOKENS_A_PASS]]
        longest = min(max(lengths, default=0), self.thinker_config.max_position_embeddings)
        return (10 * min(sum(lengths), TOKENS_A_PASS) + 32 * longest) * self.thinker_config.hidden_size

    def sigmas(self, options: SamplingOptions) -> np.ndarray:
        """Its steps run from 1 right down to 0, where only Euler's can start."""
        if options.scheduler in (None, "euler"):
            return np.linspace(1.0, 0.0, options.num_inference_steps)
        return super().sigmas(options)

    def stage(self, timestep: float, options: SamplingOptions) -> Stage:
        """The step that starts at 0 has no length, so it needs no prediction."""
        return super().stage(timestep, options) if timestep else Stage(())

    def conds(self, sampler: Sampler, references: Sequence[Tensor] = ()) -> list[Tensor]:
        caption = (1000 * torch.nn.functional.normalize(sampler.text(sampler.prompt)[None], dim=-1)).to(self.dit.dtype)
        return [caption, torch.zeros_like(caption)]

    def guide(self, cond: Tensor, uncond: Tensor, scale: float, options: SamplingOptions) -> Tensor:
        return z_image.guide(cond, uncond, scale, None)


def _encodes(request: Request | None) -> bool:
    return request is None or not (request.saved or request.options.condition_path)
