"""Refusals and failures, in the shape that OpenAI's clients read."""

import json
import re
from collections.abc import Callable
from typing import Any

from fastapi import Response

from ..errors import InputError, RunError, first_line
from ..options import SamplingOptions, option_names, sglang

MAX_NOTES = 16
# The runner names an option as "keyword (--flag)" or as "--flag", and a client has neither flags nor paths.
_OPTION = re.compile(r"(\w+) \(--[\w-]+\)|(?<![\w'-])--([a-z][\w-]*)")
_UPLOADS = {"mask_path": "mask", "last_image_path": "last_frame"}


class ApiError(Exception):
    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.headers = headers or {}

    def response(self) -> Response:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = "server_error" if self.status >= 500 else kinds.get(self.status, "invalid_request_error")
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        # Left to themselves, clients would repeat a job that was cancelled, or that fails the same way each time.
        retry = {"x-should-retry": "false"} if self.status in (409, 500) else {}
        return reply({"error": error}, self.status, self.headers | retry)


def reply(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """As ASCII, since a message may quote text that has no UTF-8 form."""
    return Response(json.dumps(content), status, headers, "application/json")


def invalid(param: str | None, message: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, code, message, param)


def over_limit(param: str, found: str, limit: int) -> ApiError:
    return invalid(param, f"{found}; this server's limit is {limit:,}", "limit_exceeded")


def cancelled() -> ApiError:
    return ApiError(409, "cancelled", "the job was cancelled")


def reworded(message: str, image_field: str = "input_reference") -> tuple[str, str | None]:
    """A message of the runner's in the names of a request's fields, and the first field that it names."""
    uploads = {**_UPLOADS, "image_path": image_field}
    named = []

    def field(option: re.Match[str]) -> str:
        name = option[1] or option[2].replace("-", "_")
        is_field = option[1] or name in option_names(SamplingOptions) or (option.start() == 0 and sglang.is_known(name))
        if not is_field:  # The operator's flag.
            return option[0]
        named.append(uploads.get(name, name))
        return named[-1]

    message = message.replace(") <image>", ")")  # An upload has no name of its own.
    return _OPTION.sub(field, message), next(iter(named), None)


def translated(error: BaseException, image_field: str = "input_reference") -> ApiError:
    """A new error, which keeps no traceback and so none of a failed job's tensors."""
    if isinstance(error, ApiError):
        return ApiError(error.status, error.code, error.message, error.param, error.headers)
    if isinstance(error, InputError):
        message, param = reworded(str(error), image_field)
        return invalid(param, message)
    if isinstance(error, RunError):
        return ApiError(500, "job_failed", getattr(error, "reason", str(error)))
    return ApiError(500, "internal_error", f"{type(error).__name__}: {first_line(error)}")


def collector(notes: list[str], image_field: str = "input_reference") -> Callable[[str], None]:
    """Keeps the pipeline's notes, such as that a prompt was cut short, for the client whose request caused them."""

    def collect(message: str) -> None:
        message, _ = reworded(message, image_field)
        if message not in notes and len(notes) < MAX_NOTES:
            notes.append(message)

    return collect
