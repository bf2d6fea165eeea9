"""What OpenAI's own client gets from a real server process."""

import base64
import io
import json

import av
import numpy as np
import openai
import pytest
from PIL import Image

import ditfuse
from serve.harness import CLIP, ENDLESS, PROMPT, QUICK, drawn, encoded, eventually, frames, pixels
from support.families import picture

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
SMALL = {"width": 64, "height": 64, "num_inference_steps": 3}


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


@pytest.mark.parametrize(("seconds", "count"), [("1", 13), ("0.3125", 5)])
def test_num_frames_counts_beside_seconds_that_agree(api, seconds, count):
    extra = {**SMALL, "num_frames": count, "num_outputs_per_prompt": 1}
    video = api.client().videos.create(prompt=PROMPT, seconds=seconds, extra_body=extra)
    assert len(frames(api.content(video.id))) == count


def test_lists_turn_pages_in_either_order(api):
    made = [api.create(CLIP) for _ in range(3)]
    videos = api.client().videos
    assert [video.id for video in videos.list(limit=2)][:3] == made[::-1]
    assert [video.id for video in videos.list(limit=1, order="asc", after=made[0])] == made[1:]
    api.idle()


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_a_loop_can_delete_every_job_that_it_lists(host, order):
    api = host()
    made = [api.create({**CLIP, "num_inference_steps": 1}) for _ in range(5)]
    videos = api.client().videos
    deleted = [videos.delete(video.id).id for video in videos.list(limit=2, order=order)]
    assert deleted == made[:: 1 if order == "asc" else -1] and api.listed() == []


def test_a_seed_of_minus_one_is_drawn_and_reported_and_can_be_the_default(api, host):
    drawing = host(default_seed=-1)
    assert [server.ok("GET", "/v1/models")["data"][0]["defaults"]["seed"] for server in (api, drawing)] == [42, -1]
    for server, fields in ((api, {"seed": -1}), (drawing, {})):
        first, second = (server.ok("POST", "/v1/images/generations", QUICK | fields) for _ in range(2))
        seed = first["data"][0]["seed"]
        assert seed == server.job(first["id"])["seed"] != second["data"][0]["seed"]
        assert np.array_equal(pixels(server.content(first["id"])), drawn(server, seed=seed))


@pytest.mark.parametrize(
    ("name", "default", "shown", "own"),
    [
        ("wan2.1-t2v", {"flow_shift": 9}, {}, {"flow_shift": 2}),
        ("wan2.1-t2v", {"flow_shift": 9}, {}, {"dmd_denoising_steps": [1000, 500]}),
        ("wan2.1-t2v", {"dmd_denoising_steps": [1000, 500]}, {"num_inference_steps": 2}, {"scheduler": "euler"}),
        ("flux.1-dev", {"embedded_cfg_scale": 9}, {"guidance_scale": 9}, {"guidance_scale": 2}),
    ],
)
def test_the_operators_sampling_holds_until_a_request_chooses_its_own(host, load, name, default, shown, own):
    pipeline = load(name)
    api = host(pipeline, **default)
    assert (default | shown).items() <= api.ok("GET", "/v1/models")["data"][0]["defaults"].items()
    small = {"width": 32, "height": 32, "num_inference_steps": 2}
    expected = [pipeline.generate("cat", num_frames=1, **small, **each).frames[0] for each in (default, own)]
    made = [api.ok("POST", "/v1/images/generations", {"prompt": "cat", **small, **each}) for each in ({}, own)]
    assert np.array_equal([pixels(api.content(reply["id"])) for reply in made], expected)
    assert not np.array_equal(*expected) and (default | shown).items() <= api.job(made[0]["id"]).items()


def test_openais_and_sglangs_other_fields_get_a_note_where_they_have_no_effect(api):
    idle = {"quality": "hd", "style": "vivid", "moderation": "low", "output_compression": 50}
    silent = {"partial_images": 0, "background": "auto", "safety_identifier": "a", "response_format": "b64_json"}
    extra = {**SMALL, "allow_dynamic_batching": True, "enable_cache_dit": False}
    reply = api.client().images.generate(prompt=PROMPT, **idle, **silent, extra_body=extra)
    assert sorted(note.partition(" has no effect")[0] for note in reply.notes) == sorted(
        [*idle, "allow_dynamic_batching"]
    )
    assert np.array_equal(pixels(reply.data[0].b64_json), drawn(api))


def test_the_newer_sampling_fields_reach_the_pipeline(api, demo):
    expected = demo.generate(PROMPT, **SMALL, num_frames=1, guidance_rescale=1).frames[0]
    assert np.array_equal(drawn(api, guidance_rescale=1, generator_device="cpu"), expected)
    assert not np.array_equal(drawn(api), expected)
    rounding = {**CLIP, "num_inference_steps": 1, "num_frames": 8, "adjust_frames": True}
    made = [api.create(rounding | fields) for fields in ({}, {"num_frames_round_down": True})]
    assert [(api.job(name)["num_frames"], len(frames(api.content(name)))) for name in made] == [(9, 9), (5, 5)]


def test_longlives_shots_are_fields_and_count_towards_the_limits(host, load, tiny, tmp_path):
    pipeline = load("longlive", transformer_path=tiny("longlive") / "longlive.pt")
    small = {"width": 32, "height": 32, "num_inference_steps": 1}
    shots = {"shot_prompts": ["[wide] cat", "dog"], "shot_durations": [1, 2]}
    expected = frames(pipeline.generate("pets", **small, **shots).save(tmp_path / "own.mp4").read_bytes())
    api = host(pipeline, max_frames=93, max_prompt_chars=10)
    as_text = {name: json.dumps(value) for name, value in shots.items()}
    made = [api.client().videos.create(prompt="pets", extra_body=small | fields).id for fields in (shots, as_text)]
    assert all(np.array_equal(frames(api.content(name)), expected) for name in made) and len(expected) == 93
    assert shots.items() <= api.job(made[0]).items()
    blocks = api.create({"prompt": "pets", **small, "block_prompts": ["[wide] cat", "dog", "dog"]})
    assert not np.array_equal(frames(api.content(blocks)), expected)  # It has no cut.
    for fields, param, words in [
        ({**shots, "shot_durations": [2, 2]}, "shot_durations", "125 frames; this server's limit is 93"),
        ({"block_prompts": ["a"] * 4}, "block_prompts", "limit is 93"),
        ({"shot_prompts": ["a", "b" * 11]}, "shot_prompts", "11 characters"),
        ({**shots, "shot_durations": [1]}, "shot_durations", "shot_durations has 1 values for 2"),
        ({"num_frame_per_block": 1024}, "num_frame_per_block", "no field"),
    ]:
        error = api.call("POST", "/v1/videos", {"prompt": "pets", **small, **fields}).error
        assert error["param"] == param and words in error["message"]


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
    recorded, plain = map(api.job, api.listed("images"))
    assert rough.items() <= recorded.items() and not rough.keys() & plain.keys()


@pytest.mark.slow
def test_a_jobs_settings_make_it_again_whatever_the_servers_defaults(host, load):
    api = host(load("flux.1-dev", step_cache=9, quantization="int8", vae_tiling=True))
    (model,) = api.ok("GET", "/v1/models")["data"]
    assert (model["defaults"]["step_cache"], model["defaults"]["scheduler"]) == (9, None)
    for fields in ({"seed": -1}, {"step_cache": 0, "quantization": "off", "embedded_cfg_scale": 2}):
        job = api.job(api.ok("POST", "/v1/images/generations", QUICK | fields)["id"])
        assert (job["quantization"], job["server_settings"]) == (
            fields.get("quantization", "int8"),
            {"vae_tiling": True},
        )
        again = {name: job[name] for name in (*model["defaults"], "prompt", "lora", "output_format") if name in job}
        made = api.ok("POST", "/v1/images/generations", again)["id"]
        assert np.array_equal(pixels(api.content(made)), pixels(api.content(job["id"])))


def test_a_picture_model_makes_pictures_and_says_so(host, load):
    pipeline = load("z-image")
    expected, api = pipeline.generate(PROMPT, **SMALL, cfg_normalization=1).frames[0], host(pipeline)
    assert np.array_equal(drawn(api, cfg_normalization=1), expected)
    assert "/v1/images/generations" in api.call("POST", "/v1/videos", QUICK).error["message"]
