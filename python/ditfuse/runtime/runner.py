"""Takes one checked request through encoding, denoising and decoding. With several ranks, each runs this."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .. import ops
from ..errors import DecodingError, DitfuseWarning, InputError, first_line, is_out_of_memory
from . import devices
from .decoding import Decoder
from .denoise import FiniteWatch, StepCallback
from .family import Conditions, Sampled
from .output import Output
from .request import Request
from .trace import Trace

if TYPE_CHECKING:
    from .pipeline import Pipeline


class Runner:
    def __init__(self, pipeline: "Pipeline", request: Request, on_step: StepCallback | None) -> None:
        self._pipeline, self._request, self._on_step = pipeline, request, on_step
        self._ranks, self._options, self._device = pipeline.ranks, request.options, pipeline.device
        self._timings: dict[str, float] = {}
        self._watch = FiniteWatch()

    def chunks(self) -> Generator[Output, None, None]:
        self._trace = Trace(self._request.trace, self._ranks.rank, self._ranks.degrees.world)
        try:
            if self._request.latents is None:
                yield from self._generated()
            else:
                sampled, settings = Sampled(self._request.latents.to(self._device)), dict(self._request.settings or {})
                yield from self._shared(iter([sampled]), 0, settings, self._ranks.rank == 0)
        finally:
            self._trace.stop(save=False)
            self._pipeline.use()

    def _stage(self, stage: str, work: Callable[[], Any]) -> Any:
        """Modes such as no_grad must not outlast a yield, so each stretch of work enters them anew."""
        # Each block of a DiT repeats the same sizes. A VAE's vary, so keeping its memory would raise the peak.
        memory = ops.reusing_buffers() if stage == "denoising" else contextlib.nullcontext()
        with self._pipeline.running(stage), devices.timed(self._timings, stage, self._device), memory:
            return work()

    def _encode(self) -> tuple[dict[str, Any], Any]:
        pipeline, picture, image = self._pipeline, self._request.picture, None
        negatives = [self._options.negative_prompt] if pipeline.is_guided(self._options) else []
        # All text comes first, so that the encoder can leave before any sampling.
        texts = list(dict.fromkeys(self._request.prompts + negatives))
        encoded = dict(
            zip(texts, self._stage("text_encoder", lambda: pipeline.encode_all(texts, self._options)), strict=True)
        )
        if picture is not None:
            image = self._stage("image_encoder", lambda: pipeline.encode_image(picture, self._options))
        pipeline.use()
        return tree_map_only(Tensor, Tensor.cpu, (encoded, image))

    def _generated(self) -> Iterator[Output]:
        pipeline, options, ranks, prompts = self._pipeline, self._options, self._ranks, self._request.prompts
        if len(set(ranks.share(lambda: repr((prompts, options))))) > 1:
            raise InputError("every rank must be given the same prompts and options")
        with pipeline.running("loading"):
            pipeline.quantize_for(self._request)
        encoded, image = ranks.from_first(self._encode)
        negative = encoded[options.negative_prompt] if pipeline.is_guided(options) else None
        seeds, replicas = range(options.seed, options.seed + options.num_outputs_per_prompt), ranks.degrees.dp
        samples, sampler, last_prompt = list(itertools.product(prompts, seeds)), None, None
        for first in range(0, len(samples), replicas):
            # A replica with nothing left to do repeats the last sample, since sharded weights need every rank.
            number = min(first + ranks.replica, len(samples) - 1)
            prompt, seed = samples[number]
            if prompt != last_prompt or replicas > 1:
                conditions = Conditions(encoded[prompt], negative, image)
                conditions = tree_map_only(Tensor, lambda tensor: tensor.to(self._device), conditions)
                sampler = self._stage("denoising", functools.partial(pipeline.sampler, conditions, options))
            assert sampler is not None
            last_prompt, settings = prompt, pipeline.settings(prompt, dataclasses.replace(options, seed=seed))
            decodes = ranks.leads_replica and number == first + ranks.replica
            yield from self._shared(sampler(seed, self._after_step), number, settings, decodes)
            self._trace.stop()
            self._timings = {"text_encoder": 0.0}

    def _after_step(self, done: int, total: int, latents: Tensor) -> None:
        def look() -> None:
            self._watch.see(done, total, latents)
            self._trace.on_step(done, total)
            if self._on_step:
                self._on_step(done, total, latents)

        self._ranks.share(look)

    def _shared(
        self, stretches: Iterator[Sampled], number: int, settings: dict[str, Any], decodes: bool
    ) -> Iterator[Output]:
        """The chunks of every replica's current output, on every rank."""
        decoder = Decoder(self._pipeline.engine.vae_tiling)
        while sampled := self._stage("denoising", lambda: next(stretches, None)):
            self._ranks.share(self._watch.catch_up)
            ours = self._decoded(decoder, sampled, number, settings) if decodes else iter(())
            while chunks := list(filter(None, self._ranks.share(functools.partial(next, ours, None)))):
                try:
                    yield from chunks
                except GeneratorExit as leaving:
                    self._ranks.share(functools.partial(_raise, leaving))  # The other ranks stop too.

    def _decoded(self, decoder: Decoder, sampled: Sampled, number: int, settings: dict[str, Any]) -> Iterator[Output]:
        pipeline, latents = self._pipeline, sampled.latents.cpu()
        fps, audio, rate = self._options.fps, self._request.audio, settings.get("sample_rate")
        if sampled.audio_latents is not None:
            audio, rate = self._stage("decoding", lambda: pipeline.decode_audio(sampled.audio_latents, self._options))
        first: dict[str, Any] = {"audio": audio, "sample_rate": rate, "latents": latents}
        remaining = pipeline.frame_count(latents, not decoder.started)
        frames = self._frames_in_the_memory_left(decoder, sampled, settings, (audio, rate))
        frames = _as_one(frames) if pipeline.streams_blocks else frames
        while (pixels := self._stage("decoding", lambda: next(frames, None))) is not None:
            remaining -= len(pixels)
            ends = {"number": number, "final": sampled.final and remaining == 0}
            seed, timings = settings.get("seed"), dict(self._timings)
            yield Output(pixels, fps, **first, seed=seed, timings=timings, settings=settings, **ends)  # type: ignore[arg-type]
            first = {}

    def _frames_in_the_memory_left(
        self, decoder: Decoder, sampled: Sampled, settings: dict[str, Any], sound: tuple[Any, Any]
    ) -> Iterator[np.ndarray]:
        """Sampling is already paid for, so running out of memory costs first time, then exactness, and never work."""
        pipeline, delivered, reason = self._pipeline, 0, ""
        # A decoder that has started cannot go back, since its caches have moved on.
        for remedy in [None] + ["unload", "tile"][: 2 - decoder.tiled] * (not decoder.started):
            if remedy == "unload":
                pipeline.unload_all_but(pipeline.vae)
            elif remedy == "tile":
                message = "decoding ran out of memory, so it goes on in tiles, which changes the pixels slightly"
                warnings.warn(message, DitfuseWarning, 2)
                decoder.tiled = settings["vae_tiling"] = True
            try:
                vae, latents = pipeline.use(pipeline.vae)[0], pipeline.vae_input(sampled.latents)
                chunks = decoder.frames(vae, latents.to(pipeline.vae.dtype), sampled.final)
                for pixels in itertools.islice(chunks, delivered, None):
                    delivered += 1
                    yield pixels
                return
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                reason = first_line(error)  # Leaving the handler frees what its traceback held.
        raise DecodingError(f"out of memory while decoding ({reason})", sampled.latents.cpu(), settings, *sound)


def _as_one(chunks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    yield np.concatenate(list(chunks))


def _raise(error: BaseException) -> None:
    raise error
