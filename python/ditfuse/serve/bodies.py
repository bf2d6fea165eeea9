"""From a JSON or form body to named values, and from an upload to a picture."""

import json
from collections.abc import Collection, Iterable
from typing import Any

from fastapi import Request
from PIL import Image

from ..errors import InputError, first_line, suggestion
from ..io import images
from ..options import refuse
from ..options.unsupported import UNSUPPORTED
from .errors import ApiError, invalid, over_limit

UPLOAD = "input_reference"
NO_PATHS = f"this server opens no path or URL for a client; upload an image as a multipart file named {UPLOAD}"


async def read_fields(request: Request) -> dict[str, Any]:
    """Without those that are null. A file's value is its bytes; its name is never used."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind == "multipart/form-data":
        async with request.form(max_files=1, max_fields=64) as form:
            return _once([(name, v if isinstance(v, str) else await v.read()) for name, v in form.multi_items()])
    body = await request.body()
    if body and kind != "application/json":
        message = "send the body with 'Content-Type: application/json', or as multipart/form-data"
        raise ApiError(415, "unsupported_media_type", message)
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


def refuse_unknown(fields: dict[str, Any], known: Collection[str]) -> None:
    for name in fields:
        if name in known:
            continue
        if name in UNSUPPORTED:
            refuse(name, fields[name], [])  # Passes a value that asks for what happens anyway.
            continue
        shown = name[:60]
        locates = name.endswith(("_path", "_url", "_url]", "file_id]"))
        hint = f": {NO_PATHS}" if locates else suggestion(shown, known)
        raise invalid(shown, f"this route has no field {shown}{hint}", "unknown_parameter")


def uploaded_picture(data: Any, max_pixels: int) -> Image.Image:
    if not isinstance(data, bytes):
        raise invalid(UPLOAD, NO_PATHS)
    try:
        # Only the header: a small file can hold a huge picture.
        width, height = images.open_header(data, ("PNG", "JPEG", "WEBP"))[0].size
    except Image.DecompressionBombError:
        raise over_limit(UPLOAD, f"{UPLOAD} has too many pixels", max_pixels) from None
    except Exception:  # Each decoder has its own way to fail.
        raise invalid(UPLOAD, f"{UPLOAD} is not a PNG, JPEG or WebP image") from None
    if width * height > max_pixels:
        raise over_limit(UPLOAD, f"{UPLOAD} has {width * height:,} pixels", max_pixels)
    try:
        return images.decode(data, UPLOAD)
    except InputError as error:
        raise invalid(UPLOAD, str(error)) from None
