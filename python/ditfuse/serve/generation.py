"""The task that makes a video or pictures: it runs the pipeline, follows its steps and writes its files."""

import contextlib
import functools
import math
import secrets
import time
from collections.abc import Callable

from ..io import media
from ..runtime.pipeline import Pipeline
from .errors import ApiError, cancelled
from .metrics import Metrics
from .schemas import SETTINGS, JobRequest
from .store import Job, Store
from .worker import Task

_SAMPLING_PERCENT = 95  # The rest stands for decoding and saving.


class Generation(Task):
    def __init__(self, kind: str, checked: JobRequest, pipeline: Pipeline, store: Store, metrics: Metrics) -> None:
        super().__init__(kind, f"{kind}_{secrets.token_hex(16)}", checked.notes)
        self.checked = checked
        self._pipeline = pipeline
        self._store = store
        self._metrics = metrics
        (prompt,) = checked.request.prompts
        options = checked.request.options
        settings = {name: value for name in SETTINGS if (value := getattr(options, name)) is not None}
        outputs = options.num_outputs_per_prompt
        self.job = Job(self.name, pipeline.model_id, prompt, settings, checked.format, outputs, notes=checked.notes)
        self._sampled = 0.0  # in outputs

    def accept(self) -> None:
        self._store.add(self.job)

    def settle(self, failure: ApiError | None) -> ApiError | None:
        if self.cancelled:  # Or an older result would make way for its record.
            self._store.remove(self.job)
            return failure or cancelled()
        return self._store.finish(self.job, failure)

    def run(self, carry_on: Callable[[], None]) -> None:
        def on_progress(done: int, total: int) -> None:
            if done:
                self._count_step(total)
            carry_on()

        job = self.job
        request = self.checked.request
        started = time.perf_counter()
        job.status = "in_progress"
        files = media.ChunkFiles(
            functools.partial(self._store.file, job), request.options.num_frames, self.checked.quality
        )
        with contextlib.closing(self._pipeline.run(request, on_progress=on_progress)) as chunks, files:
            for chunk in chunks:
                carry_on()
                files.add(chunk.number, chunk)
                if chunk.final:
                    files.finish(chunk.number)
        job.inference_time_s = round(time.perf_counter() - started, 4)

    def _count_step(self, total: int) -> None:
        """Steps start again for each output, and only the first replica reports its own."""
        self._sampled += 1 / total
        rounds = math.ceil(self.job.outputs / self._pipeline.degrees.dp)
        self.job.progress = round(_SAMPLING_PERCENT * min(self._sampled / rounds, 1))
        self._metrics.steps.inc()
