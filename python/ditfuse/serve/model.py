"""The model as clients see it: its name, what it takes, and the limits. It never shows a path."""

import time
from typing import Any

from ..options import CommonOptions, option_names
from ..runtime.pipeline import Pipeline
from .defaults import Defaults
from .errors import ApiError
from .options import ServeOptions
from .schemas import APPROXIMATE, SETTINGS


class ServedModel:
    def __init__(self, pipeline: Pipeline, options: ServeOptions) -> None:
        self._pipeline = pipeline
        self._started = time.time()
        self.defaults = Defaults(pipeline, options)
        self.name = options.served_model_name or pipeline.model_id
        family = pipeline.family
        usual = pipeline.defaults
        self.kind = "image" if usual.num_frames == 1 else "video"
        self.max_images = family.max_images if "image_path" in family.own_options else 0
        self.needs_image = family.needs_image
        self.limits = {
            "prompt_chars": options.max_prompt_chars,
            "pixels": options.max_pixels or max(2048 * 2048, usual.width * usual.height),
            "frames": options.max_frames or max(241, usual.num_frames),
            "steps": options.max_steps,
            "outputs": options.max_outputs,
            "image_pixels": options.max_image_pixels,
            "body_bytes": options.max_body_mib << 20,
        }

    def check_name(self, name: str) -> None:
        ours = self.name, self._pipeline.model_id, self._pipeline.family.checkpoint.source
        if name.lower() not in map(str.lower, ours):
            raise ApiError(404, "model_not_found", f"this server runs {self.name}, not {name[:60]!r}", "model")

    def tasks(self) -> list[str]:
        """In SGLang's words, the widest first."""
        result = self.kind[0].upper()
        if self.needs_image:
            return [f"I2{result}"]
        return [f"TI2{result}", f"T2{result}", f"I2{result}"] if self.max_images else [f"T2{result}"]

    def summary(self) -> dict[str, Any]:
        """What SGLang tells of a model."""
        family = self._pipeline.family
        return {
            "model_path": self.name,
            "num_gpus": self._pipeline.degrees.world,
            "task_type": self.tasks()[0],
            "supported_task_types": self.tasks(),
            "dit_precision": family.engine.dit_precision,
            "vae_precision": family.engine.vae_precision,
            "pipeline_name": family.checkpoint.index.get("_class_name"),
            "pipeline_class": family.checkpoint.index.get("_class_name"),
        }

    def card(self) -> dict[str, Any]:
        """OpenAI's Model, with SGLang's summary and what a client needs to build a form."""
        family = self._pipeline.family
        own = family.own_options
        return {
            "id": self.name,
            "object": "model",
            "created": int(self._started),
            "owned_by": "ditfuse",
            "root": self.name,
            **self.summary(),
            "started": self._started,
            "makes": self.kind,
            "takes_image": self.max_images > 0,
            "max_images": self.max_images,
            "needs_image": self.needs_image,
            "takes_mask": "mask_path" in own,
            "takes_strength": "strength" in own,
            "takes_last_frame": "last_image_path" in own,
            "takes_shots": "shot_prompts" in own,
            "defaults": self._defaults(),
            "size_rules": {name: {"first": first, "step": step} for name, (first, step) in family.size_rules.items()},
            "limits": self.limits,
        }

    def _defaults(self) -> dict[str, Any]:
        """The common sampling fields and this model's own. None leaves the choice to the model."""
        family = self._pipeline.family
        taken = {*option_names(CommonOptions), *APPROXIMATE, *family.own_options}
        values = vars(self._pipeline.defaults) | self.defaults.shown
        values |= {name: getattr(family.engine, name) for name in APPROXIMATE}
        return {name: values[name] for name in SETTINGS[self.kind] if name in taken}
