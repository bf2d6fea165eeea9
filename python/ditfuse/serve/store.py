"""Jobs and their results on disk: a folder for each, holding job.json and the files that it made."""

import contextlib
import itertools
import re
import shutil
import threading
import time
import warnings
from collections import deque
from pathlib import Path
from typing import Any

import filelock

from ..errors import DitfuseWarning, InputError, RunError, first_line
from ..io.destination import atomic_write, check_writable
from .errors import ApiError
from .record import FORMAT_VERSION, Job, NewerFormatError

_RECORD = "job.json"
_OURS = re.compile("(video|image)_[0-9a-f]{32}")
_REMEMBERED_DELETIONS = 10_000


class Store:
    """Reading takes no lock, so that it never waits for the disk."""

    def __init__(self, folder: Path, max_bytes: int, max_jobs: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._max_jobs = max_jobs
        self._jobs: dict[str, Job] = {}  # oldest first
        self._sizes: dict[str, int] = {}
        self._places: dict[str, int] = {}
        self._next_place = itertools.count()
        self._deleted: deque[str] = deque()
        self._changing = threading.RLock()
        check_writable(folder / ".lock")
        folder.mkdir(parents=True, exist_ok=True)
        self._claim = filelock.FileLock(folder / ".lock", thread_local=False)
        try:
            self._claim.acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(
                f"another server keeps its jobs in {folder}; give this one its own --output-path"
            ) from None
        try:
            self._recover()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._claim.release()

    def _recover(self) -> None:
        found = [self._read(path) for path in self._folder.iterdir() if _OURS.fullmatch(path.name)]
        for job in sorted(filter(None, found), key=lambda job: job.created):
            self._enter(job)
        for job in self.jobs():
            if job.ended is None:
                self.finish(job, ApiError(503, "server_stopped", "the server stopped before this job was finished"))
        self._make_room(None)

    def _read(self, folder: Path) -> Job | None:
        try:
            if _RECORD not in [file.name for file in folder.iterdir()]:  # Cut off while it was being made or deleted.
                shutil.rmtree(folder, ignore_errors=True)
                return None
            if not (folder / _RECORD).is_file():
                raise ValueError(f"its {_RECORD} is not a file")
            job = Job.from_json(folder.name, (folder / _RECORD).read_bytes())
            self._sizes[job.id] = self._measured(job)
        except NewerFormatError as version:
            raise InputError(
                f"{folder} has format version {version}, and this ditfuse reads up to {FORMAT_VERSION}; "
                "upgrade it, or give another --output-path"
            ) from None
        except (OSError, ValueError, RecursionError) as error:
            warnings.warn(f"{folder} cannot be read, and is left alone: {first_line(error)}", DitfuseWarning, 2)
            return None
        return job

    def _enter(self, job: Job) -> None:
        self._places[job.id] = next(self._next_place)
        self._jobs[job.id] = job

    def place(self, job_id: str) -> int | None:
        """Later jobs have higher ones. It outlasts the job, since a client may delete the one that ended its page."""
        return self._places.get(job_id)

    def jobs(self) -> list[Job]:
        return list(self._jobs.values())

    def get(self, job_id: str) -> Job | None:
        return self._jobs.get(job_id)

    def file(self, job: Job, number: int) -> Path:
        return self._folder / job.id / f"{number}.{job.format}"

    def size(self) -> int:
        return sum(list(self._sizes.values()))

    def add(self, job: Job) -> None:
        with self._changing:
            try:
                self._write(job, {})
            except RunError:
                self.remove(job)
                raise
            self._enter(job)

    def finish(self, job: Job, failure: ApiError | None) -> ApiError | None:
        """Returns the failure, which may be that the result could not be kept."""
        with self._changing:
            if job.id not in self._jobs:
                self.remove(job)  # It may have written more since it was deleted.
                return failure
            ending: dict[str, Any] = {"ended": time.time(), "progress": 100, "status": "completed"}
            if not failure:
                failure = self._keep(job, ending)
            if failure:
                error = {"code": failure.code, "message": failure.message, "param": failure.param}
                ending = {"ended": time.time(), "error": error, "status": "failed"}
                with contextlib.suppress(OSError, RunError):  # The first record, too, shows as failed after a restart.
                    for file in (self._folder / job.id).iterdir():
                        if file.name != _RECORD:
                            file.unlink()
                    self._write(job, ending)
            self._make_room(job)
            vars(job).update(ending)  # Last, so that no client sees a result that a crash could still lose.
            return failure

    def _keep(self, job: Job, ending: dict[str, Any]) -> ApiError | None:
        try:
            self._write(job, ending)
        except RunError as error:
            return ApiError(500, "job_failed", str(error))
        if (size := self._sizes[job.id]) > self._max_bytes:
            message = f"the result takes {size:,} bytes, and this server keeps {self._max_bytes:,} in all (--max-disk)"
            return ApiError(500, "quota_exceeded", message)
        return None

    def remove(self, job: Job, keep_completed: bool = False) -> None:
        with self._changing:
            if keep_completed and job.status == "completed":
                raise ApiError(409, "already_completed", "the job has completed, and its result is kept")
            if self._jobs.pop(job.id, None):
                self._deleted.append(job.id)
            if len(self._deleted) > _REMEMBERED_DELETIONS:
                del self._places[self._deleted.popleft()]
            self._sizes.pop(job.id, None)
            with contextlib.suppress(OSError):  # First, so that a crash leaves no record without its files.
                (self._folder / job.id / _RECORD).unlink()
            shutil.rmtree(self._folder / job.id, ignore_errors=True)

    def _write(self, job: Job, changes: dict[str, Any]) -> None:
        with atomic_write(self._folder / job.id / _RECORD) as partial:
            partial.write_text(job.to_json(changes))
        self._sizes[job.id] = self._measured(job)

    def _measured(self, job: Job) -> int:
        return sum(file.lstat().st_size for file in (self._folder / job.id).iterdir())

    def _make_room(self, newest: Job | None) -> None:
        others = [job for job in self.jobs() if job.ended is not None]
        extra_jobs = len(others) + bool(newest) - self._max_jobs
        extra_bytes = self.size() - self._max_bytes
        for job in others:
            if extra_jobs <= 0 and extra_bytes <= 0:
                break
            extra_jobs = extra_jobs - 1
            extra_bytes = extra_bytes - self._sizes[job.id]
            self.remove(job)
