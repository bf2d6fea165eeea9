"""A diffusers pipeline's loaded parts: patched, quantised, placed, and switched over to each request's settings."""

from collections.abc import Callable, Collection
from types import SimpleNamespace

import diffusers
import transformers
from huggingface_hub.utils import are_progress_bars_disabled

from ...errors import note
from ...options import SamplingOptions
from ...patching import patch, quantize
from ...runtime.device import DTYPES
from ...runtime.loras import Selection
from . import placement, step_cache
from .engine import is_denoiser, precision_of, quantization_of
from .loras import Adapters
from .messages import refusing, warnings_to
from .model import DiffusersModel


class Networks:
    def __init__(self, model: DiffusersModel, names: Collection[str], on_plan: Callable[[str], None] | None) -> None:
        engine = model.engine
        files = {name: model.parts[name].fetch() for name in names}
        if are_progress_bars_disabled():
            diffusers.logging.disable_progress_bar()
            transformers.logging.disable_progress_bar()
        with warnings_to():
            self.parts = {
                name: model.parts[name].load(DTYPES[precision_of(model, name)], files[name]) for name in names
            }
            self.adapters = Adapters(model.blueprint.build(model.usual_task.kind, self.parts))
        networks = {name: part for name, part in self.parts.items() if model.parts[name].is_network}
        for name in networks:
            if method := quantization_of(engine, name):
                self._quantize(name, method, engine.quantization_ignored_layers or ())
        if engine.vae_tiling:
            with refusing(f"vae_tiling (--vae-tiling) is not supported by {model.model_id}'s VAE"):
                networks["vae"].enable_tiling()
        self._patched = SimpleNamespace(**{n: networks[n] for n in networks if is_denoiser(n) or n == "vae"})
        self._attention_precision: str | None = None
        if vars(self._patched):
            patch(self._patched)
        mode = placement.choose(engine, networks, model.device)
        self.plan = f"{model.device}: {mode}"
        if on_plan:
            on_plan(self.plan)
        with warnings_to():
            placement.place(mode, networks, model.device, engine.pin_cpu_memory)
        self.user: object = None  # whose settings they have

    def switch(self, user: object, loras: Selection, options: SamplingOptions) -> None:
        self.adapters.activate(loras)
        if self.user is user:
            return
        if options.attention_precision != self._attention_precision:
            patch(self._patched, attention_precision=options.attention_precision or "off")
            self._attention_precision = options.attention_precision
        step_cache.switch(self.parts.get("transformer"), options.step_cache)
        self.user = user

    def _quantize(self, name: str, method: str, ignored: Collection[str]) -> None:
        network = self.parts[name]
        paths = [path for path, module in network.named_modules() if hasattr(module, "in_features")]
        own = [path for path in paths if any(part in f"{name}.{path}" for part in ignored)]
        if not quantize(network, method, ignored_layers=own).quantized:
            note(f"no layer of the {name} could be quantised")
