"""One request in flight. It owns all its state, and has the weights changed over to its own setup at every turn."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .. import ops
from .._version import __version__
from ..errors import DecodingError, InputError, RunError, note
from .decoding import Decoder
from .device import timed
from .family import Sampled, Step
from .loras import Loras
from .output import Output
from .request import Request
from .runner import Runner
from .sampling import Sampling
from .schedulers import fixed_shift
from .trace import Trace
from .weights import Setup

# (steps done, steps in all, latents); called with 0 for the starting noise, and then after every step.
StepCallback = Callable[[int, int, Tensor], object]
ProgressCallback = Callable[[int, int], object]
_NOT_RECORDED = ("num_outputs_per_prompt", "lora_path", "lora_scale", "lora_target", "lora_alpha")


class Callbacks(NamedTuple):
    on_step: StepCallback | None = None
    on_progress: ProgressCallback | None = None


class Run:
    def __init__(self, runner: Runner, request: Request, callbacks: Callbacks) -> None:
        self.chunks = self._chunks()
        self._runner = runner
        self._family = runner.family
        self._mesh = runner.mesh
        self._number = next(runner.call_numbers)
        self._request = request
        self._callbacks = callbacks
        self._setup: Setup = runner.weights.setup._replace(loras=runner.loras)  # Its first turn plans the rest.
        self._new_prompts = collections.deque[str](maxlen=1)  # Any thread may add one.
        self._timings: dict[str, float] = {}
        self._is_image_tiled = False
        # These are the current output's.
        self._settings: dict[str, Any] = {}
        self._done = 0
        self._total = 0

    def set_prompt(self, prompt: str) -> None:
        self._new_prompts.append(prompt)

    def adopt_loras(self) -> None:
        """Its own `on_step` has called `set_lora`, which applies from the next step on."""
        self._setup = self._setup._replace(loras=self._runner.loras)
        if self._done < self._total:
            self._record_change("lora_changes", step=self._done, loras=_listed(self._runner.loras))

    def close(self) -> None:
        self.chunks.close()
        self._runner.weights.use()

    def _record_change(self, name: str, **change: Any) -> None:
        self._settings[name] = [*self._settings.get(name, []), change]

    @contextlib.contextmanager
    def _working(self, activity: str) -> Iterator[None]:
        self._mesh.call_number = self._number
        with self._runner.working(activity):
            self._runner.weights.activate(self._setup)
            yield

    @contextlib.contextmanager
    def _stage(self, stage: str) -> Iterator[None]:
        with timed(self._timings, stage, self._family.device), self._working(stage):
            yield

    def _activate(self) -> None:
        """Before work that only some ranks do, since changing sharded weights needs them all."""
        with self._working("loading"):
            pass

    def _chunks(self) -> Generator[Output, None, None]:
        request = self._request
        self._trace = Trace(request.trace, self._mesh.rank, self._mesh.degrees.world)
        try:
            self._plan()
            if request.saved:
                self._settings = dict(request.saved.settings)
                yield from self._output(iter([Sampled({"visual": request.saved.latents})]), 0, self._mesh.rank == 0)
                return
            for number, decodes, sampling in self._samplings():
                with self._working("denoising"):
                    self._settings = self._record(sampling)
                    self._total = self._family.total_steps(sampling.options)
                self._done = 0
                yield from self._output(self._family.sample(sampling), number, decodes)
                self._trace.stop()
                self._timings = {"text_encoder": 0.0}
        finally:
            self._trace.stop(save=False)

    def _plan(self) -> None:
        request = self._request
        self._mesh.call_number = self._number
        if self._mesh.degrees.world > 1 and not request.saved:
            fingerprints = self._mesh.all_gather_object(lambda: _fingerprint(request))
            if len(set(fingerprints)) > 1:
                raise InputError("every rank must be given the same prompts, images and options")
        self._runner.verify(request)
        self._setup = self._runner.plan(request, self._setup.loras)
        for message in self._setup.plan.notes:
            note(message)
        self._activate()

    def _samplings(self) -> Iterator[tuple[int, bool, Sampling]]:
        """This replica's outputs: each one's number, whether this rank decodes it, and its sampler."""
        request = self._request
        mesh = self._mesh
        each = request.options.num_outputs_per_prompt
        batch = self._family.prompts_at_once(request)
        image = None
        for first in range(0, len(request.prompts), batch):
            prompts = request.prompts[first : first + batch]
            self._activate()
            texts = mesh.from_first(functools.partial(self._encode_texts, prompts))
            adapted = self._setup.loras.text_digest
            if request.images and first == 0:
                image, self._is_image_tiled = mesh.from_first(self._encode_images)
            count = len(prompts) * each
            for wanted in range(mesh.replica, count + mesh.replica, mesh.degrees.dp):
                if adapted != self._setup.loras.text_digest:  # `on_step` has changed a text encoder's LoRAs.
                    self._activate()
                    texts = mesh.from_first(functools.partial(self._encode_texts, prompts))
                    adapted = self._setup.loras.text_digest
                # A replica with nothing left to do repeats the last output, since sharded weights need every rank.
                index = min(wanted, count - 1)
                number = first * each + index
                options = request.options_of(number)
                noise = None if request.noise is None else request.noise[number % len(request.noise)][None]
                parts = self._family, self._runner.weights, mesh
                sampling = Sampling(*parts, prompts[index // each], options, (texts, image), self._take_prompt, noise)
                yield number, mesh.leads_replica and index == wanted, sampling

    def _encode(self, prompts: Sequence[str]) -> dict[str, Any]:
        return self._runner.prompts.encode(prompts, self._request)

    def _encode_texts(self, prompts: list[str]) -> dict[str, Any]:
        with self._stage("text_encoder"):
            texts = self._family.encode_texts(self._encode, prompts, self._request.options)
            self._runner.weights.use()
            return texts

    def _encode_images(self) -> tuple[Any, bool]:
        with self._stage("image_encoder"):
            tiled = "vae_encoder" in self._setup.plan.tiled
            image = self._family.encode_images(self._runner.weights, self._request, tiled)
            self._runner.weights.use()
            return tree_map_only(Tensor, Tensor.cpu, image), tiled

    def _take_prompt(self, block: int, texts_of: Callable[[str], list[str]]) -> tuple[str, dict[str, Any]] | None:
        def encoded() -> tuple[str, dict[str, Any]] | None:
            prompt = self._new_prompts.pop() if self._new_prompts else None
            return None if prompt is None else (prompt, self._encode(texts_of(prompt)))

        if change := self._mesh.from_first(encoded):
            self._record_change("prompt_changes", block=block, prompt=change[0])
        return change

    def _output(self, events: Iterator[Step | Sampled], number: int, decodes: bool) -> Iterator[Output]:
        """The chunks of every replica's current output."""
        decoder = Decoder(self._runner.weights, self._family.vae, "vae" in self._setup.plan.tiled)
        stand_in = None if self._request.for_every_rank else Output(np.zeros((0, 0, 0, 3), np.uint8), 1, final=False)
        event: Step | Sampled | None = None
        while not (isinstance(event, Sampled) and event.final):
            # Each block of a DiT repeats the same sizes. A VAE's vary, so keeping its memory would raise the peak.
            with timed(self._timings, "denoising", self._family.device), ops.reusing_buffers():
                while True:
                    with self._working("denoising"):
                        event = next(events)
                    if isinstance(event, Sampled):
                        break
                    self._mesh.all_gather_object(functools.partial(self._after_step, event))
            ours = self._decoded(decoder, event, number) if decodes else iter(())
            while True:
                self._activate()
                chunks = self._mesh.all_gather_object(functools.partial(next, ours, None), stand_in)
                if not any(chunks):
                    break
                yield from filter(None, chunks)

    def _after_step(self, step: Step) -> None:
        if step.number == 0 and self._done:  # Only the first block's noise is shown.
            return
        self._done += step.number > 0
        for latents in step.latents.values():
            check_finite(latents, self._done, self._total)
        self._trace.on_step(self._done, self._total)
        on_step, on_progress = self._callbacks
        with self._runner.explaining("denoising"), torch.no_grad():
            if on_step:
                on_step(self._done, self._total, step.latents["visual"])
            if on_progress:
                on_progress(self._done, self._total)

    def _decoded(self, decoder: Decoder, sampled: Sampled, number: int) -> Iterator[Output]:
        request = self._request
        latents = sampled.latents["visual"].cpu()
        audio = request.saved.audio if request.saved else None
        rate = self._settings.get("sample_rate")
        if "audio" in sampled.latents:
            with self._stage("decoding"):
                audio, rate = self._family.decode_audio(self._runner.weights, sampled.latents["audio"], request.options)
        first: dict[str, Any] = {"audio": audio, "sample_rate": rate, "latents": latents}
        remaining = self._family.vae.model.frame_count(latents.shape[2:-2].numel(), not decoder.started)
        chunks = decoder.frames(latents, sampled.final)
        while remaining:
            with self._stage("decoding"):
                try:
                    # A causal model's block is one chunk, so that a new prompt meets the very next block.
                    frames = np.concatenate(list(chunks)) if self._family.is_causal else next(chunks)
                except MemoryError as error:
                    reason = f"out of memory while decoding ({error})"
                    raise DecodingError(reason, latents, self._settings, audio, rate) from None
            remaining -= len(frames)
            settings = {**self._settings, "vae_tiling": decoder.tiled}
            output = Output(frames, request.options.fps, seed=settings.get("seed"), settings=settings, **first)
            final = sampled.final and remaining == 0
            yield dataclasses.replace(output, timings=dict(self._timings), number=number, final=final)
            first = {}

    def _record(self, sampling: Sampling) -> dict[str, Any]:
        """The settings that every saved file carries."""
        options = sampling.options
        family = self._family
        values = {**vars(family.engine), **vars(options), "model_id": family.model_id, "device": str(family.device)}
        values["flow_shift"] = fixed_shift(family.scheduler(options).config)
        values["latents_sha256"] = noise_digest(sampling.given_noise)
        values["image_tiling"] = self._is_image_tiled or None
        values["int8_file"] = any(spec.is_dit and spec.has_int8_file for spec in family.components) or None
        given = {name: value for name, value in values.items() if value is not None and name not in _NOT_RECORDED}
        origin = {"ditfuse": __version__, "model_path": family.checkpoint.source, "prompt": sampling.prompt}
        return {**origin, **given, "loras": _listed(self._setup.loras)}


def _fingerprint(request: Request) -> bytes:
    described = request.prompts, request.options, request.seeds, noise_digest(request.noise)
    digest = hashlib.sha256(repr(described).encode())
    for image in filter(None, (*request.images, request.mask)):  # The options only name them.
        digest.update(image.tobytes())
    return digest.digest()


def check_finite(latents: Tensor, done: int, total: int) -> None:
    if not latents.isfinite().all():
        raise RunError(
            f"the latents stopped being finite at step {done} of {total}: "
            "a weight is damaged, or the precision is too narrow (fp16 overflows where bf16 does not)"
        )


def noise_digest(noise: Tensor | None) -> str | None:
    return None if noise is None else hashlib.sha256(noise.numpy().data).hexdigest()


def _listed(loras: Loras) -> list[dict[str, Any]]:
    return [choice._asdict() for choice in loras.choices]
