"""The operator's sampling settings, for requests that do not choose their own."""

from collections.abc import Mapping
from typing import Any

from ..options import option_names
from ..runtime.pipeline import Pipeline
from ..runtime.warmup import PROMPT, stand_in_images
from .options import RequestDefaults, ServeOptions

# A request that gives any of these has chosen in other words.
_RIVALS = {
    "flow_shift": {"dmd_denoising_steps"},
    "embedded_cfg_scale": {"guidance_scale"},
    "dmd_denoising_steps": {"flow_shift", "scheduler", "sigmas"},
}
_IMPLIED = ("num_inference_steps", "guidance_scale", "guidance_scale_2")


class Defaults:
    def __init__(self, pipeline: Pipeline, options: ServeOptions) -> None:
        """Raises InputError if the model cannot take them."""
        names = option_names(RequestDefaults)
        chosen = {name: value for name in names if (value := getattr(options, name)) is not None}
        self._values = {**chosen, "seed": options.default_seed}
        self.shown = dict(self._values)  # with what follows from them
        if chosen:
            usual = pipeline.check([PROMPT], **stand_in_images(pipeline), **chosen).options
            self.shown |= {name: getattr(usual, name) for name in (*names, *_IMPLIED)}

    def filled(self, given: Mapping[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in self._values.items() if not given.keys() & _RIVALS.get(name, ())}
        return {**kept, **given}
