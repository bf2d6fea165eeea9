"""Joins the routes into one app. Whatever can wait for a disk or a lock runs in a thread, so /health always answers."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from .._version import __version__
from ..errors import InputError, RunError
from ..runtime.pipeline import Pipeline
from .errors import ApiError, invalid, reply, translated
from .guard import Guard
from .job_routes import job_routes
from .metrics import Metrics
from .model import ServedModel
from .openapi import described
from .options import ServeOptions
from .replies import Error
from .status_routes import status_routes
from .store import Store
from .work_routes import WorkRoutes
from .worker import Worker

_PAGE_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_ERRORS = (ApiError, InputError, RunError, HTTPException, RequestValidationError, ClientDisconnect, Exception)


class Routes:
    def __init__(
        self, pipeline: Pipeline, options: ServeOptions, store: Store, worker: Worker, metrics: Metrics
    ) -> None:
        self._options = options
        self._metrics = metrics
        model = ServedModel(pipeline, options)
        self._work = WorkRoutes(pipeline, model, options, store, worker, metrics)
        self._routers = [
            status_routes(model, pipeline.degrees, worker, metrics),
            self._work.router(),
            job_routes(store, worker),
        ]
        metrics.stored_jobs.set_function(lambda: len(store.jobs()))
        metrics.stored_bytes.set_function(store.size)

    def app(self) -> ASGIApp:
        options = self._options
        app = FastAPI(
            title="ditfuse",
            version=__version__,
            openapi_url=None,  # With it come documentation pages that load from a CDN.
            redirect_slashes=False,
            responses={"default": {"model": Error, "description": "A refusal or a failure"}},
            generate_unique_id_function=lambda route: route.name,
        )
        for router in self._routers:
            app.include_router(router)

        @app.get("/openapi.json", include_in_schema=False)
        def openapi() -> Response:
            return reply(described(app, self._work.bodies, bool(options.api_key)))

        page = _page() if options.webui or options.webui_port is not None else {}
        for path, file in page.items():
            app.add_route(path, file, ["GET"])  # type: ignore[arg-type]
        for error in _ERRORS:
            app.add_exception_handler(error, _refusal)
        return Guard(app, options, page, self._metrics)


def _page() -> dict[str, Response]:
    files = [file for file in Path(__file__).with_name("static").iterdir() if file.suffix in _PAGE_TYPES]
    return {
        "/" + file.name.removesuffix("index.html"): Response(file.read_bytes(), media_type=_PAGE_TYPES[file.suffix])
        for file in files
    }


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)  # Only the metrics see it.
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = invalid(name := str(first["loc"][1]), f"{name}: {first['msg']}")
    elif isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path'][:100]}: {error.detail}"
        code = {404: "not_found", 405: "method_not_allowed"}.get(error.status_code, "invalid_body")
        error = ApiError(error.status_code, code, message, headers=dict(error.headers or {}))
    return translated(error).response()
