"""Takes out of an image file the metadata that Pillow cannot read, since it would refuse the pixels along with it."""

import io
import re
import struct
from collections.abc import Iterator

from PIL import Image

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
# Of all its other chunks, these can hold the orientation or the colour profile.
_PNG_WANTED = re.compile(rb"eXIf|iCCP|(?:tEXt|zTXt|iTXt)(?:exif|Raw profile type exif|XML:com\.adobe\.xmp)\0")
_JPEG_SEGMENT = re.compile(rb"\xff+([\xc0-\xcf\xdb-\xfe])(..)", re.DOTALL)
_JPEG_MOST_SEGMENTS = 300  # A colour profile may take 255.
_AVIF_EXIF_ITEM = re.compile(rb"(infe(?:\x02.{7}|\x03.{9}))Exif", re.DOTALL)
_TIFF_ORIENTATION, _TIFF_XMP, _TIFF_PROFILE = 274, 700, 34675
# Names, dates, resolution, and pointers to EXIF, GPS, IPTC and Photoshop's data.
_TIFF_UNWANTED = {269, 270, 271, 272, 282, 283, 285, 296, 305, 306, 315, 316, 33432, 33723, 34377, 34665, 34853, 40965}


def without_unreadable(data: bytes) -> tuple[bytes, bool]:
    """The file, and whether what was taken out might have turned or coloured the picture."""
    if data.startswith(_PNG):
        return _png(data)
    if data.startswith(b"\xff\xd8") and not _opens(data, "JPEG"):
        return _jpeg(data)
    if data.startswith((b"II", b"MM")):
        return _tiff(data)
    if data[4:8] == b"ftyp" and not _opens(data, "AVIF"):
        return _AVIF_EXIF_ITEM.sub(rb"\1none", data, count=1), False  # Its orientation has a box of its own.
    return data, False


def _opens(data: bytes, kind: str) -> bool:
    try:
        Image.open(io.BytesIO(data), formats=[kind])
    except Exception:  # Each decoder has its own way to fail.
        return False
    return True


def _readable(piece: bytes, kind: str, position: int) -> bool:
    """Tried by itself, in a picture of one pixel."""
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), kind)
    sample = file.getvalue()
    return _opens(sample[:position] + piece + sample[position:], kind)


def _png_chunks(data: bytes) -> Iterator[bytes]:
    start = len(_PNG)
    while start < len(data):
        end = start + 12 + int.from_bytes(data[start : start + 4], "big")
        yield data[start:end]
        start = len(data) if data[start + 4 : start + 8] == b"IEND" else end


def _png(data: bytes) -> tuple[bytes, bool]:
    pixels = []
    wanted = {}
    for chunk in _png_chunks(data):
        if chunk[4:8] in _PNG_PIXELS:
            pixels.append(chunk)
        elif found := _PNG_WANTED.match(chunk, 4):
            wanted[found[0]] = chunk
    kept = [chunk for chunk in wanted.values() if _readable(chunk, "PNG", position=33)]  # after the header
    return b"".join([_PNG, *pixels[:1], *kept, *pixels[1:]]), len(kept) < len(wanted)


def _jpeg(data: bytes) -> tuple[bytes, bool]:
    kept = [data[:2]]
    start = 2
    lost = False
    for _ in range(_JPEG_MOST_SEGMENTS):
        if not (found := _JPEG_SEGMENT.match(data, start)):
            break
        end = found.start(2) + int.from_bytes(found[2], "big")
        segment = data[start:end]
        if not b"\xe0" <= found[1] <= b"\xef" or _readable(segment, "JPEG", position=2):
            kept.append(segment)
        else:
            lost |= found[1] in (b"\xe1", b"\xe2")
        start = end
    return b"".join([*kept, data[start:]]), lost


def _tiff(data: bytes) -> tuple[bytes, bool]:
    """Pillow stops reading the directory at the first entry that points outside the file."""
    order = "<" if data.startswith(b"II") else ">"
    is_big = b"+" in data[2:4]
    count, offset, entry = (
        struct.Struct(order + form) for form in (("Q", "Q", "HHQQ") if is_big else ("H", "I", "HHII"))
    )
    (start,) = offset.unpack_from(data, offset.size)
    (total,) = count.unpack_from(data, start)
    first = start + count.size
    end = first + min(total, (len(data) - first) // entry.size) * entry.size
    kept = []
    lost = False
    for tag, kind, length, place in entry.iter_unpack(data[first:end]):
        is_bytes = kind in (1, 7) and (length <= offset.size or place + length <= len(data))
        is_integer = kind in (3, 4, 8, 9) and length == 1
        if (tag in (_TIFF_XMP, _TIFF_PROFILE) and not is_bytes) or (tag == _TIFF_ORIENTATION and not is_integer):
            lost = True
        elif tag not in _TIFF_UNWANTED:
            kept.append(entry.pack(tag, kind, length, place))
    directory = b"".join([count.pack(len(kept)), *kept]).ljust(end - start, b"\0")
    return data[:start] + directory + data[end:], lost
