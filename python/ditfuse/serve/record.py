"""A job, and its job.json."""

import dataclasses
import json
import time
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, TypeAdapter, ValidationError
from typing_extensions import NotRequired, TypedDict

# Of job.json and the folder's layout. Raise it when a name is added or changes its meaning.
# Version 1 had no inputs, no server_settings and no param in an error.
FORMAT_VERSION = 2
Status = Literal["queued", "in_progress", "completed", "failed"]


class NewerFormatError(Exception):
    """Its argument is the version."""


class Inputs(TypedDict):
    """What was uploaded. The files themselves are not kept."""

    images: int
    mask: bool
    last_frame: bool


class Failure(TypedDict):
    code: str
    message: str
    param: NotRequired[str | None]


@dataclasses.dataclass(eq=False)
class Job:
    id: str
    model: str
    prompt: str
    settings: dict[str, Any]  # under the names of a request's fields, with the defaults filled in
    format: Literal["mp4", "png", "jpeg", "webp"]
    outputs: PositiveInt
    created: float = dataclasses.field(default_factory=time.time)
    ended: float | None = None
    status: Status = "queued"
    progress: Annotated[int, Field(ge=0, le=100)] = 0
    error: Failure | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    inference_time_s: float | None = None
    inputs: Inputs | None = None
    server_settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # the operator's, that change a result

    @property
    def kind(self) -> str:
        return self.id.partition("_")[0]

    def to_json(self, changes: dict[str, Any]) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **vars(self), **changes})

    @staticmethod
    def from_json(job_id: str, data: bytes) -> "Job":
        """Raises ValueError for a record that could not be listed or served."""
        record = json.loads(data)
        version = record.get("format_version") if isinstance(record, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError("it has no format version")
        if version > FORMAT_VERSION:
            raise NewerFormatError(version)
        try:
            job = _RECORDS.validate_python({**record, "id": job_id})
        except ValidationError as errors:
            first = errors.errors()[0]
            raise ValueError(f"{first['loc'][0]}: {first['msg']}") from None
        json.dumps(vars(job), allow_nan=False)  # A browser would refuse the whole list.
        for name in ("width", "height", *(("num_frames", "fps") if job.kind == "video" else ())):
            if type(value := job.settings.get(name)) is not int or not 0 < value < 2**31:
                raise ValueError(f"its settings have no valid {name}")
        if (job.ended is None) != (job.status in ("queued", "in_progress")):
            raise ValueError(f"it is {job.status}, and its end time is {job.ended}")
        return job


_RECORDS = TypeAdapter(Job)
