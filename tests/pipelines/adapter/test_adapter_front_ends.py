"""The command line and the server, on pipelines that only diffusers has."""

import io
import json
import subprocess
import sys

import av
import diffusers
import numpy as np
import pytest
from PIL import Image

from ditfuse.cli import main
from serve.harness import encoded, eventually, hosted, pixels, spawned
from support.families import picture
from support.foreign import assert_same, plainly, save_lora

STEPS = {"num_inference_steps": 3}
FLAGS = ["--prompt", "a cat", "--device", "cpu", "--dit-precision", "fp32", "--num-inference-steps", "3"]


def video_facts(file):
    with av.open(file) as container:
        record = json.loads(container.metadata["comment"])
        sound = container.streams.audio[0]
        return record, container.streams.video[0].frames, sound.rate, float(sound.duration * sound.time_base)


def test_a_video_whose_size_the_pipeline_chooses_is_saved_with_its_sound(saved, unpatched, tmp_path, capsys):
    folder = saved("minimax-h3").folder
    assert main(["generate", "--model-path", str(folder), *FLAGS, "--output-path", str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    record, frames, rate, seconds = video_facts(out.strip())
    assert (frames, rate) == (124, 32000) and seconds == pytest.approx(124 / 24, abs=0.05)
    assert (record["width"], record["height"], record["backend"]) == (64, 32, "diffusers")
    assert "2/2" in err and "--backend diffusers" in err and "1024" not in err


@pytest.mark.slow
def test_a_late_refusal_is_bad_input_and_leaves_no_file(saved, unpatched, tmp_path, capsys):
    flags = ["--model-path", str(saved("minimax-h3").folder), *FLAGS, "--output-path", str(tmp_path)]
    assert main(["generate", *flags, "--num-frames", "22"]) == 2
    err = capsys.readouterr().err
    assert "between 5.0 and 15.0 seconds" in err and "Traceback" not in err and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_real_command_is_quiet_when_told_and_equals_the_plain_pipeline(saved, tmp_path):
    plain, folder = saved("chroma")
    command = [sys.executable, "-m", "ditfuse", "generate", "--model-path", folder, *FLAGS, "--log-level", "error"]
    command += ["--width", "64", "--height", "32", "--diffusers-kwargs", '{"max_sequence_length": 16}']
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    image = Image.open(tmp_path / done.stdout.strip())
    assert_same(np.asarray(image)[None], plainly(plain, width=64, height=32, max_sequence_length=16, **STEPS).frames)
    assert json.loads(image.text["ditfuse"])["diffusers_kwargs"] == {"max_sequence_length": 16}
    assert done.stderr == ""


def test_an_interrupt_inside_a_network_ends_the_command(saved, unpatched, tmp_path, monkeypatch, capsys):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(diffusers.SD3Transformer2DModel, "forward", interrupted)
    assert main(["generate", "--model-path", str(saved("sd3").folder), *FLAGS, "--output-path", str(tmp_path)]) == 130
    assert "ditfuse: interrupted" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_the_server_draws_edits_switches_loras_and_cancels(sd3, saved, tmp_path):
    (tmp_path / "loras").mkdir()
    lora = save_lora(saved("sd3").plain, tmp_path / "loras/ink.safetensors", 1)
    sd3.set_lora(lora)
    adapted = sd3.generate("a cat", **STEPS).frames[0]
    sd3.remove_lora()
    base = sd3.generate("a cat", **STEPS).frames[0]
    edited = sd3.generate("a cat", image_path=picture(64, 64), strength=0.7, **STEPS).frames[0]
    fields = {"prompt": "a cat", "seed": 42, "response_format": "b64_json", **STEPS}
    with hosted(sd3, tmp_path / "jobs", lora_dir=tmp_path / "loras") as api:
        (model,) = api.ok("GET", "/v1/models")["data"]
        assert (model["id"], model["makes"], model["takes_mask"]) == ("StableDiffusion3", "image", True)
        endless = {"prompt": "a cat", "size": "256x256", "num_inference_steps": 100}
        name = api.call("POST", "/v1/images/generations", endless, {"Prefer": "respond-async"}).json["id"]
        eventually(lambda: api.job(name)["progress"])
        api.ok("DELETE", f"/v1/images/{name}")
        api.idle()
        assert api.metric("ditfuse_jobs_total", outcome="cancelled") == 1
        for more, expected in (({"lora": "ink"}, adapted), ({}, base)):
            reply = api.ok("POST", "/v1/images/generations", fields | more)
            assert_same(pixels(reply["data"][0]["b64_json"]), expected)
        reply = api.form("/v1/images/edits", [*fields.items(), ("image", encoded(picture(64, 64))), ("strength", 0.7)])
        assert_same(pixels(reply.json["data"][0]["b64_json"]), edited)
        for refused in ({"diffusers_kwargs": {"ip_adapter_image": str(lora)}}, {"size": "72x64"}):
            assert api.call("POST", "/v1/images/generations", fields | refused).status == 400


@pytest.mark.slow
def test_the_real_server_makes_a_video_with_sound(saved, tmp_path):
    with spawned(tmp_path / "jobs", model=saved("minimax-h3").folder) as api:
        name = api.create({"prompt": "a cat", "seconds": 5, **STEPS})
        record, frames, rate, _ = video_facts(io.BytesIO(api.content(name)))
        assert (frames, rate, record["dit_precision"]) == (124, 32000, "bf16")
        assert (api.job(name)["width"], api.job(name)["height"]) == (64, 32)
        assert "Traceback" not in api.log.read_text()
