"""The routes that tell of the server and its model. Those outside /v1 have SGLang's shapes."""

from typing import Any

import prometheus_client
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from .._version import __version__
from ..runtime.distributed.degrees import Degrees
from .errors import reply
from .metrics import Metrics
from .model import ServedModel
from .status_replies import Health, ModelCard, ModelInfo, ModelList, ModelSummary, ServerInfo
from .worker import Worker

_STOPPING: Any = {503: {"model": Health, "description": "It takes no more jobs"}}


def status_routes(model: ServedModel, degrees: Degrees, worker: Worker, metrics: Metrics) -> APIRouter:
    router = APIRouter()

    @router.get("/health", response_model=Health, responses=_STOPPING)
    @router.get("/health_generate", response_model=Health, responses=_STOPPING, name="health_generate")
    async def health() -> Response:
        """Whether it takes jobs. Nothing is generated."""
        if closed := worker.closed:
            return reply({"status": closed.code}, 503)
        return reply({"status": "ok"})

    @router.get("/liveness", response_model=Health)
    async def liveness() -> Response:
        """200 for as long as it answers at all."""
        return reply({"status": "ok"})

    @router.get("/metrics", response_class=PlainTextResponse, name="metrics")
    def prometheus() -> Response:
        return Response(prometheus_client.generate_latest(metrics.registry), media_type="text/plain; version=0.0.4")

    @router.get("/v1/models", response_model=ModelList)
    async def list_models() -> Response:
        return reply({"object": "list", "data": [model.card()]})

    @router.get("/v1/models/{name:path}", response_model=ModelCard)
    async def retrieve_model(name: str) -> Response:
        model.check_name(name)
        return reply(model.card())

    @router.get("/models", response_model=ModelSummary)
    async def model_summary() -> Response:
        return reply(model.summary())

    @router.get("/model_info", response_model=ModelInfo)
    @router.get("/v1/model_info", response_model=ModelInfo, name="v1_model_info")
    async def model_info() -> Response:
        summary = model.summary()
        abilities = {
            "is_generation": True,
            "model_type": "diffusion",
            "architectures": [summary["pipeline_class"]],
            "has_image_understanding": model.max_images > 0,
            "has_audio_understanding": False,
            "output_types": [model.kind.upper()],
            "is_image_gen": model.kind == "image",
        }
        return reply(summary | abilities)

    @router.get("/server_info", response_model=ServerInfo)
    async def server_info() -> Response:
        names = {"model_path": model.name, "served_model_name": model.name}
        return reply({**names, "tp_size": degrees.tp, "dp_size": degrees.dp, "version": __version__})

    return router
