import http.server
import io
import struct
import threading
import time
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps, PngImagePlugin, features

from ditfuse import InputError
from ditfuse.errors import DitfuseWarning
from ditfuse.io import images
from ditfuse.options import SamplingOptions
from ditfuse.runtime.request import parse_request
from ditfuse.serve import uploads

RED, WHITE = [255, 0, 0], [255, 255, 255]


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def seen(image, kind="PNG", **options):
    """From a file, which must agree with the same file opened by the caller."""
    data = encoded(image, kind, **options)
    pixels = np.array(images.decode(data, "x"))
    assert np.array_equal(pixels, images.load(Image.open(io.BytesIO(data))))
    return pixels.astype(int)


def sideways_photo():
    image, exif = Image.new("RGB", (48, 32)), Image.Exif()
    image.paste("red", (0, 0, 16, 16))
    exif[0x0112] = 6
    return image, {"kind": "JPEG", "exif": exif, "quality": 100, "subsampling": 0}


def test_exif_rotation():
    image, options = sideways_photo()
    pixels = seen(image, **options)
    assert pixels.shape == (48, 32, 3)
    assert np.abs(pixels[4, -4] - RED).max() < 4 and pixels[4, 4].max() < 4


def test_transparency_shows_white():
    rgba = Image.fromarray(np.uint8([[[*RED, 0], [*RED, 255], [0, 0, 0, 128]]]))
    assert seen(rgba).tolist() == [[WHITE, RED, [127] * 3]]
    assert seen(Image.fromarray(np.uint8([[[9, 0], [9, 255]]]))).tolist() == [[WHITE, [9] * 3]]
    palette = Image.frombytes("P", (2, 1), bytes([0, 1]))
    palette.putpalette([0, 255, 0, *RED])
    for kind in ("PNG", "GIF"):
        assert seen(palette, kind, transparency=0).tolist() == [[WHITE, RED]]
    assert seen(Image.fromarray(np.uint8([[[1, 2, 3], RED]])), transparency=(1, 2, 3)).tolist() == [[WHITE, RED]]
    assert seen(Image.fromarray(np.uint16([[514, 257]])), transparency=514).tolist() == [[WHITE, [1] * 3]]


def test_cmyk_grey_and_one_bit():
    assert np.abs(seen(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG") - RED).max() < 4
    assert (seen(Image.new("L", (2, 2), 77)) == 77).all() and (seen(Image.new("1", (2, 2), 1)) == 255).all()


@pytest.mark.parametrize(("kind", "dtype"), [("PNG", "<u2"), ("TIFF", ">u2"), ("PPM", "<u2"), ("TIFF", "f4")])
def test_deep_grey_is_scaled(kind, dtype):
    ramp = np.linspace(0, 65535, 4096).round().reshape(64, 64)
    pixels = seen(Image.fromarray((ramp / 65535 if dtype == "f4" else ramp).astype(dtype)), kind)
    assert np.abs(pixels - ramp[..., None] / 257).max() <= 0.501


def test_a_colour_profile_is_followed_unless_damaged():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"tXYZ").replace(b"gXYZ", b"rXYZ").replace(b"tXYZ", b"gXYZ")
    assert np.abs(seen(Image.new("RGB", (1, 1), "lime"), icc_profile=swapped) - RED).max() < 4
    with pytest.warns(DitfuseWarning, match="the colour profile of .* cannot be read, and is ignored"):
        assert seen(Image.new("RGB", (1, 1), "red"), icc_profile=b"junk").tolist() == [[RED]]


PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8))
SIDEWAYS = (0x0112, 3, 1, 6)
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
HUGE = zlib.compress(b"workflow " * 140_000)


def exif_of(*entries):
    """Each is a tag, a type, a count, and a value or an offset."""
    return (
        b"II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(struct.pack("<HHII", *e) for e in entries) + bytes(4)
    )


def chunk(kind, body, checksum=None):
    return struct.pack(">I4s", len(body), kind) + body + struct.pack(">I", checksum or zlib.crc32(kind + body))


def png_with(*chunks, at=33):
    data = encoded(PHOTO)
    return data[:at] + b"".join(chunks) + data[at:]


def jpeg_with(*segments):
    data = encoded(PHOTO, "JPEG")
    return (
        data[:2] + b"".join(struct.pack(">BBH", 255, 224 + n, len(body) + 2) + body for n, body in segments) + data[2:]
    )


def tiff_with(*entries, **options):
    data = encoded(PHOTO, "TIFF", **options)
    (start,) = struct.unpack_from("<I", data, 4)
    own = struct.iter_unpack("<HHII", data[start + 2 :][: 12 * data[start]])
    return data[:4] + struct.pack("<I", len(data)) + data[8:] + exif_of(*sorted([*own, *entries]))[8:]


def notes_and_pixels(source):
    """Any warning but our own is an error, and nothing of Pillow's or Python's is left changed."""

    def settings():
        limits = PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY, Image.MAX_IMAGE_PIXELS
        return limits, ImageFile.LOAD_TRUNCATED_IMAGES, list(warnings.filters)

    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("error")
        warnings.simplefilter("always", DitfuseWarning)
        before = settings()
        image = images.decode(source, "x") if isinstance(source, bytes) else images.load(source)
        assert settings() == before
    return len(notes), np.array(image)


TURN = chunk(b"eXIf", exif_of(SIDEWAYS))
APP1_TURN = (1, b"Exif\0\0" + exif_of(SIDEWAYS))
# name: (the file, whether it is turned, whether a note says that something was ignored)
BAD_METADATA = {
    "PNG junk EXIF": (png_with(chunk(b"eXIf", b"junk junk")), False, True),
    "PNG EXIF that is not hex": (png_with(chunk(b"tEXt", b"Raw profile type exif\0\nexif\n2\nzz")), False, True),
    "PNG EXIF with a bad checksum": (png_with(chunk(b"eXIf", exif_of(SIDEWAYS), 1)), False, True),
    "PNG long text": (png_with(chunk(b"zTXt", b"workflow\0\0" + HUGE), TURN), True, False),
    "PNG long text after the pixels": (png_with(chunk(b"iTXt", b"k\0\1\0\0\0" + HUGE), TURN, at=-12), True, False),
    "PNG long XMP": (png_with(chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + HUGE), TURN), True, True),
    "PNG long profile": (png_with(chunk(b"iCCP", b"p\0\0" + HUGE), TURN), True, True),
    "PNG text with a bad checksum": (png_with(chunk(b"tEXt", b"k\0v", 1), TURN), True, False),
    "PNG text under Pillow's own name": (png_with(chunk(b"tEXt", b"transparency\0yes")), False, False),
    "PNG short chunks": (png_with(chunk(b"pHYs", b"1"), chunk(b"gAMA", b""), chunk(b"sRGB", b"")), False, False),
    "PNG good XMP": (png_with(chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP), chunk(b"sRGB", b"")), True, False),
    "JPEG junk EXIF": (jpeg_with((1, b"Exif\0\0junk junk")), False, True),
    "JPEG tag of a wrong type": (jpeg_with((1, b"Exif\0\0" + exif_of(SIDEWAYS, (0x011A, 2, 2, 65)))), True, False),
    "JPEG pointer to nowhere": (jpeg_with((1, b"Exif\0\0" + exif_of(SIDEWAYS, (0x8769, 4, 1, 10**6)))), True, False),
    "JPEG short profile": (jpeg_with((2, b"ICC_PROFILE\0"), APP1_TURN), True, True),
    "JPEG short segments": (jpeg_with((0, b"JFIF"), (13, b"Photoshop 3.0\08BIM\4\4"), APP1_TURN), True, False),
    "JPEG junk MPF": (jpeg_with((2, b"MPF\0junk junk"), APP1_TURN), True, False),
    "WEBP junk EXIF": (encoded(PHOTO, "WEBP", exif=b"junk junk"), False, True),
    "WEBP junk XMP": (encoded(PHOTO, "WEBP", xmp=b"\xff\0<"), False, False),
    "TIFF signed orientation": (tiff_with((0x0112, 8, 1, 6)), True, False),
    "TIFF text past the end": (tiff_with((270, 2, 99, 10**6), SIDEWAYS), True, False),
    "TIFF pointers to nowhere": (tiff_with((34665, 2, 2, 65), (40965, 4, 1, 10**6), SIDEWAYS), True, False),
    "TIFF resolution as text": (tiff_with((282, 2, 2, 65), (283, 2, 2, 65), (296, 3, 1, 3)), False, False),
    "TIFF XMP as a number": (tiff_with((700, 4, 1, 7), compression="tiff_lzw"), False, True),
}


@pytest.mark.parametrize("name", BAD_METADATA)
def test_bad_metadata_never_costs_the_picture(name):
    data, turned, noted = BAD_METADATA[name]
    clean = np.array(Image.open(io.BytesIO(encoded(PHOTO, name.split()[0]))))
    notes, pixels = notes_and_pixels(data)
    assert np.array_equal(pixels, np.rot90(clean, -1) if turned else clean)
    assert notes == noted


@pytest.mark.parametrize(
    "name",
    ["PNG junk EXIF", "PNG long text after the pixels", "PNG text under Pillow's own name", "TIFF pointers to nowhere"],
)
def test_nor_in_an_image_that_the_caller_opened(name):
    data = BAD_METADATA[name][0]
    assert np.array_equal(notes_and_pixels(Image.open(io.BytesIO(data)))[1], notes_and_pixels(data)[1])


def test_nor_in_an_upload():
    options = uploads.decoded({"input_reference": BAD_METADATA["PNG long text"][0]}, 1000)
    assert np.array_equal(options["image_path"], np.rot90(PHOTO, -1))


@pytest.mark.skipif("avif" not in features.get_supported_modules(), reason="this Pillow reads no AVIF")
def test_an_avif_with_junk_exif_is_still_turned():
    data = encoded(PHOTO, "AVIF", exif=exif_of((0x010F, 2, 2, 65), SIDEWAYS))
    clean = notes_and_pixels(data)[1]
    assert clean.shape == (24, 16, 3) and data.count(b"II*\0") == 1
    assert np.array_equal(notes_and_pixels(data.replace(b"II*\0", b"junk"))[1], clean)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF"])
def test_every_orientation_is_pillows(kind):
    for orientation in range(10):
        data = encoded(PHOTO, kind, exif=b"Exif\0\0" + exif_of((0x0112, 3, 1, orientation)))
        assert np.array_equal(images.decode(data, "x"), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_an_animation_gives_its_first_frame():
    assert np.array_equal(seen(PHOTO, save_all=True, append_images=[ImageOps.flip(PHOTO)]), PHOTO)


def size_and_picture(image, **given):
    rules = {"height": (16, 16), "width": (16, 16)}
    request = parse_request(
        SamplingOptions("", 480, 832), {"image_path": image, **given}, "m", ["image_path"], rules, 1
    )
    options, (picture,) = request.options, request.images
    return (options.width, options.height), images.cropped(picture, options.width, options.height)


def test_the_size_follows_the_upright_image(tmp_path):
    image, options = sideways_photo()
    (tmp_path / "photo.jpg").write_bytes(encoded(image, **options))
    assert size_and_picture(tmp_path / "photo.jpg")[0] == (512, 768)
    assert size_and_picture(image, height=64)[0] == (96, 64)
    assert size_and_picture(image, width=96)[0] == (96, 64)
    assert size_and_picture(Image.new("L", (9000, 1)))[0] == (8192, 16)


def test_another_shape_is_cropped_and_not_stretched():
    image = Image.new("RGB", (90, 30))
    image.paste("red", (30, 0, 60, 30))
    picture = size_and_picture(image, width=64, height=64)[1]
    assert picture.size == (30, 30) and (np.array(picture) == RED).all()


def test_broken_and_absurd_images(tmp_path, monkeypatch):
    noise = encoded(Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)))
    cases = {
        "is not an image": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n",
        "cut off or damaged": noise[:2000],
        "is 9000 x 9000; the limit": b"P5 9000 9000 255 ",
        "more than the limit of 80,000,000 pixels": b"P5 90000 90000 255 ",
        "larger than the limit": noise + bytes(2**20),
    }
    monkeypatch.setattr(images, "MAX_BYTES", 2**20)
    for message, data in cases.items():
        (tmp_path / "image.png").write_bytes(data)
        with pytest.raises(InputError, match=message):
            images.load(str(tmp_path / "image.png"))
    for path in (str(tmp_path), "~no-such-user/a.png"):
        with pytest.raises(InputError, match="cannot read the image"):
            images.load(path)
    with pytest.raises(InputError, match="cut off or damaged"):
        images.load(Image.open(io.BytesIO(noise[:2000])))


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.send_response({"/moved": 302, "/to-ftp": 302, "/absent": 404}.get(path, 200))
        self.send_header("Location", "/red" if path == "/moved" else f"ftp://{self.headers['Host']}/red")
        self.end_headers()
        try:
            self.wfile.write(encoded(Image.new("RGB", (1, 1), "red")))
            while path in ("/endless", "/slow"):
                self.wfile.write(bytes(2**16) if path == "/endless" else time.sleep(0.05) or b" ")
        except OSError:
            pass

    def log_message(self, *_):
        pass


def test_urls(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(images, "MAX_BYTES", 2**20)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        base = f"http://127.0.0.1:{server.server_port}"
        try:
            for path in ("/red 猫.png", "/moved"):
                assert np.array(images.load(base + path)).tolist() == [[RED]]
            refused = {"/absent?key=1": "/absent: HTTP Error 404", "/endless": "larger than", "/to-ftp": "unknown url"}
            for path, message in refused.items():
                with pytest.raises(InputError, match=message):
                    images.load(base + path)
            monkeypatch.setattr(images, "TIMEOUT_SECONDS", 0.3)
            with pytest.raises(InputError, match=r"did not arrive within 0\.3 seconds"):
                images.load(base + "/slow")
        finally:
            server.shutdown()
    assert images.describe("https://me:secret@example.org/a.png?key=1") == "https://example.org/a.png"
