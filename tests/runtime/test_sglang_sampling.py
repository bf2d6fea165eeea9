"""Sampling options that ditfuse has because SGLang does."""

import pytest
import torch
from diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion import rescale_noise_cfg

import ditfuse
from ditfuse import DitfuseWarning, InputError
from ditfuse.options import EngineOptions
from ditfuse.pipelines import open_pipeline
from support.families import guided_request, picture


def test_guidance_rescale_is_diffusers_formula(tiny, monkeypatch):
    pipeline = ditfuse.load(tiny("wan2.1-t2v"), dit_precision="fp32")
    request = guided_request("wan2.1-t2v") | {"guidance_scale": 12}
    plain = pipeline.generate("cat", **request).latents
    rescaled = pipeline.generate("cat", guidance_rescale=0.7, **request).latents
    guide = pipeline.family.guide
    monkeypatch.setattr(pipeline.family, "guide", lambda cond, *rest: rescale_noise_cfg(guide(cond, *rest), cond, 0.7))
    torch.testing.assert_close(rescaled, pipeline.generate("cat", **request).latents, rtol=0, atol=1e-4)
    assert (rescaled - plain).abs().max() > 1e-2
    with pytest.warns(DitfuseWarning, match="--guidance-rescale has no effect"):
        pipeline.check(["cat"], guidance_rescale=0.7, guidance_scale=1)


@pytest.mark.parametrize(
    ("name", "options", "asked", "expected"),
    [
        ("wan2.1-t2v", {}, 80, 81),
        ("wan2.1-t2v", {}, 83, 81),
        ("wan2.1-t2v", {"num_frames_round_down": True}, 80, 77),
        ("mova", {"image_path": picture()}, 82, 85),
        ("longlive", {}, 81, 61),
        ("longlive", {}, 5, 29),
        ("z-image", {}, 5, 1),
    ],
)
def test_frames_are_adjusted_when_asked(tiny, name, options, asked, expected):
    pipeline = open_pipeline(tiny(name), EngineOptions(model_id="longlive" if name == "longlive" else None))
    with pytest.warns(DitfuseWarning, match=f"adjusted from {asked} to {expected}"):
        assert pipeline.check(["cat"], num_frames=asked, adjust_frames=True, **options).options.num_frames == expected


def test_noise_cannot_be_drawn_on_a_gpu_that_is_not_used(tiny):
    with pytest.raises(InputError, match="--generator-device cuda needs a GPU, and the device is cpu"):
        open_pipeline(tiny("z-image"), EngineOptions(device="cpu")).check(["cat"], generator_device="cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_noise_is_drawn_on_the_gpu(tiny):
    steps = []
    options = {**guided_request("z-image"), "generator_device": "cuda", "on_step": lambda *step: steps.append(step[2])}
    ditfuse.load(tiny("z-image")).generate("cat", seed=5, **options)
    generator = torch.Generator("cuda").manual_seed(5)
    assert torch.equal(steps[0], torch.randn(steps[0].shape, generator=generator, device="cuda"))
