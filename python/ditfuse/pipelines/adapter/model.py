"""A diffusers pipeline's facts, told from its arguments and its configs without its weights."""

import contextlib
import re
from collections.abc import Collection
from typing import Any

import torch

from ...errors import InputError
from ...io.checkpoint import Checkpoint
from ...options import EngineOptions, FamilyOptions, SamplingOptions, option_names
from ...runtime.request import SizeRules
from . import sizes
from .arguments import GUIDER_OPTIONS, argument_for
from .blueprints import Task, blueprint_of
from .messages import warnings_to
from .parts import parts_of
from .rehearsal import Rehearsal

_PICTURES: list[dict[str, Any]] = [{}, {"image": True}, {"image": True, "last_image": True}]
_PICTURES += [{"image": True, "mask_image": True}]
# A list of images is references for these. Others take it as a batch, and would make an output of each.
_TAKES_REFERENCES = re.compile("Flux2|Flux3|EditPlus|QwenImage21|ZImageOmni|BriaFibo2|GlmImage|H3Image|PImage")
_MOST_REFERENCES = 16
_USUAL_FPS = 24


class DiffusersModel:
    is_causal = False
    own_options: Collection[str]

    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self.engine = engine
        self.device = device
        with warnings_to():
            self.blueprint = blueprint_of(checkpoint)
            self.parts = parts_of(checkpoint, self.blueprint.index, self.blueprint.part_names)
            self.model_id: str = self.blueprint.kind.__name__.removesuffix("Pipeline").removesuffix("Modular")
            tasks = self._tasks()
        self.usual_task = tasks[0]
        self.usual_parts = [name for name in self.parts if any(name in task.parts for task in tasks)]
        self.arguments = {name: default for task in reversed(tasks) for name, default in task.defaults.items()}
        if "prompt" not in self.arguments or not self.blueprint.makes_pixels or "layers" in self.arguments:
            raise InputError(f"{checkpoint.source} is a {self.model_id}, which makes no picture or video from a prompt")
        self.rehearsal = Rehearsal(self.blueprint, self.parts)
        self.empty = self.rehearsal.pipeline(self.usual_task._replace(parts=self.usual_parts))
        self.fixed_fps: int | None = getattr(self.empty, "fps", None)
        mapped = [name for name in option_names(FamilyOptions) if argument_for(name, self.arguments)]
        self.own_options = (*mapped, "diffusers_kwargs")
        self.needs_image = self.usual_task.needs_image
        self.needs_mask = "mask_image" in self.usual_task.required
        self.max_images = _MOST_REFERENCES if _TAKES_REFERENCES.search(self.model_id) else 1
        self.defaults, self.size_rules = self._defaults()

    def scheduler(self, options: SamplingOptions) -> Any:
        return getattr(self.empty, "scheduler", None)

    def _tasks(self) -> list[Task]:
        """Those that our options can ask for, the simplest first."""
        tasks = []
        for pictures in _PICTURES:
            with contextlib.suppress(ValueError):  # Modular blocks may rule a choice out.
                task = self.blueprint.task({"prompt": True, **pictures})
                if pictures.keys() <= task.defaults.keys():
                    tasks.append(task)
        if not tasks:
            raise InputError(f"{self.checkpoint.source} is a {self.model_id}, which cannot start from a prompt")
        return tasks

    def _defaults(self) -> tuple[SamplingOptions, SizeRules]:
        values = self.own_values(self.usual_task)
        with contextlib.suppress(InputError):  # It may need a picture.
            values |= self.rehearsal.run(self.usual_task, {"prompt": "a picture"}).sizes
        rules = sizes.rules_of(self.empty, self.arguments, self.blueprint.makes_video, values.get("num_frames"))
        values = sizes.guesses(rules) | {"fps": self.fixed_fps or _USUAL_FPS} | values
        for name in ("negative_prompt", "num_inference_steps", "guidance_scale", "flow_shift"):
            values.setdefault(name, None)
        return SamplingOptions(**values), rules

    def own_values(self, task: Task) -> dict[str, Any]:
        """What the pipeline takes for each option that is left open, where it says."""
        guider = getattr(getattr(self.empty, "guider", None), "config", {})
        values: dict[str, Any] = {name: guider.get(name) for name in GUIDER_OPTIONS}
        for name in option_names(SamplingOptions):
            if argument := argument_for(name, task.defaults):
                values[name] = task.defaults[argument]
        if values.get("fps"):
            values["fps"] = round(values["fps"])
        return {name: value for name, value in values.items() if isinstance(value, int | float | str)}
