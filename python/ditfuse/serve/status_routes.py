"""The routes that tell of the server and its model. Those outside /v1 have SGLang's shapes."""

import prometheus_client
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from .._version import __version__
from ..runtime.distributed.degrees import Degrees
from .errors import reply
from .metrics import Metrics
from .model import ServedModel
from .worker import Worker


def status_routes(model: ServedModel, degrees: Degrees, worker: Worker, metrics: Metrics) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    @router.get("/health_generate", name="health_generate")
    async def health() -> Response:
        """Whether it takes jobs. Nothing is generated."""
        if closed := worker.closed:
            return reply({"status": closed.code}, 503)
        return reply({"status": "ok"})

    @router.get("/liveness")
    async def liveness() -> Response:
        """200 for as long as it answers at all."""
        return reply({"status": "ok"})

    @router.get("/metrics", response_class=PlainTextResponse, name="metrics")
    def prometheus() -> Response:
        return Response(prometheus_client.generate_latest(metrics.registry), media_type="text/plain; version=0.0.4")

    @router.get("/v1/models")
    async def list_models() -> Response:
        return reply({"object": "list", "data": [model.card()]})

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        model.check_name(name)
        return reply(model.card())

    @router.get("/models")
    async def model_summary() -> Response:
        return reply(model.summary())

    @router.get("/model_info")
    @router.get("/v1/model_info", name="v1_model_info")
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

    @router.get("/server_info")
    async def server_info() -> Response:
        names = {"model_path": model.name, "served_model_name": model.name}
        return reply({**names, "tp_size": degrees.tp, "dp_size": degrees.dp, "version": __version__})

    return router
