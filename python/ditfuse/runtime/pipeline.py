"""What a user calls."""

import collections
import contextlib
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple, cast

from torch import Tensor

from ..errors import InputError, note
from ..options import FileOptions, SamplingOptions, accepted, parse_options, parse_value
from ..options.parsers import nonblank
from ..options.sampling import seed_or_list
from . import loras
from .device import check_frames_fit
from .distributed.launcher import Launcher, RemoteRun
from .distributed.mesh import launched
from .interface import AdoptsLoras, Backend, NativeRunner, Running
from .output import Output, whole_outputs
from .request import Request, with_seeds
from .run import Callbacks, ProgressCallback, Run, StepCallback
from .turns import Turns
from .weights import WeightStore


class LastTurn(NamedTuple):
    thread: int
    is_stream: bool
    time: int


class Pipeline:
    """Threads take turns: a call has the pipeline until it returns, and a stream while it makes its next chunk."""

    def __init__(self, open_runner: Callable[[], Backend]) -> None:
        """`open_runner` is pickled for any ranks, each of which calls it too."""
        self._open_runner = open_runner
        self._runner = open_runner()
        self._launcher: Launcher | None = None
        self.family = self._runner.family
        self.degrees = self._runner.degrees
        self.model_id = self.family.model_id
        self.defaults = self.family.defaults
        self.device = self.family.device
        self.loras: tuple[loras.LoraChoice, ...] = ()
        self._is_prepared = False
        self._is_closed = False
        self._turns = Turns()
        self._open_runs: dict[Running, LastTurn] = {}
        self._ended_runs: collections.deque[Running] = collections.deque()

    def generate(self, prompt: str, *, on_step: StepCallback | None = None, **options: Any) -> Output:
        """One video or image. `on_step(done, total, latents)` sees each step, and may raise to stop."""
        return self._whole(self._single(prompt, options), on_step)[0]

    def generate_many(
        self, prompts: Iterable[str], *, on_step: StepCallback | None = None, **options: Any
    ) -> list[Output]:
        """`num_outputs_per_prompt` outputs for each prompt in turn. Each equals `generate` with its own seed."""
        return self._whole(self.check(prompts, **options), on_step)

    def stream(self, prompt: str, *, on_step: StepCallback | None = None, **options: Any) -> Iterator[Output]:
        """One video, a few frames at a time, as they are decoded."""
        return self.run(self._single(prompt, options), on_step)

    def decode(self, latents: Tensor | str | os.PathLike[str]) -> Output:
        """The frames of an output's latents, or of those in a .safetensors file that ditfuse saved."""
        return self._whole(self.check_latents(latents), None)[0]

    def check(self, prompts: Iterable[str], **given: Any) -> Request:
        """Raises InputError for bad input. It needs no weights, and does not wait for its turn."""
        given = accepted(given, SamplingOptions, besides=["latents"])
        if not isinstance(given.get("seed"), (list, tuple)):
            return self._runner.check(prompts, given)
        seeds = seed_or_list(given["seed"])
        return with_seeds(self._runner.check(prompts, given | {"seed": seeds[0]}), seeds)

    def check_latents(self, latents: Tensor | str | os.PathLike[str]) -> Request:
        return self._runner.check_latents(latents)

    def prepare(self, request: Request | None = None, on_plan: Callable[[str], None] | None = None) -> None:
        """Checks the files, plans the memory for `request` or a default one, and loads what stays loaded."""
        with self._turn():
            if not self._is_prepared:
                self._runner.verify(request)
                selection = loras.select(self.family.engine)
                if self.degrees.world > 1 and not launched() and self._launcher is None:
                    self._native.read_loras(selection)  # A bad file is refused before any rank starts.
                    self._launcher = Launcher(self.degrees.world, self.family.engine, self._open_runner)
                self._select_loras(selection)
            (self._launcher or self._runner).prepare(request, on_plan)
            self._is_prepared = True

    def run(
        self, request: Request, on_step: StepCallback | None = None, on_progress: ProgressCallback | None = None
    ) -> Generator[Output, None, None]:
        """A checked request's chunks, which say whose they are. With --dp-size, several outputs' are interleaved.

        `on_progress(done, total)` is `on_step` without the latents, which ranks then need not send.
        """
        if on_step and self.degrees.world == 1:  # Ranks must all do the same things in the same order.
            on_step = self._turns.lending()(on_step)
        chunks = self._chunks(request, Callbacks(on_step, on_progress))
        next(chunks)  # It takes the LoRAs of this moment, and from here on is cleaned up even if it is never read.
        return chunks

    def set_lora(self, lora_path: Any, lora_scale: Any = None, lora_target: Any = None, lora_alpha: Any = None) -> None:
        """Replaces the LoRAs for later requests. Each argument is one value or a list. A failure changes nothing.

        In `on_step`, it also applies to that request from its next step on.
        """
        given = {"lora_path": lora_path, "lora_scale": lora_scale, "lora_target": lora_target, "lora_alpha": lora_alpha}
        selection = loras.select(parse_options(FileOptions(), given))
        with self._turn():
            if self._launcher:  # On the ranks, a refusal would be fatal.
                self._native.read_loras(selection)
                for component in self.weights:
                    if component.spec.is_dit:
                        component.check_files()
            self._select_loras(selection)
            if isinstance(caller := self._turns.own_runs()[-2:][0], AdoptsLoras):
                caller.adopt_loras()

    def remove_lora(self) -> None:
        """Restores the checkpoint's weights, bit for bit."""
        self.set_lora(None)

    def set_prompt(self, prompt: str) -> None:
        """Gives a running LongLive request a new prompt from its next block on.

        That is the request that this thread last advanced, or else the stream that any thread last advanced.
        """
        if not self.family.is_causal:
            raise InputError(f"{self.model_id} makes all its frames together, so its prompt cannot change midway")
        checked = parse_value("prompt", nonblank, prompt)
        runs = self._open_runs.copy()

        def preference(run: Running) -> tuple[bool, bool, int]:
            is_own = runs[run].thread == threading.get_ident()
            return is_own, is_own or runs[run].is_stream, runs[run].time

        if runs:
            cast(Run | RemoteRun, max(runs, key=preference)).set_prompt(checked)
        else:
            note("no request is running, so set_prompt has no effect")

    @property
    def weights(self) -> WeightStore:
        """Only ditfuse's own families have them here."""
        return self._native.weights

    @property
    def _native(self) -> NativeRunner:
        """For what only that kind has, such as ranks."""
        return cast(NativeRunner, self._runner)

    @property
    def memory_plan(self) -> str:
        """The latest request's."""
        return (self._launcher or self._runner).memory_plan

    @property
    def alive(self) -> bool:
        """False once it is closed, a rank has died, or weights that it needs are gone from their files."""
        return not self._is_closed and (self._launcher or self._runner).alive

    def peak_memory_mib(self) -> dict[str, int]:
        """The most that any one rank has held so far."""
        with self._turn() if self._launcher else contextlib.nullcontext():
            return (self._launcher or self._runner).peak_memory_mib()

    def close(self) -> None:
        """Frees the weights and ends the ranks. The pipeline cannot be used again."""
        self._is_closed = True
        if self._launcher:  # It does not wait, since the ranks may be hanging.
            self._launcher.close()
        with self._turns.taking():
            self._runner.close()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _single(self, prompt: str, options: dict[str, Any]) -> Request:
        request = self.check([prompt], **options)
        if request.options.num_outputs_per_prompt != 1:
            raise InputError("this makes one output; use generate_many for num_outputs_per_prompt above 1")
        return request

    def _whole(self, request: Request, on_step: StepCallback | None) -> list[Output]:
        check_frames_fit(request.options, len(request.prompts) * request.options.num_outputs_per_prompt)
        with self._turn():
            chunks = list(self.run(request, on_step))
        return whole_outputs(chunks)

    def _select_loras(self, selection: loras.Selection) -> None:
        (self._launcher or self._runner).set_lora(selection)
        self.loras = tuple(choice for choice, _ in selection)

    def _chunks(self, request: Request, callbacks: Callbacks) -> Generator[Any, None, None]:
        with self._turn():
            if not self._is_prepared:
                raise InputError("call prepare() first")
            run: Running = (self._launcher or self._runner).start(request, callbacks)
            is_stream = len(self._turns.own_runs()) == 1
            self._open_runs[run] = LastTurn(threading.get_ident(), is_stream, time.monotonic_ns())
        try:
            yield None
            while True:
                with self._turn(run):
                    self._open_runs[run] = LastTurn(threading.get_ident(), is_stream, time.monotonic_ns())
                    chunk = next(run.chunks, None)
                if chunk is None:
                    return
                if chunk.final:  # Its reader may never come back, and it must not take another's new prompt.
                    del self._open_runs[run]
                yield chunk
        finally:
            # The garbage collector may get here in any thread, and in the middle of another request.
            self._open_runs.pop(run, None)
            self._ended_runs.append(run)
            self._close_ended_runs()

    @contextlib.contextmanager
    def _turn(self, run: Running | None = None) -> Iterator[None]:
        try:
            with self._turns.taking(run):
                if self._is_closed:
                    raise InputError("this pipeline has been closed")
                yield
        finally:
            self._close_ended_runs()

    def _close_ended_runs(self) -> None:
        with self._turns.taking(only_if_idle=True) as is_idle:
            while is_idle and self._ended_runs:
                self._ended_runs.popleft().close()
