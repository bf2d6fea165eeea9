"""Edits, masks and last frames, through OpenAI's own client, against the same call in Python."""

import io
import json

import numpy as np
import openai
import pytest
from PIL import Image

import ditfuse
from serve.harness import data_uri, encoded, frames, hosted, pixels
from support.editing import blot, photo

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ditfuse.DitfuseWarning")
EDITS = "/v1/images/edits"
SMALL = {"width": 80, "height": 48, "num_inference_steps": 3, "reference_area": 64 * 64}
FIRST, SECOND = photo(131, 77), photo(67, 150, seed=2)
WHITE = blot(131, 77)
# As OpenAI's users make one: the picture itself, erased where it is to be redrawn.
ERASED = Image.merge("RGBA", [*FIRST.split(), WHITE.point(lambda level: 255 - level)])


def file(picture):
    return "a.png", encoded(picture)


@pytest.fixture(scope="module")
def editor(tiny):
    with ditfuse.load(tiny("qwen-image-edit-2511"), device="cpu") as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def editing(editor, tmp_path_factory):
    with hosted(editor, tmp_path_factory.mktemp("edits"), max_image_pixels=11_000) as api:
        yield api


def test_several_images_arrive_in_order_however_they_are_sent(editor, editing):
    expected, swapped = (
        editor.generate("cat", image_path=order, **SMALL).frames[0] for order in ([FIRST, SECOND], [SECOND, FIRST])
    )
    assert not np.array_equal(expected, swapped)
    images = editing.client().images
    reply = images.edit(prompt="cat", image=[file(FIRST), file(SECOND)], extra_body=SMALL)
    openai.types.ImagesResponse.model_validate(reply.to_dict())
    as_json = images.edit(prompt="cat", images=[{"image_url": data_uri(p)} for p in (FIRST, SECOND)], extra_body=SMALL)
    for made in (reply, as_json):
        assert np.array_equal(pixels(made.data[0].b64_json), expected)
    parts = [("prompt", "cat"), *SMALL.items(), ("image", encoded(FIRST)), ("image", data_uri(SECOND))]
    queued = editing.form(EDITS, parts, {"Prefer": "respond-async"})
    assert (queued.status, queued.json["inputs"]) == (202, {"images": 2, "mask": False, "last_frame": False})
    assert np.array_equal(pixels(editing.content(queued.json["id"])), expected)


def test_a_mask_is_transparent_or_else_white_where_it_redraws(editor, editing):
    options = {**SMALL, "strength": 0.9}
    expected, inverse = (
        editor.generate("cat", image_path=[FIRST, SECOND], mask_path=mask, **options).frames[0]
        for mask in (WHITE, ERASED.getchannel("A"))
    )
    assert not np.array_equal(expected, inverse)
    # A phone stores a picture on its side, with a tag that says so.
    turned = Image.Exif()
    turned[0x0112] = 6
    ERASED.transpose(Image.Transpose.ROTATE_90).save(sideways := io.BytesIO(), "PNG", exif=turned)
    for mask in (file(ERASED), file(WHITE), ("a.png", sideways.getvalue())):
        reply = editing.client().images.edit(
            prompt="cat", image=[file(FIRST), file(SECOND)], mask=mask, extra_body=options
        )
        assert np.array_equal(pixels(reply.data[0].b64_json), expected)
    job = editing.job(reply.id)
    assert (job["strength"], job["inputs"]) == (0.9, {"images": 2, "mask": True, "last_frame": False})


@pytest.mark.parametrize(
    ("uploads", "param", "words"),
    [
        ({"mask": encoded(blot(77, 131))}, "mask", "mask is 77 x 131, and the image is 131 x 77"),
        ({"mask": encoded(Image.new("RGBA", FIRST.size, "black"))}, "mask", "no white or transparent part"),
        ({"mask": encoded(ERASED)[:500]}, "mask", "cut off or damaged"),
        ({"mask": b"text"}, "mask", "not a PNG"),
        ({"image": [encoded(FIRST), b"text"]}, "image", "image 2 is not a PNG"),
        ({"image": [encoded(FIRST), encoded(photo(200, 100))]}, "image", "image 2 has 20,000 pixels"),
        ({"image": [encoded(FIRST)] * 5}, "image", "together; this server's limit is 44,000"),
        ({"image": [b""] * 40}, "image", "there are 40 images"),
        ({"image": encoded(photo(2000, 4))}, "image", "2000 x 4"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_upload_is_named(editing, uploads, param, words):
    before = editing.folders()
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        editing.client().images.edit(prompt="cat", **{"image": encoded(FIRST)} | uploads, extra_body=SMALL)
    assert refusal.value.param == param and editing.folders() == before


def test_an_editing_model_says_what_it_takes(editor, editing):
    (model,) = editing.ok("GET", "/v1/models")["data"]
    expected = {"needs_image": True, "takes_mask": True, "takes_strength": True, "takes_last_frame": False}
    assert (expected | {"max_images": editor.family.max_images, "task_type": "I2I"}).items() <= model.items()
    assert EDITS in editing.call("POST", "/v1/images/generations", {"prompt": "cat"}).error["message"]


def test_any_picture_model_redraws_one_image(host, load):
    pipeline = load("z-image")
    options = {"num_inference_steps": 4, "strength": 0.5}
    expected = pipeline.generate_many(["cat"], image_path=FIRST, num_outputs_per_prompt=2, **options)
    api = host(pipeline)
    request = {"prompt": "cat", "n": 2, "response_format": "url", "input_fidelity": "high", "extra_body": options}
    reply = api.client().images.edit(image=file(FIRST), **request)
    notes = ["input_fidelity has no effect on this server", "the image is 131 x 77, and is stretched to 128 x 64"]
    assert reply.size == "128x64" and reply.notes == notes
    for output, picture in zip(expected, reply.data, strict=True):
        assert np.array_equal(pixels(api.call("GET", picture.url.removeprefix(api.url)).body), output.frames[0])
    with pytest.raises(openai.BadRequestError, match="there are 2 images; Z-Image takes 1"):
        api.client().images.edit(image=[file(FIRST), file(SECOND)], **request)


def test_a_video_takes_its_first_and_last_frame_as_files_or_data_uris(host, load, tmp_path):
    pipeline = load("wan2.2-i2v")
    options = {"width": 80, "height": 48, "num_frames": 5, "num_inference_steps": 2}
    both, only_first = (
        frames(pipeline.generate("cat", image_path=FIRST, **last, **options).save(tmp_path / "own.mp4").read_bytes())
        for last in ({"last_image_path": SECOND}, {})
    )
    assert not np.array_equal(both, only_first)
    api = host(pipeline)
    files = [("input_reference", encoded(FIRST)), ("last_frame", encoded(SECOND))]
    uploaded = api.form("/v1/videos", [("prompt", "cat"), *options.items(), *files]).json
    uris = {"input_reference": {"image_url": data_uri(FIRST)}, "last_frame": data_uri(SECOND)}
    inline = api.client().videos.create(prompt="cat", extra_body=options | uris)
    assert all(np.array_equal(frames(api.content(name)), both) for name in (uploaded["id"], inline.id))
    assert uploaded["inputs"] == {"images": 1, "mask": False, "last_frame": True}
    assert "base64" not in json.dumps(api.job(inline.id)) and api.ok("GET", "/v1/models")["data"][0]["takes_last_frame"]
    error = api.form("/v1/videos", [("prompt", "cat"), ("num_frames", 1), *files]).error
    assert error["param"] == "last_frame" and "with a last_frame, a video" in error["message"]
