"""The routes that list, show, download and delete jobs. Pictures have the same ones as videos."""

import contextlib
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse

from .errors import ApiError, invalid
from .record import Job, Status
from .replies import Deleted, JobList, ShownJob, send, shown
from .store import Store
from .worker import Worker

_POLL = {"openai-poll-after-ms": "250"}


def job_routes(store: Store, worker: Worker) -> APIRouter:
    router = APIRouter(prefix="/v1")
    for name, kinds in {"videos": ["video"], "images": ["image"], "jobs": ["video", "image"]}.items():
        router.get(f"/{name}", response_model=JobList, name=f"list_{name}")(_listing(kinds, store))
    for kind in ("video", "image"):
        router.include_router(_routes_of_one(kind, store, worker), prefix=f"/{kind}s")
    return router


def _missing(kind: str, job_id: str, param: str | None = None) -> ApiError:
    message = f"there is no {kind} {job_id[:60]!r}; it may have been deleted, or have made way for newer ones"
    return ApiError(404, "not_found", message, param)


def _listing(kinds: Sequence[str], store: Store) -> Callable[..., Any]:
    async def listing(
        request: Request,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
        status: Annotated[list[Status] | None, Query()] = None,
    ) -> Response:
        direction = 1 if order == "asc" else -1
        jobs = [job for job in store.jobs() if job.kind in kinds and (not status or job.status in status)][::direction]
        if after:
            if (start := store.place(after)) is None:
                raise _missing("job", after, "after")
            jobs = [job for job in jobs if ((store.place(job.id) or 0) - start) * direction > 0]
        data = [shown(job, request) for job in jobs[:limit]]
        first, last = (data[0].id, data[-1].id) if data else (None, None)
        return send(JobList(object="list", data=data, first_id=first, last_id=last, has_more=len(jobs) > limit))

    return listing


def _routes_of_one(kind: str, store: Store, worker: Worker) -> APIRouter:
    router = APIRouter()

    def found(job_id: str) -> Job:
        if (job := store.get(job_id)) and job.kind == kind:
            return job
        raise _missing(kind, job_id)

    @router.get("/{job_id}", response_model=ShownJob, name=f"retrieve_{kind}")
    async def retrieve(request: Request, job_id: str) -> Response:
        return send(shown(found(job_id), request), headers=_POLL)

    binary = {"content": {f"{kind}/*": {"schema": {"type": "string", "format": "binary"}}}}
    file_reply: Any = {200: binary, 206: {**binary, "description": "The part that `Range` asks for"}}

    @router.get("/{job_id}/content", response_class=FileResponse, responses=file_reply, name=f"download_{kind}")
    def content(job_id: str, index: int = 0, variant: str = kind) -> Response:
        job = found(job_id)
        if variant != kind:
            raise invalid("variant", f"the only variant is {kind}")
        if not 0 <= index < job.outputs:
            raise invalid("index", f"index must be from 0 to {job.outputs - 1}")
        if job.status != "completed":
            state = f"failed: {job.error['message']}" if job.error else f"is {job.status.replace('_', ' ')}"
            raise ApiError(409, "not_completed", f"there is no content, since the job {state}")
        with still_stored():
            status = (file := store.file(job, index)).stat()
            if not stat.S_ISREG(status.st_mode):
                raise FileNotFoundError
        naming: dict[str, Any] = {"filename": f"{job.id}_{file.name}", "content_disposition_type": "inline"}
        return FileResponse(file, media_type=f"{kind}/{job.format}", stat_result=status, **naming)

    @router.delete("/{job_id}", response_model=Deleted, name=f"delete_{kind}")
    def delete(job_id: str, keep_completed: bool = False) -> Response:
        """Cancels the job if it has not ended. With `keep_completed`, one that has completed is refused."""
        discard(found(job_id).id, store, worker, keep_completed)
        return send(Deleted(id=job_id, object=f"{kind}.deleted", deleted=True))

    return router


@contextlib.contextmanager
def still_stored() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise ApiError(404, "not_found", "the job's file has been deleted, or has made way for newer ones") from None


def discard(name: str, store: Store, worker: Worker, keep_completed: bool = False) -> None:
    worker.cancel(name)
    if job := store.get(name):
        store.remove(job, keep_completed)
