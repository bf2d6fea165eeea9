"""What `Pipeline` promises holds through diffusers too: seeds, steps, turns, LoRAs and refusals."""

import threading

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from ditfuse import DitfuseWarning, InputError, RunError
from ditfuse.options import engine_options
from ditfuse.pipelines import open_pipeline
from ditfuse.runtime.warmup import warmup_requests
from support.families import picture
from support.foreign import assert_same, plainly, save_lora

STEPS = {"num_inference_steps": 3}


def test_each_output_is_what_its_seed_gives_alone(sd3):
    state = torch.get_rng_state()
    outputs = sd3.generate_many(["a cat", "a dog"], num_outputs_per_prompt=2, seed=5, **STEPS)
    assert [(o.settings["prompt"], o.seed) for o in outputs] == [("a cat", 5), ("a cat", 6), ("a dog", 5), ("a dog", 6)]
    (chunk,) = sd3.stream("a dog", seed=6, **STEPS)
    assert torch.equal(chunk.latents, outputs[3].latents) and not torch.equal(chunk.latents, outputs[2].latents)
    listed = sd3.generate_many(["a cat", "a dog"], seed=[6, 5], **STEPS)
    assert torch.equal(listed[0].latents, outputs[1].latents) and torch.equal(listed[1].latents, outputs[2].latents)
    assert chunk.timings.keys() == {"text_encoder", "denoising", "decoding"}
    assert torch.equal(state, torch.get_rng_state())


def test_on_step_sees_what_diffusers_own_callback_sees(sd3, saved):
    ours, theirs = [], []
    sd3.generate("a cat", on_step=lambda *step: ours.append(step), **STEPS)
    plainly(saved("sd3").plain, callback_on_step_end=lambda *step: theirs.append(step[3]["latents"]) or {}, **STEPS)
    assert [step[:2] for step in ours] == [(0, 3), (1, 3), (2, 3), (3, 3)]
    noise = torch.randn(1, 16, 8, 8, generator=torch.Generator().manual_seed(42))
    torch.testing.assert_close([step[2] for step in ours], [noise, *theirs], atol=1e-4, rtol=1e-4)


def test_stopping_and_other_requests_in_between_change_nothing(sd3):
    expected = sd3.generate("a cat", **STEPS).latents

    def stop(done, total, latents):
        if done == 2:
            raise ValueError("enough")

    with pytest.raises(ValueError, match=r"^enough$") as raised:
        sd3.generate("a cat", on_step=stop, **STEPS)
    assert type(raised.value) is ValueError

    def interrupt(done, total, latents):
        options = {"num_inference_steps": 2, "guidance_scale": 1, "attention_precision": "int8"}
        if done == 1:
            other = threading.Thread(target=sd3.generate, args=["a dog"], kwargs=options)
            other.start()
            other.join()
        latents.zero_()

    assert torch.equal(sd3.generate("a cat", on_step=interrupt, **STEPS).latents, expected)


def test_the_callers_torch_settings_change_nothing(sd3):
    expected = sd3.generate("a cat", **STEPS).latents
    seen = []
    with torch.autocast("cpu"), torch.device("meta"):
        output = sd3.generate("a cat", on_step=lambda *_: seen.append(torch.is_autocast_enabled("cpu")), **STEPS)
    assert torch.equal(output.latents, expected) and all(seen)


def test_loras(sd3, saved, tmp_path):
    plain = diffusers.DiffusionPipeline.from_pretrained(saved("sd3").folder)
    files = [save_lora(plain, tmp_path / f"{seed}.safetensors", seed) for seed in (1, 2)]
    for file in files:
        plain.load_lora_weights(file.parent, weight_name=file.name, adapter_name=file.stem)
    plain.set_adapters(["1", "2"], [0.5, -1.0])
    base = sd3.generate("a cat", **STEPS)
    earlier = sd3.stream("a cat", **STEPS)
    try:
        sd3.set_lora(files, [0.5, -1.0])
        adapted = sd3.generate("a cat", **STEPS)
        assert_same(adapted.frames, plainly(plain, **STEPS).frames)
        assert np.abs(adapted.frames.astype(int) - base.frames).max() > 20
        assert [lora["scale"] for lora in adapted.settings["loras"]] == [0.5, -1.0]
        assert torch.equal(next(earlier).latents, base.latents)

        (tmp_path / "torn.safetensors").write_bytes(b"not tensors")
        foreign = {f"unet.other.lora_{side}.weight": torch.ones(2, 2) for side in "AB"}
        save_file(foreign, tmp_path / "foreign.safetensors")
        torch.save({}, tmp_path / "pickle.pt")
        failures = {
            "torn.safetensors": "cut off or damaged",
            "foreign.safetensors": "nothing in",
            "pickle.pt": "is not a .saf",
        }
        for name, message in failures.items():
            with pytest.raises(InputError, match=message):
                sd3.set_lora([files[0], tmp_path / name])
        with pytest.raises(InputError, match="--lora-alpha cannot"):
            sd3.set_lora(files[0], lora_alpha=4)
        assert len(sd3.loras) == 2 and torch.equal(sd3.generate("a cat", **STEPS).latents, adapted.latents)

        changed = sd3.generate("a cat", on_step=lambda done, *_: done == 0 and sd3.remove_lora(), **STEPS)
        assert torch.equal(changed.latents, base.latents)
        assert changed.settings["lora_changes"] == [{"step": 0, "loras": []}]
    finally:
        sd3.remove_lora()


def test_failures_while_running_are_named(saved, load, unpatched):
    pipeline = load(saved("sd3").folder)
    parts = pipeline._runner.networks.parts

    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with parts["vae"].decoder.register_forward_pre_hook(exhausted), pytest.raises(RunError, match="try a smaller size"):
        pipeline.generate("a cat", **STEPS)
    parts["transformer"].proj_out.bias[0] = torch.nan
    with pytest.raises(RunError, match="stopped being finite at step 1 of 3"):
        pipeline.generate("a cat", **STEPS)
    pipeline.close()
    with pytest.raises(InputError, match="has been closed"):
        pipeline.generate("a cat")


MASK = Image.new("L", (80, 48), 255)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sd3", {"true_cfg_scale": 2}, r"true_cfg_scale \(--true-cfg-scale\) is not supported"),
        ("sd3", {"scheduler": "unipc"}, r"\(--scheduler\) is not supported by diffusers' StableDiffusion3Pipeline"),
        ("sd3", {"guidance_rescale": 0.5}, "guidance_rescale .* no such argument"),
        ("sd3", {"sparse_attention": "tile"}, "sparse_attention .* is not supported"),
        ("sd3", {"quantization": "int8"}, "chosen once, when loading"),
        ("sd3", {"num_frames": 5}, "takes only 1"),
        ("sd3", {"width": 72}, "StableDiffusion3Pipeline refuses this request: .* divisible by 16"),
        ("sd3", {"strength": 0.5}, "strength .* without image_path"),
        ("sd3", {"mask_path": MASK}, "needs image_path"),
        ("sd3", {"image_path": [picture(), picture()]}, "names 2 images"),
        ("sd3", {"generator_device": "cuda"}, "needs a GPU"),
        ("sd3", {"latents": torch.zeros(2, 16, 8, 8)}, "a row for each output, so 1"),
        ("sd3", {"diffusers_kwargs": {"clip_skips": 1}}, r"does not take \(did you mean clip_skip\?\)"),
        ("sd3", {"diffusers_kwargs": {"generator": 1}}, "cannot set generator; use --seed"),
        ("sd3", {"diffusers_kwargs": {"height": 32}, "height": 32}, "which --height sets too"),
        ("sd3", {"diffusers_kwargs": '{"max_sequence_length": 600}'}, "cannot be greater than 512"),
        ("sdxl", {"sigmas": [1, 0.5]}, "are for flow models"),
        ("flux-fill", {}, r"needs image_path \(--image-path\)"),
        ("flux-fill", {"image_path": picture()}, r"needs mask_path \(--mask-path\)"),
        ("cogvideox", {"width": 40}, r"\(nearest: 32 or 48\)"),
        ("qwen-image-2.1", {"width": 48}, "would change --width 48 to --width 32"),
        ("qwen-image-2.1", {"guidance_scale": 4}, "whose guidance is --true-cfg-scale"),
        ("qwen-image-2.1", {"image_path": picture(), "mask_path": MASK}, "mask_path .* is not supported"),
        ("ltx-2", {"num_frames": 10}, r"takes 1, 9, 17, ... \(nearest: 9 or 17\)"),
        ("ltx-2", {"height": 48}, r"\(nearest: 32 or 64\)"),
        ("minimax-h3", {"num_frames": 125}, r"\(nearest: 124 or 141\)"),
        ("minimax-h3", {"fps": 30}, "makes only 24"),
        ("minimax-h3", {"negative_prompt": "dog"}, "negative_prompt .* no such argument"),
        ("minimax-h3", {"guidance_scale": 3}, "guidance_scale .* no such argument"),
        ("minimax-h3", {"diffusers_kwargs": {"keyframes": []}}, "does not take"),
    ],
)
def test_refusals_need_no_weights(opened, name, options, message):
    with pytest.raises(InputError, match=message):
        opened(name).check(["a cat"], **options)


def test_a_warm_up_brings_the_mask_that_a_pipeline_needs(opened):
    folder = opened("flux-fill").family.checkpoint.source
    (request,) = warmup_requests(open_pipeline(folder, engine_options({"warmup": True})))
    assert request.mask is not None


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sd3", {"negative_prompt": "dog", "guidance_scale": 1}, "negative prompt has no effect"),
        ("qwen-image-2.1", {"negative_prompt": "dog"}, "negative prompt has no effect"),
        ("flux-fill", {"image_path": picture(80, 48), "mask_path": MASK}, "1024 x 1024 from a picture of 80 x 48"),
        ("sd3", {"step_cache": 0.1}, "every step is run in full"),
        ("ltx-2", {"num_frames": 15, "adjust_frames": True}, "adjusted from 15 to 17"),
        ("ltx-2", {"num_frames": 15, "num_frames_round_down": True}, "adjusted from 15 to 9"),
    ],
)
def test_notes(opened, name, options, message):
    with pytest.warns(DitfuseWarning, match=message):
        opened(name).check(["a cat"], **options)


def test_sizes_are_known_before_the_run_where_the_pipeline_chooses_them_first(opened):
    request = opened("qwen-image-2.1").check(["a cat"], image_path=picture(200, 50))
    assert (request.options.width, request.options.height, request.is_size_open) == (2048, 512, False)
    assert opened("ltx-2").defaults.num_frames == 121
    assert opened("minimax-h3").check(["a cat"]).is_size_open


def test_what_the_pipeline_changes_late_is_noted_and_recorded(saved, load, unpatched):
    pipeline = load(saved("qwen-image-2.1").folder)
    pipeline.family.blueprint._settings["sample_sigmas"] = [1.0, 0.5]
    with pytest.warns(DitfuseWarning, match="is 9, but QwenImage21 runs 2 steps"):
        pipeline.generate("a cat", width=32, height=32, num_inference_steps=9)
    pipeline = load(saved("sd3").folder)
    pipeline._runner.networks.parts["vae"].decoder.register_forward_hook(lambda *call: call[2][..., :40])
    with pytest.warns(DitfuseWarning, match="is 48, but StableDiffusion3 has made it 40"):
        assert pipeline.generate("a cat", width=48, **STEPS).settings["width"] == 40
    with pytest.warns(DitfuseWarning, match="diffusers says: .* truncated"):
        pipeline.generate("a cat" * 40, **STEPS)


def test_a_pipeline_that_needs_a_picture_says_so(tiny):
    pipeline = open_pipeline(tiny("wan2.1-i2v"), engine_options({"backend": "diffusers", "dit_precision": "fp32"}))
    assert pipeline.family.needs_image
    with pytest.raises(InputError, match=r"needs image_path \(--image-path\)"):
        pipeline.check(["a cat"])
