"""The task that makes a video or pictures: it runs the pipeline, follows its steps and writes its files."""

import contextlib
import math
import secrets
import time
from collections.abc import Callable, Generator
from typing import cast

from torch import Tensor

from ..io import media
from ..runtime.output import Output
from ..runtime.pipeline import Pipeline
from .errors import ApiError, cancelled
from .metrics import Metrics
from .orders import COMMON, EXTRAS, TIMING, Order
from .store import Job, Store
from .worker import Task

_SAMPLING_PERCENT = 95  # The rest stands for decoding and saving.


class Generation(Task):
    def __init__(self, kind: str, order: Order, pipeline: Pipeline, store: Store, metrics: Metrics) -> None:
        super().__init__(kind, f"{kind}_{secrets.token_hex(16)}", order.notes)
        self.order, self._pipeline, self._store, self._metrics = order, pipeline, store, metrics
        (prompt,), options = order.request.prompts, order.request.options
        settings = {
            name: value for name in (*COMMON, *TIMING, *EXTRAS) if (value := getattr(options, name)) is not None
        }
        outputs = options.num_outputs_per_prompt
        self.job = Job(self.name, pipeline.model_id, prompt, settings, order.format, outputs, notes=order.notes)
        self._sampled = 0.0  # in outputs

    def accept(self) -> None:
        self._store.add(self.job)

    def settle(self, failure: ApiError | None) -> ApiError | None:
        if self.cancelled:  # Or an older result would make way for its record.
            self._store.remove(self.job)
            return failure or cancelled()
        return self._store.finish(self.job, failure)

    def run(self, carry_on: Callable[[], None]) -> None:
        def on_step(done: int, total: int, latents: Tensor) -> None:
            if done:
                self._count_step(total)
            carry_on()

        job, order, started = self.job, self.order, time.perf_counter()
        job.status = "in_progress"
        chunks = cast(Generator[Output, None, None], self._pipeline.run(order.request, on_step))
        files: dict[int, tuple[contextlib.ExitStack, Callable[[Output], None]]] = {}
        with contextlib.closing(chunks), contextlib.ExitStack() as unfinished:
            for chunk in chunks:
                carry_on()
                if chunk.number not in files:
                    path, frames = self._store.file(job, chunk.number), order.request.options.num_frames
                    file = unfinished.enter_context(contextlib.ExitStack())
                    files[chunk.number] = file, file.enter_context(media.writing(path, chunk, frames, order.quality))
                files[chunk.number][1](chunk)
                if chunk.final:
                    files.pop(chunk.number)[0].close()
        job.inference_time_s = round(time.perf_counter() - started, 4)

    def _count_step(self, total: int) -> None:
        """Steps start again for each output, and only the first replica reports its own."""
        self._sampled += 1 / total
        rounds = math.ceil(self.job.outputs / self._pipeline.degrees.dp)
        self.job.progress = round(_SAMPLING_PERCENT * min(self._sampled / rounds, 1))
        self._metrics.steps.inc()
