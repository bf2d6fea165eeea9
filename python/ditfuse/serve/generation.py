"""The task that makes a video or pictures: it runs the pipeline, follows its steps and writes its files."""

import contextlib
import functools
import math
import time
from collections.abc import Callable

from ..io import media
from ..runtime.pipeline import Pipeline
from .checks import JobRequest
from .errors import ApiError, cancelled, over_limit
from .loras import LoraRegistry
from .metrics import Metrics
from .store import Store
from .worker import Task

_SAMPLING_PERCENT = 95  # The rest stands for decoding and saving.
_SHAPE = ("width", "height", "num_frames", "fps")


class Generation(Task):
    def __init__(
        self, checked: JobRequest, pipeline: Pipeline, loras: LoraRegistry, store: Store, metrics: Metrics
    ) -> None:
        self.job = job = checked.job
        super().__init__(job.kind, job.id, job.notes)
        self.checked = checked
        self._pipeline = pipeline
        self._loras = loras
        self._store = store
        self._metrics = metrics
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
            if (limit := self.checked.max_steps) and total > limit:
                raise over_limit("num_inference_steps", f"with no num_inference_steps, the model takes {total}", limit)
            if done:
                self._count_step(total)
            carry_on()

        job = self.job
        request = self.checked.request
        started = time.perf_counter()
        job.status = "in_progress"
        if self.checked.loras is None:
            self._record_usual_loras()
        self._loras.merge_for_job(self.checked.loras)
        quality = job.settings.get("output_compression")
        files = media.ChunkFiles(functools.partial(self._store.file, job), request.options.num_frames, quality)
        with contextlib.closing(self._pipeline.run(request, on_progress=on_progress)) as chunks, files:
            for chunk in chunks:
                carry_on()
                files.add(chunk.number, chunk)
                if chunk.final:
                    files.finish(chunk.number)
                    # A diffusers pipeline may choose these as it runs.
                    job.settings = job.settings | {name: chunk.settings[name] for name in _SHAPE}
        job.inference_time_s = round(time.perf_counter() - started, 4)

    def _record_usual_loras(self) -> None:
        """Among the settings if a request could name them, so that those always make the same result again."""
        usual = {"lora": [lora.shown() for lora in self._loras.usual]}
        if all(map(self._loras.is_offered, self._loras.usual)):
            self.job.settings = self.job.settings | usual
        else:
            self.job.server_settings = self.job.server_settings | usual

    def _count_step(self, total: int) -> None:
        """Steps start again for each output, and only the first replica reports its own."""
        self._sampled += 1 / total
        rounds = math.ceil(self.job.outputs / self._pipeline.degrees.dp)
        self.job.progress = round(_SAMPLING_PERCENT * min(self._sampled / rounds, 1))
        self._metrics.steps.inc()
