"""Input images, as the user sees them: upright, opaque, 8-bit sRGB."""

import contextlib
import io
import queue
import re
import threading
import time
import urllib.parse
import urllib.request
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..errors import InputError, first_line

MAX_BYTES = 64 * 2**20
MAX_PIXELS = 80_000_000
TIMEOUT_SECONDS = 30.0
BACKGROUND = "white"
# Pillow opens others too, some by starting another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "GIF", "BMP", "PPM")


def is_url(source: str) -> bool:
    return re.match("https?://", source, re.IGNORECASE) is not None


def describe(source: "str | Image.Image") -> str:
    """For messages and saved settings, so without a URL's password or query."""
    if not isinstance(source, str):
        return "<image>"
    return re.sub(r"(?<=//)[^/]*@|[?#].*", "", source) if is_url(source) else source


def load(source: "str | Image.Image") -> Image.Image:
    if isinstance(source, str):
        return decode(_fetch(source) if is_url(source) else _read(source), describe(source))
    return _as_seen(source, describe(source))


def decode(data: bytes, label: str) -> Image.Image:
    if len(data) > MAX_BYTES:
        raise InputError(f"{label} is larger than the limit of {MAX_BYTES >> 20} MiB")
    Image.init()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError:
        raise InputError(f"{label} has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception:  # Each decoder has its own way to fail.
        raise InputError(f"{label} is not an image in one of these formats: {', '.join(_FORMATS)}") from None
    return _as_seen(image, label)


def _read(path: str) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the image {path}: {error.strerror} (give a file or an http(s) URL)") from None


def _fetch(url: str) -> bytes:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    outcome = queue.SimpleQueue[bytes | Exception]()

    def download() -> None:
        # With no other handlers, a redirect cannot leave http(s).
        opener = urllib.request.OpenerDirector()
        for kind in ("Proxy", "Unknown", "HTTP", "HTTPS", "HTTPRedirect", "HTTPDefaultError"):
            opener.add_handler(getattr(urllib.request, kind + "Handler")())
        opener.add_handler(urllib.request.HTTPErrorProcessor())
        opener.addheaders = [("User-Agent", "ditfuse")]
        data = bytearray()
        try:
            with opener.open(urllib.parse.quote(url, "%/:=&?~#+!$,;'@()*[]"), timeout=TIMEOUT_SECONDS) as response:
                while len(data) <= MAX_BYTES and (chunk := response.read1(2**20)):
                    if time.monotonic() > deadline:
                        return
                    data += chunk
            outcome.put(bytes(data))
        except Exception as error:  # Sockets, TLS and HTTP share no base class.
            outcome.put(error)

    # A socket's timeout bounds each wait. Only a thread that can be left behind bounds the whole.
    threading.Thread(target=download, daemon=True).start()
    try:
        result = outcome.get(timeout=TIMEOUT_SECONDS)
    except queue.Empty:
        raise InputError(f"{describe(url)} did not arrive within {TIMEOUT_SECONDS:g} seconds") from None
    if isinstance(result, Exception):
        raise InputError(f"cannot fetch {describe(url)}: {first_line(result)}")
    return result


def _as_seen(image: Image.Image, label: str) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(f"{label} is {image.width} x {image.height}; the limit is 1 to {MAX_PIXELS:,} pixels")
    try:
        image.load()
        image = _eight_bit(ImageOps.exif_transpose(image))
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        flat = Image.new("RGB", image.size, BACKGROUND)
        flat.paste(_srgb(image), mask=alpha)
        return flat
    except Exception as error:  # As in `decode`.
        raise InputError(f"{label} is cut off or damaged: {first_line(error)}") from None


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow would clip deep greys instead of scaling them."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))
    white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
    grey = Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))
    if isinstance(hidden := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray(np.where(values == hidden, 0, 255).astype(np.uint8)))
    return grey


def _srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGBA").convert("L" if image.mode == "LA" else "RGB")
    if profile:
        # Viewers ignore a profile that is damaged or does not fit, and so do we.
        with contextlib.suppress(Exception):
            from PIL import ImageCms

            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            image = converted or image
    return image.convert("RGB")


def cropped(image: Image.Image, width: int, height: int) -> Image.Image:
    """The largest centred part that has this shape."""
    columns = max(min(image.width, image.height * width // height), 1)
    rows = max(min(image.height, image.width * height // width), 1)
    left = (image.width - columns) // 2
    top = (image.height - rows) // 2
    return image.crop((left, top, left + columns, top + rows))
