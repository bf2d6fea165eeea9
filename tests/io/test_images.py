import http.server
import io
import threading
import time

import numpy as np
import pytest
from PIL import Image, ImageCms

from ditfuse import InputError
from ditfuse.io import images
from ditfuse.options import SamplingOptions
from ditfuse.runtime.request import parse_request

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
    assert seen(Image.new("RGB", (1, 1), "red"), icc_profile=b"junk").tolist() == [[RED]]


def size_and_picture(image, **given):
    rules = {"height": (16, 16), "width": (16, 16)}
    options, (picture,) = parse_request(
        SamplingOptions("", 480, 832), {"image_path": image, **given}, "m", ["image_path"], rules
    )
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
    with pytest.raises(InputError, match="cannot read the image"):
        images.load(str(tmp_path))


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
