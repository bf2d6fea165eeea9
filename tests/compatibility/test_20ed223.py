"""The two promises, for release 20ed223: what it offered still works, and what it stored still opens.

That release wrote everything in the folder of its name: surface.json by running surface.py, an output and a server's
job with the demo, and a condition with the Ming checkpoint of support/recorded.py.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import ditfuse
from compatibility import surface
from serve.harness import hosted
from support import ming, recorded

FOLDER = Path(__file__).with_name("20ed223")
RELEASED = json.loads((FOLDER / "surface.json").read_text())


@pytest.fixture(scope="module")
def demo():
    with ditfuse.load("demo", dit_precision="fp32", device="cpu") as pipeline:
        yield pipeline


def test_every_call_is_still_accepted():
    offered = surface.signatures()
    for name, parameters in RELEASED["signatures"].items():
        # An argument that had to be given may have gained a default.
        required = {argument for argument, _, default in parameters if default is None}
        offered[name] = [[arg, kind, None if arg in required else default] for arg, kind, default in offered[name]]
        positional = [parameter for parameter in parameters if parameter[1] == "POSITIONAL_OR_KEYWORD"]
        assert offered[name][: len(positional)] == positional, name
        assert all(parameter in offered[name] for parameter in parameters), name
        added = [parameter for parameter in offered[name] if parameter not in parameters]
        assert all(default is not None or kind.startswith("VAR_") for _, kind, default in added), name


def test_every_flag_and_route_is_still_there():
    offered = surface.flags()
    for command, flags in RELEASED["flags"].items():
        assert set(flags) <= set(offered[command])
    assert set(RELEASED["routes"]["serve"]) <= set(surface.routes())


def test_a_pipeline_shows_the_documented_attributes(demo):
    assert (demo.alive, demo.loras) == (True, ()) and "transformer" in demo.memory_plan


def test_its_output_is_decoded_and_made_again_from_its_record(demo):
    path = FOLDER / "output.safetensors"
    stored = load_file(path)
    with safe_open(path, "pt") as file:
        record = json.loads(file.metadata()["ditfuse"])
    decoded = demo.decode(path)
    assert np.abs(decoded.frames.astype(int) - stored["frames"].numpy()).max() <= 1
    assert (decoded.fps, decoded.seed) == (12, 7)
    assert {"format_version": 1, **decoded.settings} == record
    names = ("seed", "num_frames", "num_inference_steps", "fps")
    again = demo.generate(record["prompt"], **{name: record[name] for name in names})
    torch.testing.assert_close(again.latents, stored["latents"], rtol=0, atol=1e-4)
    assert record.keys() - again.settings.keys() == {"format_version", "sample_rate"}
    assert all(record[name] == value for name, value in again.settings.items() if name != "ditfuse" and name in record)


def test_its_condition_gives_the_recorded_picture(tmp_path):
    pipeline = ditfuse.load(recorded.checkpoint("ming", tmp_path / "ming"), dit_precision="fp32", device="cpu")
    (output,) = pipeline.generate_many([], condition_path=FOLDER / "condition.safetensors", **ming.REQUEST)
    assert output.settings["prompt"] == recorded.PROMPT
    torch.testing.assert_close(output.latents, load_file(recorded.FILE)["ming/latents"], rtol=0, atol=1e-4)


def test_its_job_is_served(demo, tmp_path):
    (job,) = shutil.copytree(FOLDER / "jobs", tmp_path / "jobs").iterdir()
    stored = json.loads((job / "job.json").read_text())
    with hosted(demo, tmp_path / "jobs") as api:
        shown = api.job(job.name)
        assert api.listed() == [job.name] and api.content(job.name) == (job / "0.mp4").read_bytes()
    assert stored["settings"].items() <= shown.items()
    assert (shown["prompt"], shown["status"]) == (stored["prompt"], "completed")
