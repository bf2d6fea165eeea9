"""A job's own LoRAs beside the server's."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ditfuse
from serve.harness import CLIP, PROMPT, QUICK, drawn, frames, pixels
from support.loras import saved

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
IMAGES = "/v1/images/generations"
CHOICES = {
    "none": {},
    "ink": {"ink": 1},
    "half ink": {"ink": 0.5},
    "chalk": {"chalk": 1},
    "both": {"ink": 0.5, "chalk": 2},
}


@pytest.fixture(scope="module")
def expected(shelf):
    """Each choice's picture, from another pipeline."""
    pictures = {}
    with ditfuse.load("demo", device="cpu") as pipeline:
        for name, loras in CHOICES.items():
            if loras:
                pipeline.set_lora([shelf / f"{file}.safetensors" for file in loras], list(loras.values()))
            pictures[name] = pipeline.generate(PROMPT, num_frames=1, num_inference_steps=3).frames[0]
    assert len({picture.tobytes() for picture in pictures.values()}) == len(CHOICES)
    return pictures


@pytest.fixture
def which(expected):
    """The choice that a request's picture shows."""

    def choice(api, **fields):
        picture = drawn(api, **fields)
        return next((name for name in expected if np.array_equal(expected[name], picture)), None)

    return choice


@pytest.fixture
def own_shelf(shelf, tmp_path):
    return shutil.copytree(shelf, tmp_path / "offered")


def test_a_jobs_loras_replace_the_servers_for_that_job_alone(host, shelf, which):
    api = host(lora_dir=shelf)
    assert [which(api, lora="ink"), which(api)] == ["ink", "none"]
    listing = api.ok("POST", "/v1/set_lora", {"lora_path": "chalk", "lora_nickname": "mine"})
    both = [{"name": "ink", "strength": 0.5}, {"name": "chalk", "strength": 2}]
    sglangs = {"name": "label", "path": "ink.safetensors", "scale": 0.5, "target": "transformer"}
    for lora, name in ((both, "both"), (None, "chalk"), ([], "none"), (sglangs, "half ink")):
        assert which(api, lora=lora) == name
        assert api.ok("GET", "/v1/list_loras")["active"] == listing["active"]
    assert which(api) == "chalk"
    recorded = [api.job(name)["lora"] for name in api.listed("images")]
    assert recorded[:5] == [[{"name": "ink", "strength": 1}], [], both, [{"name": "chalk", "strength": 1}], []]


def test_jobs_in_a_row_with_the_same_loras_merge_once(host, demo, shelf, monkeypatch):
    merges, merge = [], demo.set_lora
    monkeypatch.setattr(demo, "set_lora", lambda paths, *rest: (merge(paths, *rest), merges.append(len(paths or ()))))
    api = host(lora_dir=shelf)
    one_step = {"num_inference_steps": 1}
    for lora in (None, [], "ink", ["ink.safetensors"], {"name": "ink"}, ["ink", "chalk"], None, None):
        drawn(api, lora=lora, **one_step)
    api.ok("POST", "/v1/set_lora", {"lora_path": "ink"})
    for lora in ("ink", None):
        drawn(api, lora=lora, **one_step)
    assert merges == [1, 2, 0, 1]


@pytest.mark.slow
def test_openais_client_sends_them_in_a_form(api):
    both = [{"name": "ink", "strength": 0.5}, {"name": "chalk", "strength": 2}]
    fields = {"num_frames": 5, "num_inference_steps": 1}
    made = [
        api.client().videos.create(prompt=PROMPT, extra_body={**fields, "lora": lora})
        for lora in (both, json.dumps(both), ["ink", "chalk"], both[0])
    ]
    assert [video.lora for video in made] == [both, both, [lora | {"strength": 1} for lora in both], both[:1]]
    assert len({frames(api.content(video.id)).tobytes() for video in made}) == 3


def test_a_lora_that_fails_or_is_cancelled_leaves_the_servers(host, gate, shelf, which):
    api = host(lora_dir=shelf)
    api.ok("POST", "/v1/set_lora", {"lora_path": "chalk"})
    cancelled = api.create({**CLIP, "lora": "ink"})
    gate.reached()
    api.ok("DELETE", f"/v1/videos/{cancelled}")
    gate.open()
    error = api.ended(api.create({**CLIP, "lora": ["ink", "torn"]}))["error"]
    assert error["param"] == "lora" and "torn" in error["message"] and str(shelf) not in error["message"]
    assert which(api) == "chalk"


def test_every_job_gets_its_loras_notes_without_the_folder(host, own_shelf):
    saved(load_file(own_shelf / "ink.safetensors") | {"stray": torch.ones(1)}, own_shelf / "[v2] odd.safetensors")
    api = host(lora_dir=own_shelf)
    first, second, plain = (
        api.ok("POST", IMAGES, {**QUICK, "lora": lora})["notes"] for lora in ("[v2] odd", "[v2] odd", None)
    )
    assert first == second and "tensor(s) of [v2] odd.safetensors" in first[0] and plain == []


@pytest.mark.slow
def test_a_file_that_is_replaced_never_changes_a_result_silently(host, own_shelf, shelf, which):
    def replace(name, by):
        shutil.copyfile(shelf / f"{by}.safetensors", own_shelf / "new").replace(own_shelf / f"{name}.safetensors")

    api = host(lora_dir=own_shelf)
    assert which(api, lora="ink") == "ink"
    replace("ink", by="chalk")
    assert which(api, lora="ink") == "chalk"
    # The server's own stay as they were set for as long as they are merged, so no job may displace them.
    api.ok("POST", "/v1/set_lora", {"lora_path": "chalk"})
    replace("chalk", by="ink")
    assert api.call("POST", IMAGES, {**QUICK, "lora": "ink"}).error["code"] == "lora_changed"
    assert which(api) == "chalk"
    api.ok("POST", "/v1/set_lora", {"lora_path": "chalk"})
    assert [which(api), which(api, lora=[])] == ["ink", "none"]
    replace("chalk", by="chalk")
    assert api.call("POST", IMAGES, QUICK).error["code"] == "lora_changed"


def test_merging_brings_back_what_was_set_at_a_new_strength(host, shelf, which):
    api = host(lora_dir=shelf)
    assert api.call("POST", "/v1/merge_lora_weights").error["code"] == "no_lora"
    api.ok("POST", "/v1/set_lora", {"lora_path": "ink", "lora_nickname": "a", "strength": 2, "merge_mode": "auto"})
    unmerged = api.ok("POST", "/v1/unmerge_lora_weights", {"target": "all"})
    assert (unmerged["active"], unmerged["loaded_adapters"]) == ([], [{"nickname": "a", "path": "ink.safetensors"}])
    assert [which(api), which(api, lora="chalk")] == ["none", "chalk"]
    merged = api.ok("POST", "/v1/merge_lora_weights", {"target": "all", "strength": 0.5})
    assert (merged["status"], merged["active"][0]["lora_nickname"], which(api)) == ("ok", "a", "half ink")
    api.ok("POST", "/v1/merge_lora_weights")
    assert which(api) == "ink"


@pytest.mark.slow
def test_the_operators_own_lora_comes_back_and_is_recorded_without_its_path(host, shelf, tmp_path, which, expected):
    private = shutil.copyfile(shelf / "ink.safetensors", tmp_path / "house.safetensors")
    with ditfuse.load("demo", device="cpu", lora_path=private, lora_scale=0.5) as pipeline:
        api = host(pipeline, lora_dir=shelf)
        assert which(api, lora="chalk") == "chalk"
        job = api.job(api.ok("POST", IMAGES, QUICK)["id"])
        assert np.array_equal(pixels(api.content(job["id"])), expected["half ink"])
        assert "lora" not in job and job["server_settings"] == {"lora": [{"name": "house", "strength": 0.5}]}
        api.stop()
        api.running.result()
