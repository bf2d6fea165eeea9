"""The HTTP routes. Whatever can wait for a disk or a lock runs in a thread, so that /health always answers."""

import asyncio
import base64
import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, Literal

import prometheus_client
from fastapi import APIRouter, FastAPI, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from ..errors import InputError, RunError
from ..runtime.pipeline import Pipeline
from .bodies import UPLOAD, read_fields
from .errors import ApiError, invalid, reply, translated
from .generation import Generation
from .guard import Guard
from .loras import LoraRegistry
from .metrics import Metrics
from .options import ServeOptions
from .schemas import RequestParser
from .store import Job, Store
from .worker import Task, Worker

_PAGE = {"/": ("index.html", "html"), "/page.js": ("page.js", "javascript"), "/page.css": ("page.css", "css")}
_POLL = {"openai-poll-after-ms": "250"}


class Routes:
    def __init__(
        self, pipeline: Pipeline, options: ServeOptions, store: Store, worker: Worker, metrics: Metrics
    ) -> None:
        self._pipeline = pipeline
        self._options = options
        self._store = store
        self._worker = worker
        self._metrics = metrics
        self._started = int(time.time())
        self._requests = RequestParser(pipeline, options)
        self._loras = LoraRegistry(pipeline, options.lora_dir)
        self._uploads = ThreadPoolExecutor(1)  # A picture is far larger than its file, so one is decoded at a time.
        metrics.stored_jobs.set_function(lambda: len(store.jobs()))
        metrics.stored_bytes.set_function(store.size)

    def app(self) -> ASGIApp:
        app = FastAPI(openapi_url=None, redirect_slashes=False)  # Its documentation pages would load from a CDN.
        app.get("/health")(self.health)
        app.get("/metrics")(self.metrics)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.post("/v1/videos")(self.create_video)
        app.post("/v1/images/generations")(self.create_images)
        app.post("/v1/set_lora")(self.set_lora)
        app.post("/v1/unmerge_lora_weights")(self.remove_loras)
        app.get("/v1/list_loras")(self.list_loras)
        for kind in ("video", "image"):
            app.include_router(_job_routes(kind, self._store, self._worker), prefix=f"/v1/{kind}s")
        page = _PAGE if self._options.webui else {}
        for path, (name, language) in page.items():
            content = (Path(__file__).with_name("static") / name).read_bytes()
            app.add_route(path, Response(content, media_type=f"text/{language}"), ["GET"])  # type: ignore[arg-type]
        for error in (
            ApiError,
            InputError,
            RunError,
            HTTPException,
            RequestValidationError,
            ClientDisconnect,
            Exception,
        ):
            app.add_exception_handler(error, _refusal)
        return Guard(app, self._options, page, self._metrics)

    async def health(self) -> Response:
        if closed := self._worker.closed:
            return reply({"status": closed.code}, 503)
        return reply({"status": "ok"})

    def metrics(self) -> Response:
        content = prometheus_client.generate_latest(self._metrics.registry)
        return Response(content, media_type="text/plain; version=0.0.4")

    def _model(self) -> dict[str, Any]:
        entry = {"id": self._pipeline.model_id, "object": "model", "created": self._started, "owned_by": "ditfuse"}
        return entry | self._requests.abilities()

    async def models(self) -> Response:
        return reply({"object": "list", "data": [self._model()]})

    async def model(self, name: str) -> Response:
        self._requests.check_model(name)
        return reply(self._model())

    async def _generation(self, kind: str, request: Request) -> Generation:
        fields = await read_fields(request)
        if UPLOAD in fields:
            self._worker.check_room()
        pool = self._uploads if UPLOAD in fields else None
        loop = asyncio.get_running_loop()
        checked = await loop.run_in_executor(pool, self._requests.checked, kind, fields)
        if await request.is_disconnected():
            raise ClientDisconnect
        task = Generation(kind, checked, self._pipeline, self._store, self._metrics)
        await run_in_threadpool(self._worker.submit, task)
        return task

    async def _wait(self, task: Task, request: Request) -> None:
        """Until the task ends. Its body has been read, so the client's next message can only be that it has left."""
        ended = asyncio.wrap_future(task.outcome)
        left = asyncio.ensure_future(request.receive())
        either: list[asyncio.Future[Any]] = [ended, left]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
        if not ended.done():
            await run_in_threadpool(_delete, task.name, self._store, self._worker)
            raise ClientDisconnect
        if failure := ended.result():
            raise translated(failure)

    async def create_video(self, request: Request) -> Response:
        return reply(_shown((await self._generation("video", request)).job, request))

    async def create_images(self, request: Request) -> Response:
        task = await self._generation("image", request)
        if "respond-async" in request.headers.get("prefer", ""):
            return reply(_shown(task.job, request), 202)
        await self._wait(task, request)
        return await run_in_threadpool(self._images, task, request)

    def _images(self, task: Generation, request: Request) -> Response:
        job = task.job
        data = []
        for number in range(job.outputs):
            picture = {"url": _address(job, request) + f"?index={number}" * (number > 0)}
            if task.checked.inline:
                with _still_stored():
                    picture = {"b64_json": base64.b64encode(self._store.file(job, number).read_bytes()).decode()}
            data.append({**picture, "seed": job.settings["seed"] + number})
        shown = {name: _shown(job, request)[name] for name in ("id", "model", "size", "notes", "inference_time_s")}
        return reply({**shown, "created": int(job.created), "output_format": job.format, "data": data})

    def list_loras(self) -> Response:
        return reply(self._loras.listing())

    async def set_lora(self, request: Request) -> Response:
        return await self._change(await run_in_threadpool(self._loras.setting, await read_fields(request)), request)

    async def remove_loras(self, request: Request) -> Response:
        return await self._change(self._loras.removing(await read_fields(request)), request)

    async def _change(self, task: Task, request: Request) -> Response:
        await run_in_threadpool(self._worker.submit, task)
        await self._wait(task, request)
        return reply({"status": "ok", "notes": task.notes, **await run_in_threadpool(self._loras.listing)})


def _job_routes(kind: str, store: Store, worker: Worker) -> APIRouter:
    """Pictures have the same routes as videos."""
    router = APIRouter()

    def found(job_id: str, param: str | None = None) -> Job:
        if (job := store.get(job_id)) and job.kind == kind:
            return job
        message = f"there is no {kind} {job_id[:60]!r}; it may have been deleted, or have made way for newer ones"
        raise ApiError(404, "not_found", message, param)

    @router.get("")
    async def listing(
        request: Request,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        jobs = [job for job in store.jobs() if job.kind == kind][:: 1 if order == "asc" else -1]
        if after:
            jobs = jobs[jobs.index(found(after, "after")) + 1 :]
        data = [_shown(job, request) for job in jobs[:limit]]
        ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
        return reply({"object": "list", "data": data, **ends, "has_more": len(jobs) > limit})

    @router.get("/{job_id}")
    async def retrieve(request: Request, job_id: str) -> Response:
        return reply(_shown(found(job_id), request), headers=_POLL)

    @router.get("/{job_id}/content")
    def content(job_id: str, index: int = 0, variant: str = kind) -> Response:
        job = found(job_id)
        if variant != kind:
            raise invalid("variant", f"the only variant is {kind}")
        if not 0 <= index < job.outputs:
            raise invalid("index", f"index must be from 0 to {job.outputs - 1}")
        if job.status != "completed":
            state = f"failed: {job.error['message']}" if job.error else f"is {job.status.replace('_', ' ')}"
            raise ApiError(409, "not_completed", f"there is no content, since the job {state}")
        with _still_stored():
            status = (file := store.file(job, index)).stat()
        naming: dict[str, Any] = {"filename": f"{job.id}_{file.name}", "content_disposition_type": "inline"}
        return FileResponse(file, media_type=f"{kind}/{job.format}", stat_result=status, **naming)

    @router.delete("/{job_id}")
    def delete(job_id: str) -> Response:
        _delete(found(job_id).id, store, worker)
        return reply({"id": job_id, "object": f"{kind}.deleted", "deleted": True})

    return router


@contextlib.contextmanager
def _still_stored() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ApiError(404, "not_found", "the job's file has been deleted, or has made way for newer ones") from None


def _delete(name: str, store: Store, worker: Worker) -> None:
    worker.cancel(name)
    if job := store.get(name):
        store.remove(job)


def _address(job: Job, request: Request) -> str:
    return f"{request.base_url}v1/{job.kind}s/{job.id}/content"


def _shown(job: Job, request: Request) -> dict[str, Any]:
    """OpenAI's Video, and the settings."""
    status = job.status
    settings = job.settings
    timing = {"seconds": f"{settings['num_frames'] / settings['fps']:g}"} if job.kind == "video" else {}
    return {
        **{name: getattr(job, name) for name in ("id", "model", "prompt", "progress", "error", "inference_time_s")},
        "object": job.kind,
        "status": status,
        "created_at": int(job.created),
        "completed_at": job.ended and int(job.ended),
        "expires_at": None,
        "size": f"{settings['width']}x{settings['height']}",
        "n": job.outputs,
        "url": _address(job, request) if status == "completed" else None,
        "notes": job.notes,
        **timing,
        **settings,
    }


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)  # Only the metrics see it.
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = invalid(name := str(first["loc"][-1]), f"{name}: {first['msg']}")
    elif isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path'][:100]}: {error.detail}"
        code = {404: "not_found", 405: "method_not_allowed"}.get(error.status_code, "invalid_body")
        error = ApiError(error.status_code, code, message, headers=dict(error.headers or {}))
    return translated(error).response()
