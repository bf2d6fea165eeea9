"""Every family's whole pipeline against diffusers', from the same files."""

import shutil

import diffusers
import pytest
import torch

import ditfuse
from ditfuse import DitfuseWarning, InputError
from ditfuse.io.state_dict import StateDict
from ditfuse.io.stored import Stored
from ditfuse.options import EngineOptions
from ditfuse.pipelines import open_pipeline
from support.checkpoints import edit_json
from support.families import DISTINCT, FAMILIES, assert_parity, guided_request, load_diffusers, picture
from support.inside import dit_of
from support.real_configs import REAL

PROMPT = "A curious raccoon [IMG] {0}"


def opened(folder, **engine):
    return open_pipeline(folder, EngineOptions(**engine))


@pytest.mark.parametrize("name", FAMILIES)
def test_with_guidance(tiny, name):
    options = {"guidance_scale": 1.0, **guided_request(name)}
    output, _ = assert_parity(tiny(name), PROMPT, **options)
    assert output.settings["model_id"] == FAMILIES[name].model_id


@pytest.mark.parametrize("name", FAMILIES)
def test_without_guidance(tiny, name):
    assert_parity(tiny(name), PROMPT, **FAMILIES[name].request, guidance_scale=0.0 if "z-image" in name else 1.0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("wan2.2-ti2v", {"image_path": None}),
        ("wan2.2-ti2v", {"num_frames": 1}),
        ("wan2.1-i2v", {"image_path": picture(240, 144), "num_frames": 33, "num_inference_steps": 2}),
        ("wan2.2-t2v", {"boundary_ratio": 0.95}),
        ("wan2.2-t2v", {"guidance_scale_2": 1.0}),
        ("wan2.2-t2v", {"guidance_scale_2": None}),
        ("qwen-image", {"height": 96, "width": 32, "flow_shift": 3.0}),
        ("z-image", {"height": 64, "width": 128, "cfg_normalization": 0}),
        ("z-image", {"negative_prompt": "", "cfg_normalization": 1.2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_variations(tiny, name, options):
    assert_parity(tiny(name), PROMPT, **{**guided_request(name), **options})


@pytest.mark.parametrize("name", ["qwen-image", "z-image", "flux.1-dev", "flux.2-dev"])
def test_a_long_prompt_is_cut_as_the_reference_cuts_it(tiny, name):
    with pytest.warns(DitfuseWarning, match="reads only the first"):
        assert_parity(tiny(name), "a long tale " * 60, **{**guided_request(name), "num_inference_steps": 2})


@pytest.mark.parametrize(("tokens", "steps"), [(4096, 4), (4096, 50), (4608, 28)])
def test_flux_2_shift(tiny, tokens, steps):
    pipeline = opened(tiny("flux.2-dev"))
    options = pipeline.check(["cat"], height=1024, width=tokens // 4, num_inference_steps=steps).options
    expected = diffusers.pipelines.flux2.pipeline_flux2.compute_empirical_mu(tokens, steps)
    assert pipeline.family.shift(options) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("name", DISTINCT)
def test_bf16_stays_near_fp32(tiny, name):
    options = {**FAMILIES[name].request, "guidance_scale": 1.0, "num_inference_steps": 2}
    exact, rounded = (ditfuse.load(tiny(name), dit_precision=p).generate("cat", **options) for p in ("fp32", "bf16"))
    assert 0 < (rounded.latents - exact.latents).norm() < 0.06 * exact.latents.norm()


@pytest.mark.parametrize("name", REAL)
def test_every_tensor_of_the_real_config_has_its_place(name):
    with torch.device("meta"):
        theirs = REAL[name].theirs(**REAL[name].sizes)
        ours = REAL[name].build(dict(theirs.config))
    stored = {key: Stored(None, tuple(tensor.shape)) for key, tensor in theirs.state_dict().items()}
    weights = StateDict(ours, ours.load_spec.key_maps, stored, name).match(ours, ours.load_spec.unused)
    assert {id(piece) for weight in weights for piece in weight.pieces} == set(map(id, stored.values()))
    assert round(sum(parameter.numel() for parameter in ours.parameters()) / 1e9, 1) == REAL[name].billions


@pytest.mark.parametrize(
    ("name", "model_id", "expected"),
    [
        ("wan2.1-i2v", None, (832, 480, 81, 16, 50, 5.0)),
        ("wan2.1-i2v", "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers", (1280, 720, 81, 16, 50, 5.0)),
        ("wan2.2-t2v", None, (1280, 720, 81, 16, 40, 4.0)),
        ("wan2.2-i2v", None, (1280, 720, 81, 16, 40, 3.5)),
        ("wan2.2-ti2v", None, (1280, 704, 121, 24, 50, 5.0)),
        ("qwen-image", None, (1024, 1024, 1, 24, 50, 4.0)),
        ("z-image", None, (1024, 1024, 1, 24, 50, 5.0)),
        ("z-image", "z-image-turbo", (1024, 1024, 1, 24, 9, 0.0)),
        ("flux.1-dev", None, (1024, 1024, 1, 24, 50, 3.5)),
        ("flux.1-schnell", None, (1024, 1024, 1, 24, 4, 0.0)),
        ("flux.2-dev", None, (1024, 1024, 1, 24, 50, 4.0)),
        ("flux.2-klein", "black-forest-labs/FLUX.2-klein-4B", (1024, 1024, 1, 24, 4, 1.0)),
    ],
)
def test_defaults(tiny, name, model_id, expected):
    o = opened(tiny(name), model_id=model_id).defaults
    assert (o.width, o.height, o.num_frames, o.fps, o.num_inference_steps, o.guidance_scale) == expected


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("wan2.1-i2v", {}, "makes a video from an image"),
        ("wan2.2-ti2v", {"height": 720, "width": 1280}, "nearest: 704 or 736"),
        ("wan2.2-ti2v", {"guidance_scale_2": 3}, "guidance_scale_2 .* not supported by Wan2.2-TI2V-5B"),
        ("wan2.2-t2v", {"dmd_denoising_steps": "500,750"}, "falling timesteps"),
        ("wan2.2-t2v", {"dmd_denoising_steps": [1000, 500], "flow_shift": 5}, "give no --flow-shift"),
        ("qwen-image", {"num_frames": 5}, "takes only 1"),
        ("qwen-image", {"num_inference_steps": 1}, "no schedule of 1 step"),
        ("qwen-image", {"true_cfg_scale": 2, "guidance_scale": 3}, "are the same"),
        ("wan2.1-t2v", {"image_path": picture()}, "image_path .* not supported"),
        ("flux.1-schnell", {"embedded_cfg_scale": 3}, "not supported"),
    ],
)
def test_bad_requests(tiny, name, options, message):
    with pytest.raises(InputError, match=message):
        opened(tiny(name)).check(["cat"], **options)


def test_what_has_no_effect_is_said(tiny):
    with pytest.warns(DitfuseWarning, match="distilled to need no guidance"):
        opened(tiny("flux.2-klein")).check(["cat"], guidance_scale=4)
    with pytest.warns(DitfuseWarning, match="negative prompt has no effect"):
        opened(tiny("flux.1-dev")).check(["cat"], negative_prompt="blurry")


def test_what_cannot_run_is_refused(tiny, tmp_path):
    with pytest.raises(InputError, match="overflow fp16"):
        opened(tiny("z-image"), dit_precision="fp16")
    edit_json(shutil.copytree(tiny("qwen-image"), tmp_path / "q") / "transformer/config.json", use_layer3d_rope=True)
    with pytest.raises(InputError, match="use_layer3d_rope is True"):
        opened(tmp_path / "q")


def test_ti2v_has_two_rows_of_modulation_and_not_one_for_each_token(tiny):
    pipeline, shapes = ditfuse.load(tiny("wan2.2-ti2v")), set()
    dit_of(pipeline).load().blocks[0].register_forward_pre_hook(lambda _, inputs: shapes.add(inputs[1].shape))
    pipeline.generate("cat", **guided_request("wan2.2-ti2v"))
    assert shapes == {(1, 2, 6, 60)}


def test_only_the_working_expert_is_loaded(tiny):
    pipeline, loaded = ditfuse.load(tiny("wan2.2-t2v")), []

    def look(*_):
        loaded.append([not expert.model.proj_out.weight.is_meta for expert in pipeline.family.experts])

    pipeline.generate("cat", on_step=look, **guided_request("wan2.2-t2v"))
    assert loaded[1:] == [[True, False], [True, False], [False, True]]


@torch.no_grad()
def test_dmd_steps_predict_the_clean_sample_and_add_new_noise(tiny):
    reference, generator = load_diffusers(tiny("wan2.1-t2v")), torch.Generator().manual_seed(3)
    text, expected = reference.encode_prompt("cat", None, False, max_sequence_length=512)[0], 0
    for timestep in (1000, 757, 522):
        sigma = timestep / 1000
        noisy = (1 - sigma) * expected + sigma * torch.randn(1, 16, 2, 4, 4, generator=generator)
        expected = noisy - sigma * reference.transformer(noisy, torch.tensor([timestep]), text).sample
    pipeline = ditfuse.load(tiny("wan2.1-t2v"), dit_precision="fp32")
    output = pipeline.generate("cat", dmd_denoising_steps="1000,757,522", seed=3, height=32, width=32, num_frames=5)
    torch.testing.assert_close(output.latents, expected, rtol=0, atol=1e-4)
