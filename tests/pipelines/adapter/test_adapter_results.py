"""Each kind of pipeline gives what it gives when it is called by itself."""

import json
import logging.handlers

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import ditfuse
from ditfuse import DitfuseWarning
from ditfuse.pipelines.adapter import placement
from support.families import picture
from support.foreign import SOUND, assert_same, plainly, save_lora

slow = pytest.mark.slow
STEPS = {"num_inference_steps": 3}
SIZE = {"width": 64, "height": 32}
SHORT = {"max_sequence_length": 16}
# Our options, and the pipeline's own arguments where they differ.
REQUESTS = {
    "sd3": ({**SIZE, "negative_prompt": "dog", "guidance_scale": 3.0}, {}),
    "chroma": ({**SIZE, "negative_prompt": "dog", "guidance_scale": 2.0}, {}),
    "qwen-image-2.1": ({**SIZE, "negative_prompt": "dog", "true_cfg_scale": 3.0}, {}),
    "hunyuan-video-1.5": ({"width": 48, "height": 32, "num_frames": 5, "negative_prompt": "dog"}, {}),
    "ltx-2": ({**SIZE, "num_frames": 9}, SHORT),
    "minimax-h3": ({"width": 32, "height": 32}, {}),
}


def assert_equals_plain(output, expected, name=None):
    assert_same(output.frames, expected.frames)
    assert output.sample_rate == SOUND.get(name)
    if name in SOUND:
        assert output.audio.shape == expected.audio.shape and len(output.audio) == 2
        assert np.abs(output.audio - expected.audio).max() < 1e-3 * expected.audio.std()


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name != "sd3")) for name in REQUESTS])
def test_a_patched_pipeline_equals_the_plain_one(name, saved, load, request):
    options, extra = REQUESTS[name]
    pipeline = request.getfixturevalue("sd3") if name == "sd3" else load(saved(name).folder)
    output = pipeline.generate("a cat", seed=7, **STEPS, **options, diffusers_kwargs=extra)
    assert_equals_plain(output, plainly(saved(name).plain, seed=7, **STEPS, **options, **extra), name)
    report = ditfuse.patch(pipeline._runner.networks.parts["transformer"])
    assert any("attention" in entry.detail and "activation" in entry.detail for entry in report.fused), report


def test_a_modular_pipeline_takes_keyframes_and_makes_sound(saved, load, unpatched):
    plain, folder = saved("minimax-h3")
    first, last = picture(80, 48), picture(40, 40)
    pipeline = load(folder)
    assert "transformer_ref" not in pipeline._runner.networks.parts
    steps = []
    request = pipeline.check(["a cat"], image_path=first, last_image_path=last, **STEPS)
    (output,) = pipeline.run(request, lambda done, total, latents: steps.append((done, total, latents)))
    assert_equals_plain(output, plainly(plain, image=first, last_image=last, **STEPS), "minimax-h3")
    assert [step[:2] for step in steps] == [(0, 2), (1, 2), (2, 2)]
    assert not torch.equal(steps[0][2], steps[2][2]) and torch.equal(steps[2][2], output.latents)
    assert (output.settings["num_frames"], output.fps) == (124, 24)


@slow
def test_a_part_that_only_diffusers_kwargs_can_ask_for_is_loaded_then(saved, load, unpatched):
    from diffusers.modular_pipelines.minimax_h3 import MiniMaxH3ImageReference

    plain, folder = saved("minimax-h3")
    extra = {"references": [MiniMaxH3ImageReference(image=picture())], "num_frames": 124}
    with pytest.warns(DitfuseWarning, match="needs transformer_ref too"):
        output = load(folder).generate("a cat", **STEPS, diffusers_kwargs=extra)
    assert_equals_plain(output, plainly(plain, **STEPS, **extra), "minimax-h3")
    assert json.loads(json.dumps(output.settings))["diffusers_kwargs"]["references"] == ["<MiniMaxH3ImageReference>"]


def test_a_first_frame_and_the_frame_rate_reach_ltx(saved, load, unpatched):
    plain, folder = saved("ltx-2")
    options = {**SIZE, **STEPS, "num_frames": 9}
    pipeline = load(folder, **SHORT)
    output = pipeline.generate("a cat", image_path=picture(), fps=12, **options)
    sibling = diffusers.LTX2ImageToVideoPipeline(**plain.components)
    assert_equals_plain(output, plainly(sibling, image=picture(), frame_rate=12, **options, **SHORT), "ltx-2")
    assert (output.fps, output.settings["pipeline"]) == (12, "LTX2ImageToVideoPipeline")


@slow
def test_guidance_goes_to_the_guider_for_one_request(saved, load, unpatched):
    plain, folder = saved("hunyuan-video-1.5")
    options = {"width": 16, "height": 16, "num_frames": 1, "num_inference_steps": 2}
    pipeline = load(folder)
    weak, usual = (pipeline.generate("a cat", fps=8, guidance_scale=scale, **options) for scale in (1.5, None))
    other = type(plain)(**plain.components | {"guider": diffusers.ClassifierFreeGuidance(guidance_scale=1.5)})
    assert_equals_plain(weak, plainly(other, **options))
    assert_equals_plain(usual, plainly(plain, **options))
    assert not np.array_equal(weak.frames, usual.frames)
    assert (weak.settings["guidance_scale"], usual.settings["guidance_scale"]) == (1.5, 6.0)


def test_references_and_alpha(saved, load, unpatched, tmp_path):
    plain, folder = saved("qwen-image-2.1")
    references = [picture(80, 48), picture(33, 70)]
    extra = {"output_resolution": 64}
    output = load(folder).generate("a cat", image_path=references, **STEPS, diffusers_kwargs=extra)
    assert_equals_plain(output, plainly(plain, image=references, **STEPS, **extra))
    assert np.array_equal(Image.open(output.save(tmp_path / "a.png")), output.frames[0]) and output.frames.shape[3] == 4
    output.frames[:] = [0, 0, 0, 51]
    for name in ("a.jpg", "a.gif", "a.mp4"):
        with pytest.warns(DitfuseWarning, match="keeps no transparency"):
            output.save(tmp_path / name)
    assert np.abs(np.asarray(Image.open(tmp_path / "a.jpg"), int) - 204).max() <= 1


def test_a_picture_and_a_mask_choose_the_class_for_that_task(sd3, saved):
    parts = saved("sd3").plain.components
    image, mask = picture(64, 32), Image.fromarray(np.tri(32, 64, 10, np.uint8) * 255)
    options = {**SIZE, "num_inference_steps": 4, "strength": 0.5}
    redrawn = plainly(diffusers.StableDiffusion3Img2ImgPipeline(**parts), image=image, **options)
    assert_equals_plain(sd3.generate("a cat", image_path=image, **options), redrawn)
    inpainted = plainly(diffusers.StableDiffusion3InpaintPipeline(**parts), image=image, mask_image=mask, **options)
    assert_equals_plain(sd3.generate("a cat", image_path=image, mask_path=mask, **options), inpainted)


def test_the_schedule_and_the_noise(sd3, saved):
    plain = saved("sd3").plain
    shifted = type(plain)(**plain.components | {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0)})
    noise = torch.randn(1, 16, 4, 8)
    options = {**SIZE, "sigmas": [1.0, 0.6, 0.2], "latents": noise}
    assert_equals_plain(sd3.generate("a cat", flow_shift=7, **options), plainly(shifted, **options))
    assert_equals_plain(sd3.generate("a cat", **options), plainly(plain, **options))


@slow
def test_one_of_our_own_families_and_its_step_cache(tiny_wan, load):
    options = {**SIZE, "num_frames": 5, "num_inference_steps": 6, "guidance_scale": 4.0, "negative_prompt": "dog"}
    pipeline = load(tiny_wan)
    plain = diffusers.WanPipeline.from_pretrained(tiny_wan)
    exact = plainly(plain, **options)
    plain.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=5.0))
    cached = plainly(plain, **options)
    assert np.abs(cached.frames.astype(int) - exact.frames).max() > 5
    assert_equals_plain(pipeline.generate("a cat", fps=16, step_cache=5, **options), cached)
    output = pipeline.generate("a cat", fps=16, **options)
    assert_equals_plain(output, exact)
    assert output.settings["backend"] == "diffusers"
    assert_same(output.frames, load(tiny_wan, backend="ditfuse").generate("a cat", **options).frames)


def test_bf16_is_the_plain_pipeline_in_bf16(saved, load, unpatched):
    folder = saved("sd3").folder
    with pytest.warns(DitfuseWarning, match="its vae is loaded as bf16, and not fp32"):
        output = load(folder, dit_precision="bf16").generate("a cat", **STEPS)
    plain = diffusers.DiffusionPipeline.from_pretrained(folder, torch_dtype=torch.bfloat16)
    assert np.array_equal(output.frames, plainly(plain, **STEPS).frames)
    assert output.settings["vae_precision"] == "bf16"


def test_a_unet_takes_fp32_noise_in_bf16_and_refuses_a_strength_that_leaves_no_step(saved, load, unpatched):
    folder = saved("sdxl").folder
    pipeline = load(folder, dit_precision="bf16", vae_precision="bf16")
    plain = diffusers.DiffusionPipeline.from_pretrained(folder, torch_dtype=torch.bfloat16)
    noise = torch.randn(1, 4, 8, 8)
    output = pipeline.generate("a cat", latents=noise, **STEPS)
    assert np.array_equal(output.frames, plainly(plain, latents=noise.bfloat16(), **STEPS).frames)
    with pytest.raises(ditfuse.InputError, match=r"is 0\.1, which leaves none of the steps"):
        pipeline.generate("a cat", image_path=picture(64, 64), strength=0.1, **STEPS)


def test_quantization_is_that_of_quantize(saved, load, unpatched):
    folder = saved("sd3").folder
    plain = diffusers.DiffusionPipeline.from_pretrained(folder)
    ditfuse.quantize(plain.transformer, "int8", ignored_layers=["ff.net"])
    ditfuse.quantize(plain.text_encoder_3, "fp8")
    options = {"quantization": "int8", "text_encoder_quantization": "fp8", "quantization_ignored_layers": "ff.net"}
    with pytest.warns(DitfuseWarning, match="no layer of the text_encoder(_2)? could be"):
        output = load(folder, **options).generate("a cat", **STEPS)
    assert np.array_equal(output.frames, plainly(plain, **STEPS).frames)
    assert not np.array_equal(output.frames, plainly(saved("sd3").plain, **STEPS).frames)
    assert output.settings["quantization"] == "int8"


def test_attention_precision_is_each_requests_own(sd3):
    before, rounded, after = (sd3.generate("a", attention_precision=p, **STEPS) for p in (None, "int8", None))
    assert torch.equal(before.latents, after.latents)
    assert 1e-4 < (rounded.latents - before.latents).abs().mean() < 0.1


@pytest.mark.parametrize("name", ["sd3", pytest.param("minimax-h3", marks=slow)])
def test_offload_with_a_lora(name, saved, load, unpatched, monkeypatch, tmp_path):
    """The CPU stands in for the device, so this shows that the hooks run, and not that memory is saved."""
    plain, folder = saved(name)
    options = {**REQUESTS[name][0], "num_inference_steps": 2}
    lora = save_lora(plain, tmp_path / "ink.safetensors", 1)
    adapted = load(folder, lora_path=lora).generate("a cat", **options)
    base = plainly(plain, **options)
    assert np.abs(adapted.frames.astype(int) - base.frames).max() > 5
    monkeypatch.setattr(torch.cpu, "mem_get_info", lambda *_: (2**40, 2**40), raising=False)
    for plan, hook in ((placement.BY_NETWORK, "_hf_hook"), (placement.BY_BLOCK, "_diffusers_hook")):
        monkeypatch.setattr(placement, "choose", lambda *_, plan=plan: plan)
        pipeline = load(folder, lora_path=lora)
        assert hasattr(pipeline._runner.networks.parts["transformer"], hook)
        output = pipeline.generate("a cat", **options)
        # Moved weights are aligned and mapped ones are not, so BLAS may round otherwise.
        torch.testing.assert_close(output.latents, adapted.latents, atol=1e-5, rtol=1e-5)
        assert_same(output.frames, adapted.frames)
        pipeline.remove_lora()
        assert_equals_plain(pipeline.generate("a cat", **options), base, name)


@pytest.mark.parametrize(
    ("options", "plan"),
    [
        ({}, placement.RESIDENT),
        ({"max_memory": "6000B"}, placement.BY_NETWORK),
        ({"max_memory": "5000B"}, placement.BY_BLOCK),
        ({"max_memory": "6000B", "dit_cpu_offload": False}, placement.RESIDENT),
        ({"text_encoder_cpu_offload": True}, placement.BY_NETWORK),
        ({"dit_layerwise_offload": True}, placement.BY_BLOCK),
        ({"component_residency": "dit=layerwise-offload"}, placement.BY_BLOCK),
    ],
)
def test_the_plan(options, plan, monkeypatch):
    monkeypatch.setattr(placement, "free_device_bytes", lambda _: 2**30)
    networks = {name: torch.nn.Linear(100, 10, bias=False) for name in ("transformer", "text_encoder")}
    assert placement.choose(ditfuse.options.engine_options(options), networks, torch.device("cuda:0")) == plan


def test_modular_blocks_have_their_own_guider_and_stop_quietly(saved, load, unpatched, tmp_path, monkeypatch):
    plain = diffusers.StableDiffusion3ModularPipeline()
    parts = saved("sd3").plain.components
    plain.update_components(**{name: parts[name] for name in plain.pretrained_component_names if name in parts})
    plain.save_pretrained(str(tmp_path))
    plain.update_components(guider=diffusers.ClassifierFreeGuidance(guidance_scale=2.0))
    options = {**SIZE, **STEPS, "strength": 0.7}
    pipeline = load(tmp_path)
    output = pipeline.generate("a cat", image_path=picture(64, 32), guidance_scale=2, **options)
    assert_equals_plain(output, plainly(plain, image=picture(64, 32), **options))
    log = logging.handlers.BufferingHandler(100)
    monkeypatch.setattr(logging.getLogger("diffusers"), "handlers", [log])
    with pytest.raises(ZeroDivisionError):
        pipeline.generate("a cat", on_step=lambda *_: 1 / 0, **SIZE, **STEPS)
    assert not log.buffer
