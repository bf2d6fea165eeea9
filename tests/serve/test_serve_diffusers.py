"""What a diffusers pipeline leaves open until it runs."""

import pytest
import torch

import ditfuse
from ditfuse.pipelines.adapter import networks
from ditfuse.pipelines.adapter.model import DiffusersModel
from ditfuse.pipelines.adapter.rehearsal import Findings, Rehearsal
from serve.harness import data_uri
from support import foreign
from support.families import picture

IMAGES = "/v1/images/generations"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        foreign.sd3().save_pretrained(str(folder := tmp_path_factory.mktemp("sd3")))
    return folder


@pytest.fixture
def load(folder, monkeypatch):
    monkeypatch.setattr(networks, "patch", lambda *_: None)  # Tracing takes seconds.
    return lambda: ditfuse.load(folder, backend="diffusers", device="cpu", dit_precision="fp32")


def test_an_open_setting_is_offered_and_a_job_can_be_sent_again(load, host):
    api = host(load())
    defaults = api.ok("GET", "/v1/models")["data"][0]["defaults"]
    assert defaults["negative_prompt"] is None
    first = api.ok("POST", IMAGES, {"prompt": "a cat", "negative_prompt": "a dog", "num_inference_steps": 2})["id"]
    settings = {name: value for name, value in api.job(first).items() if name in ("prompt", "size", *defaults)}
    assert api.content(api.ok("POST", IMAGES, settings)["id"]) == api.content(first)


def test_a_pipeline_that_tells_nothing_beforehand_stays_within_the_limits(load, host, monkeypatch):
    monkeypatch.setattr(Rehearsal, "run", lambda *_: Findings({}))
    monkeypatch.setattr(DiffusersModel, "own_values", lambda *_: {})
    api = host(load(), max_pixels=1024 * 1024, max_steps=27)
    large = {"prompt": "a cat", "num_inference_steps": 2, "input_reference": data_uri(picture(1056, 1024))}
    error = api.call("POST", IMAGES, large).error
    assert (error["code"], error["param"]) == ("limit_exceeded", "size") and "1,081,344" in error["message"]
    error = api.call("POST", IMAGES, {"prompt": "a cat"}).error
    assert (error["code"], error["param"]) == ("limit_exceeded", "num_inference_steps")
    assert "takes 28" in error["message"] and api.metric("ditfuse_steps_total") == 0
