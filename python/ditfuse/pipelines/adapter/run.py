"""One request in flight on a diffusers pipeline. Each output is one call of a pipeline object of its own."""

import contextlib
import functools
import json
import time
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._version import __version__
from ...errors import InputError, RunError, first_line, is_out_of_memory, note
from ...options import SamplingOptions
from ...runtime.device import DTYPES
from ...runtime.output import Output
from ...runtime.request import Request
from ...runtime.run import Callbacks, check_finite, noise_digest
from ...runtime.trace import Trace
from . import results, sizes
from .arguments import Call
from .engine import precision_of
from .messages import warnings_to
from .steps import Steps

if TYPE_CHECKING:
    from .runner import DiffusersRunner

_RECORDED = """revision dit_precision text_encoder_quantization quantization_ignored_layers kernel_backend
    attention_backend vae_tiling"""


class DiffusersRun:
    def __init__(self, runner: "DiffusersRunner", request: Request, callbacks: Callbacks) -> None:
        self.chunks = self._chunks()
        self._runner = runner
        self._model = runner.family
        self._request = request
        self._call: Call = request.call
        self._callbacks = callbacks
        self._loras = runner.loras
        self._modes = contextlib.ExitStack()

    def adopt_loras(self) -> None:
        self._loras = self._runner.loras
        if self._done < self._total:
            self._lora_changes.append({"step": self._done, "loras": self._listed_loras()})

    def close(self) -> None:
        self.chunks.close()

    def _chunks(self) -> Generator[Output, None, None]:
        request = self._request
        each = request.options.num_outputs_per_prompt
        self._trace = Trace(request.trace, 0, 1)
        try:
            for number in range(len(request.prompts) * each):
                output = self._output(request.prompts[number // each], request.options_of(number), number)
                self._trace.stop()
                yield output
        finally:
            self._trace.stop(save=False)

    def _output(self, prompt: str, options: SamplingOptions, number: int) -> Output:
        model = self._model
        call = self._call
        self._done = self._total = 0
        self._latents: Tensor | None = None
        self._lora_changes: list[dict[str, Any]] = []
        self._callers_error: BaseException | None = None
        self._user = object()
        device = model.device if options.generator_device == "cuda" else "cpu"
        ours = {"prompt": prompt, "generator": torch.Generator(device).manual_seed(options.seed), "output_type": "pil"}
        arguments = call.arguments | {name: value for name, value in ours.items() if name in call.task.defaults}
        noise = self._request.noise
        if noise is not None:
            noise = noise[number % len(noise)][None]
            arguments["latents"] = noise.to(model.device, DTYPES[model.engine.dit_precision], copy=True)
        loras = self._listed_loras()
        self._runner.prepare(self._request, None)
        with self._modes, _seeded(model.device, options.seed), self._explaining():
            self._resume()
            parts = call.parts_for_one_output(self._runner.networks.parts)
            pipe = model.blueprint.build(call.task.kind, parts, functools.partial(Steps, self._on_step))
            call.configure(pipe)
            self._timings: dict[str, float] = {}
            self._since = time.perf_counter()
            result = model.blueprint.call(pipe, arguments)
            self._lap("decoding")
        frames = results.frames_of(result, model.model_id)
        audio, rate = results.sound_of(result, pipe, model.model_id)
        options = sizes.as_made(model.model_id, options, call.named, frames.shape)
        settings = self._record(prompt, options, noise) | {"loras": loras}
        latents = None if self._latents is None else self._latents.float().cpu()
        return Output(frames, options.fps, audio, rate, latents, options.seed, self._timings, settings, number)

    def _resume(self) -> None:
        """Another request may have used the networks meanwhile."""
        self._modes.enter_context(self._runner.working())
        self._runner.networks.switch(self._user, self._loras, self._request.options)

    def _on_step(self, done: int, total: int, latents: Tensor | None) -> None:
        if not self._total:
            self._check_step_count(total)
        self._lap("denoising" if self._total else "text_encoder")
        self._done, self._total, self._latents = done, total, latents
        if latents is not None:
            check_finite(latents, done, total)
        self._trace.on_step(done, total)
        on_step, on_progress = self._callbacks
        if not (on_step or on_progress):
            return
        self._modes.close()  # They must not span the user's code.
        try:
            with torch.no_grad():
                if on_step:  # Some pipelines go on to change their latents in place.
                    on_step(done, total, torch.empty(0) if latents is None else latents.clone())
                if on_progress:
                    on_progress(done, total)
        except BaseException as error:
            self._callers_error = error
            self._modes.enter_context(warnings_to())  # Modular blocks would log it, with a traceback.
            raise
        self._resume()

    def _check_step_count(self, total: int) -> None:
        """Some count the last level of noise as a step, and some have a schedule in their config."""
        options = self._request.options
        if not total and options.strength is not None:
            raise InputError(f"strength (--strength) is {options.strength:g}, which leaves none of the steps to run")
        asked = options.num_inference_steps
        if "num_inference_steps" in self._call.named and options.strength is None and total not in (asked, asked - 1):
            note(f"--num-inference-steps is {asked}, but {self._model.model_id} runs {total} steps")

    def _lap(self, stage: str) -> None:
        if self._model.device.type == "cuda":
            torch.cuda.synchronize(self._model.device)
        now = time.perf_counter()
        self._timings[stage] = self._timings.get(stage, 0.0) + now - self._since
        self._since = now

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (InputError, RunError, Warning):
            raise
        except Exception as error:
            name = self._call.task.kind.__name__
            if error is self._callers_error:
                raise
            if is_out_of_memory(error):
                hint = "try a smaller size, --vae-tiling or --dit-layerwise-offload"
                raise RunError(f"out of memory in {name}; {hint} ({first_line(error)})") from None
            if isinstance(error, ValueError) and not self._total:  # It checks some things only after encoding.
                raise InputError(f"{name} refuses this request: {first_line(error)}") from error
            raise RunError(f"{name} failed: {type(error).__name__}: {first_line(error)}") from error
        finally:
            self._callers_error = None

    def _listed_loras(self) -> list[dict[str, Any]]:
        return [choice._asdict() for choice, _ in self._loras]

    def _record(self, prompt: str, options: SamplingOptions, noise: Tensor | None) -> dict[str, Any]:
        """The settings that every saved file carries."""
        model = self._model
        values = {name: getattr(model.engine, name) for name in _RECORDED.split()}
        values |= {"vae_precision": precision_of(model, "vae"), "device": str(model.device)}
        values |= {"max_sequence_length": model.engine.given_sequence_length, **vars(options)}
        values |= {"num_outputs_per_prompt": None, "lora_changes": self._lora_changes or None}
        values["diffusers_kwargs"] = _describable(options.diffusers_kwargs)
        values["latents_sha256"] = noise_digest(noise)
        origin = {"ditfuse": __version__, "model_path": model.checkpoint.source, "model_id": model.model_id}
        origin |= {"backend": "diffusers", "pipeline": self._call.task.kind.__name__, "prompt": prompt}
        return origin | {name: value for name, value in values.items() if value is not None}


def _describable(value: Any) -> Any:
    """As JSON can hold it, with other objects by their kind."""
    return json.loads(json.dumps(value, default=lambda other: f"<{type(other).__name__}>", skipkeys=True))


@contextlib.contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Some pipelines draw from torch's own generators too."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield
