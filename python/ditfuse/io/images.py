"""Input images, as the user sees them: upright, opaque, 8-bit sRGB."""

import contextlib
import io
import os
import queue
import re
import threading
import time
import urllib.parse
import urllib.request
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import ExifTags, Image

from ..errors import InputError, first_line, note
from .image_metadata import without_unreadable

MAX_BYTES = 64 * 2**20
MAX_PIXELS = 80_000_000
TIMEOUT_SECONDS = 30.0
BACKGROUND = "white"
# Pillow opens others too, some by starting another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "GIF", "BMP", "PPM")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def is_url(source: str) -> bool:
    return re.match("https?://", source, re.IGNORECASE) is not None


def describe(source: "str | Image.Image") -> str:
    """For messages and saved settings, so without a URL's password or query."""
    if not isinstance(source, str):
        return "<image>"
    return re.sub(r"(?<=//)[^/]*@|[?#].*", "", source) if is_url(source) else source


def load(source: "str | Image.Image", keeps_alpha: bool = False) -> Image.Image:
    if isinstance(source, str):
        return decode(_fetch(source) if is_url(source) else _read(source), describe(source), keeps_alpha)
    file = getattr(source, "fp", None)  # Pillow keeps it until the pixels have been read.
    try:
        return _as_seen(source, describe(source), keeps_alpha)
    except InputError:
        if file is None or file.closed or source.tell():
            raise
    file.seek(0)  # Pillow may have stopped at metadata that follows the pixels.
    return decode(file.read(MAX_BYTES + 1), describe(source), keeps_alpha)


def load_mask(source: "str | Image.Image", size: tuple[int, int]) -> Image.Image:
    """Grey, and white where an image of this size is redrawn. Editors save an alpha channel that hides nothing."""
    image = load(source, keeps_alpha=True)
    label = f"mask_path (--mask-path) {describe(source)}"
    # A scaled copy fits, if each side is right to within a pixel.
    if abs(image.width * size[1] - image.height * size[0]) >= max(*size, *image.size):
        raise InputError(f"{label} is {image.width} x {image.height}, and the image is {size[0]} x {size[1]}")
    shade = np.asarray(image.convert("L"))
    clear = 255 - np.asarray(image.convert("RGBA").getchannel("A"))
    if clear.max() < 128 and shade.max() < 128:
        raise InputError(f"{label} has no white or transparent part, so nothing would be redrawn")
    if clear.max() < 128:
        return Image.fromarray(shade)
    if clear.min() < 128 and shade[clear < 128].min() >= 128:
        note(f"{label} is white on transparent; the transparent part is redrawn, and the white is kept")
    return Image.fromarray(clear)


def decode(data: bytes, label: str, keeps_alpha: bool = False) -> Image.Image:
    if len(data) > MAX_BYTES:
        raise InputError(f"{label} is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        image, lost = open_header(data)
    except Image.DecompressionBombError:
        raise InputError(f"{label} has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception:  # Each decoder has its own way to fail.
        raise InputError(f"{label} is not an image in one of these formats: {', '.join(_FORMATS)}") from None
    seen = _as_seen(image, label, keeps_alpha)
    if lost:
        _note_unreadable(label, "EXIF, XMP or colour profile")
    return seen


def open_header(data: bytes, formats: Sequence[str] = _FORMATS) -> tuple[Image.Image, bool]:
    """No pixel is decoded yet. The flag says that metadata which matters was left out. Raises Pillow's errors."""
    Image.init()
    with _pillow_quiet():
        readable, lost = without_unreadable(data)
        return Image.open(io.BytesIO(readable), formats=[name for name in formats if name in Image.OPEN]), lost


@contextlib.contextmanager
def _pillow_quiet() -> Iterator[None]:
    """It warns of odd metadata and of large pictures, which under `-W error` would cost the picture."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def _note_unreadable(label: str, what: str) -> None:
    note(f"the {what} of {label} cannot be read, and is ignored")


def _read(path: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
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


def _as_seen(image: Image.Image, label: str, keeps_alpha: bool) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(f"{label} is {image.width} x {image.height}; the limit is 1 to {MAX_PIXELS:,} pixels")
    unreadable: list[str] = []
    try:
        with _pillow_quiet():
            image.load()
            image = _eight_bit(_upright(image, unreadable))
            alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
            flat = Image.new("RGB", image.size, BACKGROUND)
            flat.paste(_srgb(image, unreadable), mask=None if keeps_alpha else alpha)
            if keeps_alpha and alpha:
                flat.putalpha(alpha)
    except Exception as error:  # As in `decode`.
        raise InputError(f"{label} is cut off or damaged: {first_line(error)}") from None
    for what in unreadable:
        _note_unreadable(label, what)
    return flat


def _upright(image: Image.Image, unreadable: list[str]) -> Image.Image:
    """ImageOps.exif_transpose also writes the other tags out again, and fails on any that is malformed."""
    try:
        Image.Exif().load(image.info.get("exif") or b"")  # A JPEG has already tried this, and hidden the failure.
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # As in `decode`.
        unreadable.append("EXIF")
        orientation = None
    method = _UPRIGHT.get(orientation or 1)
    return image if method is None else image.transpose(method)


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


def _srgb(image: Image.Image, unreadable: list[str]) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGBA").convert("L" if image.mode == "LA" else "RGB")
    if profile:
        # Viewers ignore a profile that is damaged or does not fit, and so do we.
        try:
            from PIL import ImageCms

            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            image = converted or image
        except Exception:  # As in `decode`.
            unreadable.append("colour profile")
    return image.convert("RGB")


def cropped(image: Image.Image, width: int, height: int) -> Image.Image:
    """The largest centred part that has this shape."""
    columns = max(min(image.width, image.height * width // height), 1)
    rows = max(min(image.height, image.width * height // width), 1)
    left = (image.width - columns) // 2
    top = (image.height - rows) // 2
    return image.crop((left, top, left + columns, top + rows))
