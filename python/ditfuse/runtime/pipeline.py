"""The runner: checks a request, then takes it through text encoding, denoising and decoding."""

import abc
import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import ops
from .._version import __version__
from ..errors import DitfuseWarning, InputError, RunError, first_line
from ..io.checkpoint import Checkpoint
from . import devices
from .component import Component
from .denoise import Predictor, StepCallback, denoise, make_scheduler
from .options import EngineOptions, SamplingOptions, label, nonblank, parse_value, updated
from .output import Output


class Request(NamedTuple):
    """Prompts and options that have passed every check."""

    prompts: list[str]
    options: SamplingOptions


class Pipeline(abc.ABC):
    """A family supplies the components, the defaults and the four abstract methods. One request runs at a time."""

    text_encoder: Component
    dit: Component
    vae: Component
    model_id: str
    defaults: SamplingOptions
    # For height, width and num_frames: valid values are first, first + step, ...
    size_rules: dict[str, tuple[int, int]]

    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions) -> None:
        self.checkpoint, self.engine = checkpoint, engine
        self.device = devices.choose_device(engine.device)
        self._scheduler_config = checkpoint.config("scheduler", "scheduler_config.json")
        self._closed = False

    @abc.abstractmethod
    def encode(self, prompt: str) -> Any:
        """One prompt's conditioning."""

    @abc.abstractmethod
    def latent_shape(self, options: SamplingOptions) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def predictor(self, positive: Any, negative: Any | None, options: SamplingOptions) -> Predictor:
        """One step's prediction. Whatever it caches lasts as long as it does."""

    @abc.abstractmethod
    def decode(self, latents: Tensor, tiled: bool) -> Tensor:
        """[3, T, H, W] in [-1, 1]."""

    def generate(self, prompt: str, *, on_step: StepCallback | None = None, **options: Any) -> Output:
        """One video or picture. `on_step(done, total, latents)` sees each step, and may raise to stop."""
        return next(self.stream(prompt, on_step=on_step, **options))

    def generate_many(
        self, prompts: Iterable[str], *, on_step: StepCallback | None = None, **options: Any
    ) -> list[Output]:
        """`num_outputs_per_prompt` outputs for each prompt in turn. Each equals `generate` with its own seed."""
        return list(self.run(self.check(prompts, **options), on_step))

    def stream(self, prompt: str, *, on_step: StepCallback | None = None, **options: Any) -> Iterator[Output]:
        """One video, as its frames are made. A model that denoises all frames together yields once."""
        request = self.check([prompt], **options)
        if request.options.num_outputs_per_prompt != 1:
            raise InputError("this makes one output; use generate_many for num_outputs_per_prompt above 1")
        return self.run(request, on_step)

    def check(self, prompts: Iterable[str], **given: Any) -> Request:
        """Raise InputError for anything that would be refused later. Needs no weights."""
        listed = [prompts] if isinstance(prompts, str) else prompts
        checked = [parse_value("prompt", nonblank, prompt) for prompt in listed]
        options = updated(self.defaults, given)
        for name, (first, step) in self.size_rules.items():
            value = getattr(options, name)
            if value < first or (value - first) % step:
                below = value - (value - first) % step
                nearest = " or ".join(str(n) for n in (below, below + step) if n >= first)
                valid = f"{first}, {first + step}, {first + 2 * step}, ..."
                raise InputError(f"{name} ({label(name)}) is {value}; this model takes {valid} (nearest: {nearest})")
        needed, memory = options.num_frames * options.height * options.width * 3, devices.host_memory_bytes()
        if memory and needed > memory:
            raise InputError(
                f"the frames alone need {needed >> 30} GiB, and this machine has {memory >> 30}; ask for fewer"
            )
        make_scheduler(self._scheduler_config, options.num_inference_steps, options.flow_shift, torch.device("cpu"))
        if given.get("negative_prompt") and options.guidance_scale <= 1:
            warnings.warn("the negative prompt has no effect at a guidance scale of 1 or less", DitfuseWarning, 2)
        return Request(checked, options)

    def prepare(self) -> None:
        """Check every file, then load the weights that stay in memory."""
        components = (self.dit, self.vae, self.text_encoder)
        with self._running("loading"):
            # A backend that was named but cannot run here should say so now.
            probe = torch.ones(1, 1, 1, 64, dtype=devices.DTYPES[self.engine.dit_precision], device=self.device)
            ops.attention(*ops.qk_norm(probe, probe, None, None), probe)
            for component in components:
                component.verify()
            for component in components:
                if not component.offloaded or self.device.type != "cpu":
                    component.load()

    def run(self, request: Request, on_step: StepCallback | None = None) -> Iterator[Output]:
        """Yield each output as it is finished."""
        options, timings = request.options, dict[str, float]()
        negatives = [options.negative_prompt] if options.guidance_scale > 1 else []
        # All text comes first, so that the encoder can leave before any sampling.
        with self._running("encoding text"), devices.timed(timings, "text_encoder", self.device):
            try:
                encoded = {text: self.encode(text) for text in dict.fromkeys(request.prompts + negatives)}
            finally:
                self.text_encoder.set_aside()
        negative = encoded[negatives[0]] if negatives else None
        for prompt in request.prompts:
            predict = None
            for seed in range(options.seed, options.seed + options.num_outputs_per_prompt):
                with self._running("denoising"), devices.timed(timings, "denoising", self.device):
                    predict = predict or self.predictor(encoded[prompt], negative, options)
                    steps, shape = options.num_inference_steps, self.latent_shape(options)
                    scheduler = make_scheduler(self._scheduler_config, steps, options.flow_shift, self.device)
                    latents = denoise(predict, scheduler, shape, seed, on_step)
                with self._running("decoding"), devices.timed(timings, "decoding", self.device):
                    frames = self._frames(latents)
                settings = self._settings(prompt, dataclasses.replace(options, seed=seed), scheduler)
                yield Output(frames, options.fps, None, None, latents.cpu(), seed, timings, settings)
                timings = {"text_encoder": 0.0}

    def _decode_in_the_memory_left(self, latents: Tensor) -> Tensor:
        """Sampling is already paid for, so running out of memory costs first time, then exactness."""

        def attempt() -> Tensor | None:
            try:
                return self.decode(latents, self.engine.vae_tiling)
            except (RuntimeError, MemoryError) as error:
                if not devices.is_out_of_memory(error):
                    raise
            return None  # Leaving the handler frees what its traceback held.

        if (video := attempt()) is not None:
            return video
        with self.dit.parked():
            if (video := attempt()) is not None:
                return video.cpu()
            message = "decoding ran out of memory, so it is done in tiles, which changes the pixels slightly"
            warnings.warn(message, DitfuseWarning, 2)
            return self.decode(latents, True).cpu()

    def _frames(self, latents: Tensor) -> np.ndarray:
        video = self._decode_in_the_memory_left(latents)
        if video.isnan().any():
            raise RunError(
                "the VAE turned finite latents into NaN: a weight is damaged, or its precision is too narrow"
            )
        levels = video.float().mul(0.5).add_(0.5).clamp_(0, 1).mul_(255).round_().to(torch.uint8)
        return levels.permute(1, 2, 3, 0).contiguous().cpu().numpy()

    def _settings(self, prompt: str, options: SamplingOptions, scheduler: Any) -> dict[str, Any]:
        sampling = dataclasses.asdict(options)
        del sampling["num_outputs_per_prompt"]
        sampling["flow_shift"] = scheduler.config.get("flow_shift", scheduler.config.get("shift"))
        engine = {**dataclasses.asdict(self.engine), "model_id": self.model_id, "device": str(self.device)}
        return {"ditfuse": __version__, "model_path": self.checkpoint.source, "prompt": prompt, **sampling, **engine}

    @contextlib.contextmanager
    def _running(self, activity: str) -> Iterator[None]:
        if self._closed:
            raise InputError("this pipeline has been closed")
        exact = devices.without_tf32() if self.engine.dit_precision == "fp32" else contextlib.nullcontext()
        # Native attention takes only some head sizes and dtypes, so it must be asked for by itself.
        attention = self.engine.attention_backend or ("auto" if self.engine.kernel_backend in ("cuda", "hip") else None)
        backends = ops.use_backend(self.engine.kernel_backend, attention=attention)
        try:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False), exact, backends:
                yield
        except (RuntimeError, MemoryError) as error:
            if not devices.is_out_of_memory(error):
                raise
            raise RunError(f"out of memory while {activity}; try a smaller size ({first_line(error)})") from None

    def close(self) -> None:
        """Free the weights. The pipeline cannot be used again."""
        self._closed = True
        for component in (self.text_encoder, self.dit, self.vae):
            component.release()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
