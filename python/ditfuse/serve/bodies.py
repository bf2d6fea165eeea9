"""From a JSON or form body to named values."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from ..errors import first_line
from .errors import ApiError, invalid

MAX_TEXT_BYTES = 2**20
_BASE64 = re.compile(rb"base64,[A-Za-z0-9+/=\\\r\n]*")
# As OpenAI's clients write lists and objects in a form: name[], name[key] and name[][key].
_NESTED = re.compile(r"(\w+)(\[\])?(?:\[(\w+)\])?")
_REPEATABLE = ("image", "block_prompts", "shot_prompts", "shot_durations", "lora")


async def read_fields(request: Request) -> dict[str, Any]:
    """Without those that are null. A file's value is its bytes; its name is never used."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind == "multipart/form-data":
        async with request.form(max_files=64, max_part_size=2**30) as form:  # The guard bounds the whole body.
            parts = [(name, v if isinstance(v, str) else await v.read()) for name, v in form.multi_items()]
        return await run_in_threadpool(_from_form, parts)
    body = await request.body()
    if body and kind != "application/json":
        message = "send the body with 'Content-Type: application/json', or as multipart/form-data"
        raise ApiError(415, "unsupported_media_type", message)
    return await run_in_threadpool(_from_json, body)


def _check_text(written: bytes) -> None:
    """Parsed text takes far more time and memory than a picture of the same length."""
    if len(written) > MAX_TEXT_BYTES and len(_BASE64.sub(b"", written)) > MAX_TEXT_BYTES:
        message = f"apart from its images, the request is larger than this server's limit of {MAX_TEXT_BYTES >> 20} MiB"
        raise ApiError(413, "body_too_large", message)


def _from_json(body: bytes) -> dict[str, Any]:
    _check_text(body)
    try:
        fields = json.loads(body or b"{}", object_pairs_hook=_once)
    except (ValueError, RecursionError) as error:
        raise invalid(None, f"the body is not valid JSON: {first_line(error)}", "invalid_json") from None
    if not isinstance(fields, dict):
        raise invalid(None, "the body must be a JSON object", "invalid_json")
    return fields


def _once(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise invalid(name[:60], f"{name[:60]} is given twice")
        fields[name] = value
    return {name: value for name, value in fields.items() if value is not None}


def _from_form(parts: Sequence[tuple[str, str | bytes]]) -> dict[str, Any]:
    _check_text(" ".join(value for _, value in parts if isinstance(value, str)).encode(errors="replace"))
    columns: dict[str, dict[str | None, list[Any]]] = {}  # each field's values, by the key that they are under
    lists = set()
    for written, value in parts:
        nested = _NESTED.fullmatch(written)
        name, brackets, key = nested.groups() if nested else (written, None, None)
        values = columns.setdefault(name, {}).setdefault(key, [])
        values.append(value)
        if brackets or (len(values) > 1 and name in _REPEATABLE):
            lists.add(name)
    items = {name: _items(name, its_columns) for name, its_columns in columns.items()}
    singles = _once((name, item) for name in items if name not in lists for item in items[name])
    return singles | {name: items[name] for name in lists}


def _items(name: str, columns: dict[str | None, list[Any]]) -> list[Any]:
    if list(columns) == [None]:
        return columns[None]
    # Clients send all of one key's values together, so a gap leaves no trace of which item had it.
    if None in columns or len(set(map(len, columns.values()))) > 1:
        raise invalid(name[:60], f"in a form, each item of {name[:60]} needs the same keys; or send it as JSON text")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
