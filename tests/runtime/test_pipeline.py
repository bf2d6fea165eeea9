import collections
import weakref

import numpy as np
import pytest
import torch

import ditfuse
from ditfuse import InputError, RunError
from ditfuse.models import wan
from ditfuse.ops import _linear
from ditfuse.options import EngineOptions
from ditfuse.pipelines import open_pipeline
from support.checkpoints import WAN_1_3B, WAN_14B, edit_json
from support.inside import dit_of, vae_of

QUICK = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2}


@pytest.fixture
def pipeline(tiny_wan):
    with ditfuse.load(tiny_wan, device="cpu") as loaded:
        yield loaded


def test_an_output_and_no_file(pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = pipeline.generate("cat", **QUICK)
    assert (output.frames.shape, output.frames.dtype, output.latents.shape) == (
        (5, 32, 32, 3),
        np.uint8,
        (1, 16, 2, 4, 4),
    )
    assert (output.fps, output.seed, output.audio, output.sample_rate) == (16, 42, None, None)
    assert list(output.timings) == ["text_encoder", "denoising", "decoding"]
    assert not list(tmp_path.iterdir())
    chunks = list(pipeline.stream("cat", **QUICK))
    assert [(len(chunk.frames), chunk.final) for chunk in chunks] == [(1, False), (4, True)]
    assert np.array_equal(np.concatenate([chunk.frames for chunk in chunks]), output.frames)


def test_a_sample_depends_only_on_its_own_prompt_and_seed(pipeline):
    state = torch.get_rng_state()
    many = pipeline.generate_many(["cat", "a much longer prompt " * 3], seed=0, num_outputs_per_prompt=3, **QUICK)
    assert [output.seed for output in many] == [0, 1, 2, 0, 1, 2]
    assert len({output.frames.tobytes() for output in many}) == 6
    pipeline.generate("between", **{**QUICK, "width": 48, "flow_shift": 9})
    for seed in (0, 2):
        assert torch.equal(pipeline.generate("cat", seed=seed, **QUICK).latents, many[seed].latents)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_frames": 0}, r"from 1 to .* \(nearest: 1\)"),
        ({"num_frames": 4097}, "the limit is 4093"),
        ({"num_frames": 2}, r"1, 5, 9, \.\.\. \(nearest: 1 or 5\)"),
        ({"num_frames": 15}, "nearest: 13 or 17"),
        ({"height": 40}, "height .* is 40; .*nearest: 32 or 48"),
        ({"width": 8}, r"nearest: 16\)"),
        ({"width": 8192, "height": 8192, "num_frames": 4093}, "the frames alone need 767 GiB"),
        ({"num_inference_steps": 2.5}, "a whole number"),
        ({"guidance_scale": float("nan")}, "a number from 0 to 100"),
        ({"seed": True}, "a whole number"),
        ({"steps": 3}, "there is no option steps"),
        ({"guidence_scale": 3}, "did you mean guidance_scale"),
        ({"dit_precision": "fp32"}, r"an option of ditfuse\.load"),
        ({"image_path": "cat.png"}, "image_path .* is not supported"),
        ({"num_outputs_per_prompt": 2}, "use generate_many"),
        ({"prompt": " "}, "not blank"),
        ({"prompt": "\udcff"}, "valid UTF-8"),
    ],
)
def test_bad_requests(pipeline, options, message):
    with pytest.raises(InputError, match=message):
        pipeline.generate(**{"prompt": "cat", **QUICK, **options})


def test_size_rules_come_from_the_model(own_wan):
    edit_json(own_wan / "vae/config.json", scale_factor_spatial=16)
    with pytest.raises(InputError, match="nearest: 704 or 736"):
        open_pipeline(own_wan, EngineOptions()).check(["cat"], height=720, width=1280)


@pytest.mark.parametrize(
    ("sizes", "model_id", "expected"),
    [
        (WAN_1_3B, None, (832, 480, 81, 16, 50, 3.0)),
        (WAN_14B, None, (1280, 720, 81, 16, 50, 5.0)),
        (WAN_1_3B, "Wan-AI/Wan2.1-T2V-14B-Diffusers", (1280, 720, 81, 16, 50, 5.0)),
    ],
)
def test_defaults(own_wan, sizes, model_id, expected):
    edit_json(own_wan / "transformer/config.json", **sizes)
    o = open_pipeline(own_wan, EngineOptions(model_id=model_id)).check(["cat"]).options
    assert (o.width, o.height, o.num_frames, o.fps, o.num_inference_steps, o.guidance_scale) == expected


def test_text_is_encoded_once_a_request_and_embedded_once_an_output(pipeline, monkeypatch):
    calls = collections.Counter()
    dit = dit_of(pipeline).load()
    watched = {"encoder": pipeline.weights["text_encoder"].load(), "dit": dit, "embedding": dit.text_embedding}
    for name, module in {**watched, "kv": dit.blocks[1].cross_attention.contexts[0].kv}.items():
        module.register_forward_hook(lambda *_, name=name: calls.update([name]))
    rope_table = wan.rope_table
    monkeypatch.setattr(wan, "rope_table", lambda *args: calls.update(["rope"]) or rope_table(*args))
    pipeline.generate_many(["cat"], num_outputs_per_prompt=2, **{**QUICK, "num_inference_steps": 3})
    assert calls == {"encoder": 2, "embedding": 4, "kv": 4, "rope": 4, "dit": 12}


def test_a_cpu_without_bf16_multiplies_in_fp32(pipeline, monkeypatch):
    expected, dtypes, linear = pipeline.generate("cat", **QUICK), set(), torch.nn.functional.linear
    monkeypatch.setitem(_linear._NATIVE_16_BIT, torch.bfloat16, False)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, *rest: dtypes.add(x.dtype) or linear(x, *rest))
    widened = pipeline.generate("cat", **QUICK)
    assert dtypes == {torch.float32}
    assert dit_of(pipeline).load().proj_out.weight.dtype == torch.bfloat16
    assert (widened.latents - expected.latents).norm() < 0.02 * expected.latents.norm()


def test_fp32_reaches_every_component_and_turns_tf32_off(tiny_wan):
    pipeline, seen = ditfuse.load(tiny_wan, dit_precision="fp32", vae_precision="bf16"), []
    dit_of(pipeline).load().register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.allow_tf32))
    pipeline.generate("cat", **QUICK)
    assert (pipeline.weights["text_encoder"].load().dtype, vae_of(pipeline).load().dtype) == (
        torch.float32,
        torch.bfloat16,
    )
    assert set(seen) == {False}
    assert torch.backends.cudnn.allow_tf32


def test_nan_stops_the_run(pipeline):
    def damage(done, total, latents):
        if done == 1:
            dit_of(pipeline).load().blocks[0].ffn.up.weight[0, 0] = torch.nan

    vae_of(pipeline).load().decoder.conv_in.bias[0] = torch.nan
    with pytest.raises(RunError, match="the VAE turned finite latents into NaN"):
        pipeline.generate("cat", **QUICK)
    with pytest.raises(RunError, match="at step 2 of 2"):
        pipeline.generate("cat", on_step=damage, **QUICK)


def test_close_frees_the_weights(pipeline):
    dit = weakref.ref(dit_of(pipeline).load().proj_out.weight.untyped_storage())
    pipeline.close()
    assert dit() is None
    with pytest.raises(InputError, match="closed"):
        pipeline.generate("cat", **QUICK)
