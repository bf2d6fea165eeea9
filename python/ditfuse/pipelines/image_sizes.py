"""The sizes to which each reference pipeline scales the images that it is given."""

import math

from PIL import Image

Size = tuple[int, int]  # width, height
USUAL_AREA = 1024 * 1024
# Those that FLUX.1 Kontext was trained at. Each is also used turned on its side.
_KONTEXT = (672, 1568), (688, 1504), (720, 1456), (752, 1392), (800, 1328), (832, 1248), (880, 1184), (944, 1104)


def resized(image: Image.Image, size: Size) -> Image.Image:
    return image.resize(size, Image.Resampling.LANCZOS)


def floored(size: Size, multiple: int) -> Size:
    width, height = (max(side - side % multiple, multiple) for side in size)
    return width, height


def at_area(size: Size, area: int) -> Size:
    """The same shape, in multiples of 32."""
    aspect = size[0] / size[1]
    exact = math.sqrt(area * aspect)
    width, height = (32 * max(round(side / 32), 1) for side in (exact, exact / aspect))
    return width, height


def within_area(size: Size, area: int) -> Size:
    scale = min(math.sqrt(area / math.prod(size)), 1)
    width, height = (max(int(side * scale), 1) for side in size)
    return width, height


def kontext_size(size: Size) -> Size:
    width, height = floored(size, 16)
    trained = [*_KONTEXT, (1024, 1024), *((long, short) for short, long in reversed(_KONTEXT))]
    return min(trained, key=lambda candidate: abs(candidate[0] / candidate[1] - width / height))
