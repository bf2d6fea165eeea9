"""`latents=`, the caller's own starting noise."""

import math

import pytest
import torch

import ditfuse
from ditfuse import InputError
from support import ming
from support.families import guided_request, run_diffusers
from support.systems import LONGLIVE, MOVA

NOISE = torch.randn(4, 16, 2, 4, 6, generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="module")
def wan(tiny_wan):
    return ditfuse.load(tiny_wan, dit_precision="fp32", device="cpu")


@pytest.mark.parametrize("name", ["wan2.2-ti2v", "qwen-image", "flux.2-klein", "mova", "ming"])
def test_the_noise_that_on_step_saw_gives_the_same_result(tiny, name):
    pipeline, seen = ditfuse.load(tiny(name), dit_precision="fp32", device="cpu"), []
    request = {"mova": MOVA, "ming": ming.REQUEST}.get(name) or guided_request(name)
    first = pipeline.generate("cat", on_step=lambda *step: seen.append(step[2]), scheduler="lcm", **request)
    again = pipeline.generate("cat", latents=seen[0], scheduler="lcm", **request)
    other = pipeline.generate("cat", latents=-seen[0], scheduler="lcm", **request)
    assert torch.equal(again.latents, first.latents) and not torch.equal(other.latents, first.latents)
    assert "latents_sha256" not in first.settings
    assert again.settings["latents_sha256"] != other.settings["latents_sha256"]


def test_it_sets_the_size_and_equals_diffusers(tiny_wan, wan):
    request = {"num_inference_steps": 2, "guidance_scale": 1, "latents": NOISE[:1].half()}
    expected, _ = run_diffusers(tiny_wan, "cat", 0, height=32, width=48, num_frames=5, **request)
    output = wan.generate("cat", **request)
    assert output.frames.shape == (5, 32, 48, 3)
    torch.testing.assert_close(output.latents, expected[-1], rtol=0, atol=1e-4)


@pytest.mark.parametrize(("rows", "used"), [(2, [0, 1, 0, 1]), (4, [0, 1, 2, 3])])
def test_each_output_has_its_row(wan, rows, used):
    starts, given = [], NOISE[:rows].clone()
    request = wan.check(["cat", "dog"], latents=given, num_outputs_per_prompt=2, num_inference_steps=1)
    given.zero_()
    list(wan.run(request, lambda done, total, latents: done or starts.append(latents.clone())))
    assert torch.equal(torch.cat(starts), NOISE[used])


def test_a_causal_model_takes_it_block_by_block(tiny):
    pipeline = ditfuse.load(tiny("longlive"), transformer_path=tiny("longlive") / "longlive.pt", dit_precision="fp32")
    request = {**LONGLIVE, "shot_prompts": None, "shot_durations": None}
    drawn = torch.randn(1, 6, 48, 2, 6, generator=torch.Generator().manual_seed(5)).transpose(1, 2)
    expected = pipeline.generate("cat", seed=5, num_frames=21, **request).latents
    assert torch.equal(pipeline.generate("cat", seed=6, latents=drawn, **request).latents, expected)
    # The last block is made whole, so the seed draws its end.
    assert torch.equal(pipeline.generate("cat", seed=5, latents=drawn[:, :, :5], **request).latents, expected[:, :, :5])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"latents": "noise.safetensors"}, "floating-point tensor"),
        ({"latents": NOISE[:1].long()}, "floating-point tensor"),
        ({"latents": NOISE[:1] * math.inf}, "not finite"),
        ({"latents": NOISE[0]}, r"are like \[1, 16, 21, 60, 104\]"),
        ({"latents": NOISE[:1], "height": 64}, r"this request needs \[1, 16, 2, 8, 6\]"),
        ({"latents": NOISE[:1], "num_outputs_per_prompt": 2}, r"this request needs \[2, 16, 2, 4, 6\]"),
        ({"latents": NOISE[:1, ..., :3]}, "width"),
    ],
)
def test_refusals(wan, given, message):
    with pytest.raises(InputError, match=message):
        wan.check(["cat"], **given)
