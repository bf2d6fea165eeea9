"""Pictures that clients send, as files or as data: URIs. No text of theirs ever reaches a loader of paths or URLs."""

import base64
import contextlib
import re
from collections.abc import Mapping
from typing import Any

from PIL import Image

from ..errors import InputError
from ..io import images
from .errors import invalid, over_limit

NO_PATHS = "this server opens no path or URL for a client; send an image as a multipart file, or as a data: URI"
# Each field, and the pipeline's option that it fills.
UPLOADS = {"input_reference": "image_path", "image": "image_path", "mask": "mask_path", "last_frame": "last_image_path"}
FULL_SIZE_UPLOADS = 4  # A request's pictures wait in memory, so together they may have the pixels of this many.


def file_bytes(name: str, value: Any) -> bytes:
    """Of an uploaded file, a data: URI, or OpenAI's {"image_url": URI}."""
    if isinstance(value, dict) and list(value) == ["image_url"]:
        value = value["image_url"]
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or value[:5].lower() != "data:":
        raise invalid(name, NO_PATHS)
    if start := re.match("[^,]{0,200};base64,", value, re.IGNORECASE):
        with contextlib.suppress(ValueError):
            return base64.b64decode(value[start.end() :] + "==")  # Some encoders leave the padding out.
    raise invalid(name, f"{name} is not a valid data: URI, such as data:image/png;base64,iVBOR...")


def decoded(fields: Mapping[str, Any], max_pixels: int) -> dict[str, Any]:
    """The pipeline's options for a request's uploads."""
    options: dict[str, Any] = {}
    total = 0
    for name in filter(fields.__contains__, UPLOADS):
        files = fields[name] if name == "image" else [fields[name]]
        pictures = []
        for number, data in enumerate(files):
            label = f"{name} {number + 1}" if len(files) > 1 else name
            total += _pixel_count(data, name, label, max_pixels)
            if total > FULL_SIZE_UPLOADS * max_pixels:
                raise over_limit(name, f"the uploads have {total:,} pixels together", FULL_SIZE_UPLOADS * max_pixels)
            pictures.append(_picture(data, name, label))
        options[UPLOADS[name]] = pictures if len(pictures) > 1 else pictures[0]
    return options


def _pixel_count(data: bytes, name: str, label: str, max_pixels: int) -> int:
    """From the header: a small file can hold a huge picture."""
    try:
        header, _ = images.open_header(data, ("PNG", "JPEG", "WEBP"))
    except Image.DecompressionBombError:
        raise over_limit(name, f"{label} has too many pixels", max_pixels) from None
    except Exception:  # Each decoder has its own way to fail.
        raise invalid(name, f"{label} is not a PNG, JPEG or WebP image") from None
    if (pixels := header.width * header.height) > max_pixels:
        raise over_limit(name, f"{label} has {pixels:,} pixels", max_pixels)
    return pixels


def _picture(data: bytes, name: str, label: str) -> Image.Image:
    try:
        return images.decode(data, label, keeps_alpha=name == "mask")  # OpenAI's are transparent where they redraw.
    except InputError as error:
        raise invalid(name, str(error)) from None
