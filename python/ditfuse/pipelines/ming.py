"""Ming-flash-omni-2.0 text to image: a language model's view of the prompt conditions a Z-Image DiT."""

import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, RunError, first_line
from ..io import conditions as condition_files
from ..io.checkpoint import Checkpoint, Folder
from ..models.ming import ThinkerConfig
from ..models.z_image import Caption
from ..runtime.denoise import Predictor
from ..runtime.family import Conditions
from ..runtime.options import EngineOptions, SamplingOptions
from ..runtime.request import Request
from .ming_encoders import TOKENS_A_PASS, Encoders
from .ming_text import PromptTokenizer
from .picture import picture_defaults
from .z_image import ZImageParts

DEFAULTS = {"Ming-flash-omni-2.0": picture_defaults(30, 2.0)}
# A condition has at most 5 MiB, and making it again reads the thinker's 192 GiB.
REMEMBERED = 32


class MingPipeline(ZImageParts):
    extras = ("condition_path", "save_condition_path")
    engine_extras = ("tokenizer_path",)

    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        super().__init__(checkpoint, engine, device)
        try:
            self.thinker_config = ThinkerConfig.read(checkpoint.config("")["llm_config"])
        except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise InputError(f"llm_config in {checkpoint.folder}/config.json: {first_line(error)}") from None
        # The encoders compare their own widths with this one when they are added.
        self.add_z_image_parts(checkpoint.config("transformer").get("cap_feat_dim", 2560))
        self.choose_model(DEFAULTS, "Ming-flash-omni-2.0")
        self.recent.capacity = REMEMBERED
        if engine.tokenizer_path:
            self.tokenizer = PromptTokenizer(Folder(engine.tokenizer_path), self.thinker_config)

    @functools.cached_property
    def tokenizer(self) -> PromptTokenizer:
        return PromptTokenizer(self.checkpoint, self.thinker_config)

    @functools.cached_property
    def encoders(self) -> Encoders:
        """Added on demand, so that a supplied condition needs none of their files, not even a config."""
        return Encoders(self, self.thinker_config)

    def prepare(self, request: Request | None = None, on_plan: Callable[[str], None] | None = None) -> None:
        if request is None or (request.latents is None and not request.options.condition_path):
            _ = self.tokenizer, self.encoders
        super().prepare(request, on_plan)

    def activation_bytes(self, options: SamplingOptions) -> dict[str, int]:
        # For each token, an fp32 state and about as much again inside a layer.
        return {
            **super().activation_bytes(options),
            "text_encoder": 8 * TOKENS_A_PASS * self.thinker_config.hidden_size,
        }

    def settled(self, options: SamplingOptions, given: Collection[str]) -> SamplingOptions:
        if options.negative_prompt:
            raise InputError(
                f"negative_prompt (--negative-prompt) is not supported by {self.model_id}, "
                "whose guidance steers away from a condition of zeros"
            )
        if options.condition_path and options.save_condition_path:
            raise InputError("--condition-path encodes nothing, so --save-condition-path has nothing to save; give one")
        # Ranks keep the working folder that they started in.
        paths: dict[str, Any] = {
            name: os.path.abspath(os.path.expanduser(path)) for name in self.extras if (path := getattr(options, name))
        }
        return dataclasses.replace(options, **paths)

    def check(self, prompts: Iterable[str], **given: Any) -> Request:
        """With a condition_path, no prompts means all of that file's."""
        request = super().check(prompts, **given)
        if request.options.save_condition_path:
            condition_files.check_destination(Path(request.options.save_condition_path))
        check: Callable[[str], Any]
        if path := request.options.condition_path:
            supplied = self._supplied(path)
            request, check = request._replace(prompts=request.prompts or supplied.prompts), supplied.read
        else:
            check = self.tokenizer.ids
        for prompt in request.prompts:
            check(prompt)
        return request

    def _supplied(self, path: str) -> condition_files.ConditionFile:
        return condition_files.ConditionFile(Path(path), self.dit.outline.config.cap_feat_dim)

    def encode(self, prompt: str) -> Tensor:
        """fp32 [256, width] on the CPU, or [512, width] for a prompt that quotes text to draw."""
        return self.recent.encodings([prompt], self._conditions)[prompt]

    def _conditions(self, prompts: list[str]) -> list[Tensor]:
        conditions = list(self.encoders.conditions({prompt: self.tokenizer.ids(prompt) for prompt in prompts}))
        if not all(condition.isfinite().all() for condition in conditions):
            raise RunError(
                "a prompt's condition is not finite: a weight is damaged, or --text-encoder-precisions is too narrow"
            )
        return conditions

    def encode_all(self, prompts: list[str], options: SamplingOptions) -> list[Tensor]:
        # The only empty one is the negative prompt, whose zeros take their shape from each prompt's rows.
        texts = list(dict.fromkeys(filter(None, prompts)))
        if options.condition_path:
            found = dict(zip(texts, map(self._supplied(options.condition_path).read, texts), strict=True))
        else:
            found = self.recent.encodings(texts, self._conditions)
        if options.save_condition_path and found:
            condition_files.save(Path(options.save_condition_path), found, self.checkpoint.source)
        return [found[prompt] if prompt else torch.zeros(0) for prompt in prompts]

    def text(self, encoded: Tensor, options: SamplingOptions) -> Caption:
        return Caption((1000 * torch.nn.functional.normalize(encoded[None], dim=-1)).to(self.dit.dtype))

    def scheduler(self, options: SamplingOptions) -> Any:
        """Its steps run from 1 right down to 0."""
        scheduler = super().scheduler(options)
        with np.errstate(divide="ignore"):
            sigmas = np.linspace(1.0, 0.0, options.num_inference_steps)
            scheduler.set_timesteps(sigmas=sigmas, mu=self.shift(options), device="cpu")
        scheduler.set_begin_index(0)
        return scheduler

    def predictor(self, conditions: Conditions, options: SamplingOptions) -> Predictor:
        if conditions.negative is not None:
            conditions = conditions._replace(negative=torch.zeros_like(conditions.positive))
        predict = super().predictor(conditions, options)
        # The step that starts at 0 has no length, so it needs no prediction.
        return lambda latents, timestep: predict(latents, timestep) if timestep else torch.zeros_like(latents)
