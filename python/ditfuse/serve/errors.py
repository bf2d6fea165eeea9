"""Refusals and failures, in the shape that OpenAI's clients read."""

import json
import re
from collections.abc import Callable
from typing import Any

from fastapi import Response

from ..errors import InputError, RunError, first_line

MAX_NOTES = 16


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


def translated(error: BaseException) -> ApiError:
    """A new error, which keeps no traceback and so none of a failed job's tensors."""
    if isinstance(error, ApiError):
        return ApiError(error.status, error.code, error.message, error.param, error.headers)
    if isinstance(error, InputError):
        # The runner names an option as "keyword (--flag)", and a client has no flags.
        message = re.sub(r"\bimage_path(?= \(--)", "input_reference", str(error))
        named = re.search(r"(\w+) \(--[\w-]+\)", message)
        return invalid(named[1] if named else None, re.sub(r" \(--[\w-]+\)", "", message))
    if isinstance(error, RunError):
        return ApiError(500, "job_failed", getattr(error, "reason", str(error)))
    return ApiError(500, "internal_error", f"{type(error).__name__}: {first_line(error)}")


def collector(notes: list[str]) -> Callable[[str], None]:
    """Keeps the pipeline's notes, such as that a prompt was cut short, for the client whose request caused them."""

    def collect(message: str) -> None:
        if message not in notes and len(notes) < MAX_NOTES:
            notes.append(message)

    return collect
