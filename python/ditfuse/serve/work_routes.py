"""The routes that put work in the queue: videos, pictures, edits and changes of LoRA."""

import asyncio
import base64
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from ..runtime.pipeline import Pipeline
from . import schemas
from .bodies import read_fields
from .checks import RequestChecker
from .errors import reply, translated
from .generation import Generation
from .job_routes import discard, still_stored
from .loras import LoraRegistry
from .metrics import Metrics
from .model import ServedModel
from .openapi import PREFER, taking
from .options import ServeOptions
from .replies import Picture, Pictures, ShownJob, address, send, shown
from .status_replies import LoraChange, LoraList
from .store import Store
from .uploads import UPLOADS
from .worker import Task, Worker

_AT_ONCE: Any = {202: {"model": ShownJob, "description": "With `Prefer: respond-async`, the job at once"}}


class WorkRoutes:
    def __init__(
        self,
        pipeline: Pipeline,
        model: ServedModel,
        options: ServeOptions,
        store: Store,
        worker: Worker,
        metrics: Metrics,
    ) -> None:
        self._pipeline = pipeline
        self._store = store
        self._worker = worker
        self._metrics = metrics
        self._loras = LoraRegistry(pipeline, options.lora_dir)
        self._checker = RequestChecker(pipeline, model, self._loras, options.output_path)
        self._uploads = ThreadPoolExecutor(1)  # A picture is far larger than its file, so one is decoded at a time.
        self.bodies = [*self._checker.bodies, schemas.SetLora, schemas.MergeLora, schemas.UnmergeLora]

    def router(self) -> APIRouter:
        router = APIRouter(prefix="/v1")
        bodies = self._checker.bodies
        pictures: dict[str, Any] = {"response_model": Pictures, "responses": _AT_ONCE}
        router.post("/videos", openapi_extra=taking(bodies.video), response_model=ShownJob)(self.create_video)
        router.post("/images/generations", openapi_extra=taking(bodies.image, PREFER), **pictures)(self.create_images)
        router.post("/images/edits", openapi_extra=taking(bodies.edit, PREFER), **pictures)(self.edit_images)
        change = functools.partial(router.post, response_model=LoraChange)
        change("/set_lora", openapi_extra=taking(schemas.SetLora))(self.set_lora)
        change("/merge_lora_weights", openapi_extra=taking(schemas.MergeLora))(self.merge_loras)
        change("/unmerge_lora_weights", openapi_extra=taking(schemas.UnmergeLora))(self.unmerge_loras)
        router.get("/list_loras", response_model=LoraList)(self.list_loras)
        return router

    async def create_video(self, request: Request) -> Response:
        return send(shown((await self._submit("video", request)).job, request))

    async def create_images(self, request: Request) -> Response:
        return await self._pictures("image", request)

    async def edit_images(self, request: Request) -> Response:
        return await self._pictures("edit", request)

    def list_loras(self) -> Response:
        return reply(self._loras.listing())

    async def set_lora(self, request: Request) -> Response:
        """Replaces the LoRAs of all later jobs that name none."""
        return await self._change(schemas.SetLora, self._loras.setting, "the LoRAs are set", request)

    async def merge_loras(self, request: Request) -> Response:
        """Brings back the LoRAs that were last set, all at one strength."""
        return await self._change(schemas.MergeLora, self._loras.merging, "the LoRAs are merged", request)

    async def unmerge_loras(self, request: Request) -> Response:
        return await self._change(schemas.UnmergeLora, self._loras.unmerging, "no LoRA is merged", request)

    async def _submit(self, route: str, request: Request) -> Generation:
        fields = await read_fields(request)
        has_uploads = route == "edit" or any(name in fields for name in UPLOADS)
        if has_uploads:
            self._worker.check_room()
        pool = self._uploads if has_uploads else None
        checked = await asyncio.get_running_loop().run_in_executor(pool, self._checker.checked, route, fields)
        if await request.is_disconnected():
            raise ClientDisconnect
        task = Generation(checked, self._pipeline, self._loras, self._store, self._metrics)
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
            await run_in_threadpool(discard, task.name, self._store, self._worker)
            raise ClientDisconnect
        if failure := ended.result():
            raise translated(failure)

    async def _pictures(self, route: str, request: Request) -> Response:
        task = await self._submit(route, request)
        if "respond-async" in request.headers.get("prefer", ""):
            return send(shown(task.job, request), 202)
        await self._wait(task, request)
        return await run_in_threadpool(self._finished, task, request)

    def _finished(self, task: Generation, request: Request) -> Response:
        job = task.job
        data = []
        for number in range(job.outputs):
            picture = Picture(seed=job.settings["seed"] + number)
            if task.checked.inline:
                with still_stored():
                    picture.b64_json = base64.b64encode(self._store.file(job, number).read_bytes()).decode()
            else:
                picture.url = address(job, request) + f"?index={number}" * (number > 0)
            data.append(picture)
        shared = shown(job, request).model_dump(include=set(Pictures.model_fields))
        return send(Pictures(**shared, created=int(job.created), data=data))

    async def _change(
        self, body: type[BaseModel], task_for: Callable[[dict[str, Any]], Task], message: str, request: Request
    ) -> Response:
        fields = await read_fields(request)
        task = await run_in_threadpool(lambda: task_for(schemas.validated(body, fields)))
        await run_in_threadpool(self._worker.submit, task)
        await self._wait(task, request)
        listing = await run_in_threadpool(self._loras.listing)
        return reply({"status": "ok", "message": message, "notes": task.notes, **listing})
