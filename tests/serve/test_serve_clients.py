"""What OpenAI's own client gets from a real server process."""

import base64
import io
import json

import av
import numpy as np
import openai
import pytest
import torch
from PIL import Image

import ditfuse
from serve.harness import CLIP, ENDLESS, PROMPT, QUICK, encoded, eventually
from support.families import picture

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
SMALL = {"width": 64, "height": 64, "num_inference_steps": 3}


@pytest.fixture(autouse=True)
def _one_thread_like_the_server():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def frames(video):
    with av.open(io.BytesIO(video)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)))


def drawn(api, **fields):
    reply = api.ok("POST", "/v1/images/generations", {**QUICK, "response_format": "b64_json", **fields})
    return pixels(base64.b64decode(reply["data"][0]["b64_json"]))


def test_a_video_with_the_defaults_is_the_one_that_python_saves(api, demo, tmp_path):
    videos = api.client().videos
    video = videos.create_and_poll(prompt=PROMPT, model="demo")
    # OpenAI's type lists only its own sizes.
    openai.types.Video.model_validate({**api.job(video.id), "size": "1280x720"})
    assert (video.status, video.progress, video.size, video.seconds) == ("completed", 100, "64x64", "1.0625")
    assert (video.seed, video.num_inference_steps, video.fps, video.prompt) == (42, 20, 16, PROMPT)
    content = videos.download_content(video.id).read()
    assert np.array_equal(frames(content), frames(demo.generate(PROMPT).save(tmp_path / "own.mp4").read_bytes()))
    part = api.call("GET", f"/v1/videos/{video.id}/content", headers={"Range": "bytes=4-11"})
    assert (part.status, part.body, part.headers["Content-Type"]) == (206, content[4:12], "video/mp4")
    assert videos.delete(video.id).deleted and video.id not in api.folders()
    with pytest.raises(openai.NotFoundError, match="there is no video"):
        videos.retrieve(video.id)


@pytest.mark.parametrize(("seconds", "fps", "count"), [("1", 16, 17), ("0.5", 12, 5), ("0.01", 16, 1)])
def test_seconds_become_the_nearest_valid_frame_count(api, seconds, fps, count):
    video = api.client().videos.create(prompt=PROMPT, seconds=seconds, extra_body={**SMALL, "fps": fps})
    assert (video.num_frames, float(video.seconds)) == (count, pytest.approx(count / fps, 1e-5))
    assert frames(api.content(video.id)).shape == (count, 64, 64, 3)


def test_lists_turn_pages_in_either_order(api):
    made = [api.create(CLIP) for _ in range(3)]
    videos = api.client().videos
    assert [video.id for video in videos.list(limit=2)][:3] == made[::-1]
    assert [video.id for video in videos.list(limit=1, order="asc", after=made[0])] == made[1:]
    api.idle()


def test_pictures_equal_generate_inline_or_by_address(api, demo):
    images = api.client().images
    expected = demo.generate_many([PROMPT], **SMALL, num_frames=1, seed=7, num_outputs_per_prompt=2)
    request = {"prompt": PROMPT, "n": 2, "user": "someone", "extra_body": {**SMALL, "seed": 7}}
    inline, linked = images.generate(**request, response_format="b64_json"), images.generate(**request)
    openai.types.ImagesResponse.model_validate(inline.to_dict())
    assert not np.array_equal(expected[0].frames, expected[1].frames)
    for output, one, other in zip(expected, inline.data, linked.data, strict=True):
        assert one.seed == other.seed == output.seed
        assert np.array_equal(pixels(base64.b64decode(one.b64_json)), output.frames[0])
        assert np.array_equal(pixels(api.call("GET", other.url.removeprefix(api.url)).body), output.frames[0])


@pytest.mark.parametrize("kind", ["jpeg", "webp"])
def test_pictures_take_a_format_and_a_quality(api, kind):
    request = {"prompt": PROMPT, "output_format": kind, "extra_body": SMALL}
    made = [api.client().images.generate(**request, output_compression=quality) for quality in (0, 100)]
    poor, fine = (api.content(reply.id) for reply in made)
    assert Image.open(io.BytesIO(fine)).format == kind.upper() and len(poor) < len(fine)


def test_the_model_is_listed_with_its_defaults_and_limits(api):
    (model,) = api.client().models.list()
    openai.types.Model.model_validate(model.to_dict())
    assert (model.id, model.makes, model.defaults["num_frames"], model.limits["steps"]) == ("demo", "video", 17, 1000)
    assert api.client().models.retrieve("demo") == model
    with pytest.raises(openai.NotFoundError, match="runs demo"):
        api.client().videos.create(prompt=PROMPT, model="sora-2")


def test_deleting_cancels_and_the_next_job_equals_another_process(api, demo):
    cancelled, running = api.metric("ditfuse_jobs_total", outcome="cancelled"), api.create(ENDLESS)
    steps = api.metric("ditfuse_steps_total")
    eventually(lambda: api.metric("ditfuse_steps_total") > steps)
    assert api.job(running)["status"] == "in_progress" and api.ok("GET", "/health") == {"status": "ok"}
    assert api.call("GET", f"/v1/videos/{running}/content").error["code"] == "not_completed"
    api.client().videos.delete(running)
    assert np.array_equal(drawn(api), demo.generate(PROMPT, **SMALL, num_frames=1).frames[0])
    assert api.metric("ditfuse_jobs_total", outcome="cancelled") == cancelled + 1 and running not in api.folders()


def test_loras_are_set_listed_and_removed_without_a_trace(api, shelf):
    plain = drawn(api)
    fields = {"lora_path": ["ink", "chalk.safetensors"], "lora_nickname": ["a", "b"], "strength": [0.5, 1]}
    api.ok("POST", "/v1/set_lora", fields)
    refused = api.call("POST", "/v1/set_lora", {"lora_path": "torn"})
    assert refused.status == 400 and "torn" in refused.error["message"] and str(shelf) not in refused.error["message"]
    listing = api.ok("GET", "/v1/list_loras")
    active = [(lora["lora_nickname"], lora["lora_path"], lora["strength"]) for lora in listing["active"]]
    assert active == [("a", "ink.safetensors", 0.5), ("b", "chalk.safetensors", 1)]
    assert listing["available"] == ["chalk.safetensors", "ink.safetensors", "torn.safetensors"]
    changed, files = drawn(api), [shelf / "ink.safetensors", shelf / "chalk.safetensors"]
    api.create({**CLIP, "size": "48x64", "num_inference_steps": 2})
    assert api.ok("POST", "/v1/unmerge_lora_weights")["active"] == []
    assert np.array_equal(drawn(api), plain) and not np.array_equal(changed, plain)
    with ditfuse.load("demo", device="cpu", lora_path=files, lora_scale=[0.5, 1]) as own:
        assert np.array_equal(changed, own.generate(PROMPT, **SMALL, num_frames=1).frames[0])


def test_each_job_gets_its_own_notes_every_time(api):
    odd = {**CLIP, "prompt": "a raccoon", "negative_prompt": "red", "guidance_scale": 1}
    first, second, plain = (api.ended(name)["notes"] for name in [api.create(f) for f in (odd, odd, CLIP)])
    assert first == second and plain == []
    assert "negative prompt has no effect" in first[0] and "knows only these words" in first[1]


def test_an_uploaded_first_frame_gives_a_video_with_sound(host, load, tmp_path):
    mova = load("mova")
    options = {"width": 80, "height": 48, "num_frames": 9, "num_inference_steps": 2}
    expected = mova.generate("rain", image_path=picture(), **options).save(tmp_path / "own.mp4").read_bytes()
    api = host(mova)
    upload = ("../../escape.png", encoded(picture()))
    content = api.content(api.client().videos.create(prompt="rain", input_reference=upload, extra_body=options).id)
    assert "input_reference" in api.call("POST", "/v1/videos", {"prompt": "rain"}).error["message"]
    assert np.array_equal(frames(content), frames(expected)) and not list(tmp_path.rglob("escape*"))
    with av.open(io.BytesIO(content)) as file:
        assert json.loads(file.metadata["comment"])["prompt"] == "rain"
        assert any(frame.to_ndarray().any() for frame in file.decode(audio=0))


@pytest.mark.parametrize(
    "rough",
    [
        {"step_cache": 9, "sparse_attention": "tile", "quantization": "fp8"},
        {"quantization": "int8", "attention_precision": "int8"},
    ],
)
def test_each_request_chooses_its_approximations(host, load, rough):
    pipeline = load("z-image")
    expected = [pipeline.generate(PROMPT, **SMALL, **options).frames[0] for options in (rough, {})]
    api = host(pipeline)
    assert np.array_equal(drawn(api, **rough), expected[0]) and np.array_equal(drawn(api), expected[1])
    assert not np.array_equal(*expected)


def test_a_picture_model_makes_pictures_and_says_so(host, load):
    pipeline = load("z-image")
    expected, api = pipeline.generate(PROMPT, **SMALL, cfg_normalization=1).frames[0], host(pipeline)
    assert np.array_equal(drawn(api, cfg_normalization=1), expected)
    assert "/v1/images/generations" in api.call("POST", "/v1/videos", QUICK).error["message"]
