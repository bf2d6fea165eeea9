"""The replies about jobs, as pydantic models, which also describe them in /openapi.json."""

from typing import Any, Literal

from fastapi import Request, Response
from pydantic import BaseModel, ConfigDict

from .errors import reply
from .record import Failure, Inputs, Job, Status


class ShownJob(BaseModel):
    """OpenAI's Video, for pictures too. It also has each of its settings, under the name of the request's field."""

    model_config = ConfigDict(extra="allow", title="Job")

    id: str
    object: Literal["video", "image"]
    model: str
    prompt: str
    status: Status
    progress: int
    error: Failure | None
    created_at: int
    completed_at: int | None
    expires_at: None
    inference_time_s: float | None
    size: str
    n: int
    url: str | None
    notes: list[str]
    inputs: Inputs | None
    server_settings: dict[str, Any]


class JobList(BaseModel):
    object: Literal["list"]
    data: list[ShownJob]
    first_id: str | None
    last_id: str | None
    has_more: bool


class Deleted(BaseModel):
    id: str
    object: str
    deleted: bool


class Picture(BaseModel):
    """It has one of url and b64_json."""

    seed: int
    url: str | None = None
    b64_json: str | None = None


class Pictures(BaseModel):
    id: str
    created: int
    model: str
    size: str
    output_format: str
    inference_time_s: float | None
    notes: list[str]
    data: list[Picture]


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class Error(BaseModel):
    """Only describes what `ApiError` sends."""

    error: ErrorDetail


def send(content: BaseModel, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return reply(content.model_dump(exclude_unset=True), status, headers)


def address(job: Job, request: Request) -> str:
    return f"{request.base_url}v1/{job.kind}s/{job.id}/content"


def shown(job: Job, request: Request) -> ShownJob:
    now = vars(job).copy()  # The worker may end it meanwhile.
    settings = job.settings
    copied = ("id", "model", "prompt", "status", "progress", "error", "inference_time_s", "notes", "inputs")
    fields = {
        **settings,
        **{name: now[name] for name in (*copied, "server_settings")},
        "object": job.kind,
        "created_at": int(job.created),
        "completed_at": None if now["ended"] is None else int(now["ended"]),
        "expires_at": None,
        "size": f"{settings['width']}x{settings['height']}",
        "n": job.outputs,
        "url": address(job, request) if now["status"] == "completed" else None,
    }
    if job.kind == "video":
        fields["seconds"] = f"{settings['num_frames'] / settings['fps']:g}"
    else:
        fields["output_format"] = job.format
    return ShownJob.model_construct(**fields)
