"""What the flags that only tune speed and memory do to a run: warm-up, placement, backends and size presets."""

import contextlib
import functools
import logging
import re
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ditfuse
from ditfuse import DitfuseWarning, InputError, RunError, ops
from ditfuse.cli import first_tuning, main
from ditfuse.cli.arguments import read_generation
from ditfuse.offline.requests import checked_requests
from ditfuse.ops import _cards, _tables
from ditfuse.options import engine_options
from ditfuse.pipelines import open_pipeline
from ditfuse.runtime import cuda_graph, decoding, sampling
from ditfuse.runtime.backends import backends_for
from ditfuse.runtime.pipeline import Pipeline
from ditfuse.runtime.warmup import warmup_requests
from serve.harness import spawned
from support import libraries, tuning
from support.families import FAMILIES
from support.systems import LONGLIVE, MOVA

SMALL = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 3}
FLAGS = [f"--{name}={value}" for name, value in SMALL.items()]


@pytest.fixture
def runs(monkeypatch):
    """The size of each request that runs, how many steps it takes, and how many frames it decodes."""
    seen = []
    run, to_levels = Pipeline.run, decoding.to_levels

    def watched(pipeline, request, on_step=None, on_progress=None):
        seen.append([request.options.width, request.options.height, 0, 0])

        def step(done, *rest):
            seen[-1][2] = done
            return on_step and on_step(done, *rest)

        return run(pipeline, request, step, on_progress)

    def counted(pixels):
        seen[-1][3] += pixels.shape[1]
        return to_levels(pixels)

    monkeypatch.setattr(Pipeline, "run", watched)
    monkeypatch.setattr(decoding, "to_levels", counted)
    return seen


def test_generate_warms_up_on_its_own_request_and_gives_the_same_frames(tiny_wan, tmp_path, runs, capsys):
    def made(*flags):
        runs.clear()
        file = tmp_path / "a.safetensors"
        assert main(["generate", str(tiny_wan), "--prompt=cat", *FLAGS, f"--output-file-path={file}", *flags]) == 0
        return {name: tensor.clone() for name, tensor in load_file(file).items()}

    cold = made("--warmup-mode=off")
    assert runs == [[32, 32, 3, 5]] and "warm-up" not in capsys.readouterr().err
    torch.testing.assert_close(made("--warmup"), cold, rtol=0, atol=0)
    assert runs == [[32, 32, 1, 0], [32, 32, 0, 5], [32, 32, 3, 5]] and "warm-up" in capsys.readouterr().err
    shapes = "--warmup-resolutions", "48x16", "16x16", "--warmup-num-frames=9", "--warmup-steps=28"
    torch.testing.assert_close(made(*shapes), cold, rtol=0, atol=0)
    assert runs == [[48, 16, 3, 0], [48, 16, 0, 9], [16, 16, 3, 0], [16, 16, 0, 9], [32, 32, 3, 5]]


@pytest.mark.parametrize("name", ["wan2.2-i2v", "qwen-image-edit", "mova", "longlive"])
def test_load_warms_up_a_model_that_needs_images_or_runs_in_blocks(tiny, name, runs):
    request = {"mova": MOVA, "longlive": LONGLIVE}.get(name) or FAMILIES[name].request
    small = {name: value for name, value in request.items() if name != "image_path"}
    load = functools.partial(ditfuse.load, tiny(name), model_id="longlive" if name == "longlive" else None)
    with load(warmup_sampling_params=small) as warm, load() as cold:
        assert [steps for _, _, steps, _ in runs] == [1, 0] and runs[1][3] > 0
        assert np.array_equal(*(pipe.generate("cat", **request).frames for pipe in (warm, cold)))


@pytest.mark.slow
def test_ranks_and_a_server_warm_up(tiny_wan, tmp_path):
    with ditfuse.load(tiny_wan, num_gpus=2, device="cpu", warmup_sampling_params=SMALL, dit_precision="fp32") as pipe:
        expected = ditfuse.load(tiny_wan, dit_precision="fp32").generate("cat", **SMALL).latents
        torch.testing.assert_close(pipe.generate("cat", **SMALL).latents, expected, rtol=0, atol=1e-4)
    with spawned(tmp_path / "jobs", "--warmup-num-frames", "1") as api:
        assert api.content(api.create({"prompt": "a red circle", "num_frames": 5, "num_inference_steps": 1}))
        assert "warming up" in api.log.read_text() and "failed" not in api.log.read_text()


def test_a_warm_up_has_the_size_that_requests_will_have(tiny_wan, runs):
    pipe = open_pipeline(tiny_wan, engine_options({"warmup_resolutions": "1920x1080"}))
    with pytest.warns(DitfuseWarning, match="makes 1920 x 1072"):
        assert [request.options.height for request in warmup_requests(pipe)] == [1072]
    with ditfuse.DiffGenerator.from_pretrained(tiny_wan, warmup=True, **SMALL):
        assert runs == [[32, 32, 1, 0], [32, 32, 0, 5]]


def test_a_warm_up_is_refused_early_and_its_failure_ends_nothing(tiny_wan, monkeypatch, capsys):
    assert main(["generate", str(tiny_wan), "--prompt=cat", *FLAGS, "--warmup-resolutions=50x32"]) == 2
    assert re.fullmatch(r".*the warm-up's request cannot be made: width .* is 50.*\n", capsys.readouterr().err)

    def fail(*_):
        raise RunError("no room")

    with monkeypatch.context() as patch, pytest.warns(DitfuseWarning, match="the warm-up failed.*no room"):
        patch.setattr(sampling.Sampling, "denoise", fail)
        pipe = ditfuse.load(tiny_wan, warmup_sampling_params=SMALL)
    assert pipe.generate("cat", **SMALL).frames.shape == (5, 32, 32, 3)


def test_a_server_tunes_for_its_model_only_on_a_card_with_no_table(tiny_wan, tuning_folder, monkeypatch, capsys):
    asked = []

    def tune(options):
        asked.append((options.models, options.tokens, options.dtype))
        print("races")
        tuning.write_table(_tables.Race("any", [1], {}, "cpu", {}))

    monkeypatch.setattr(first_tuning, "tune", tune)
    pipe = open_pipeline(tiny_wan, engine_options({"dit_precision": "fp32", "device": "cpu"}))
    arguments = pipe, pipe.check(["cat"], **SMALL), logging.getLogger("test")
    first_tuning.tune_if_untuned(*arguments)
    assert not asked
    monkeypatch.setattr(_cards, "card_of", lambda device: libraries.CARDS["sm_80"])
    for _ in range(2):
        first_tuning.tune_if_untuned(*arguments)
    assert asked == [("wan-1.3b", 8, "fp32")] and not capsys.readouterr().out


def test_each_model_has_its_shape_among_tunes():
    shapes = {
        ("Wan2.2-I2V-A14B", 40): "wan-14b",
        ("FastWan2.2-TI2V-5B", 24): "wan-5b",
        ("MOVA-720p", 40): "mova",
        ("longlive", 24): "longlive",
        ("Qwen-Image-Edit-2511", 24): "qwen-image",
        ("FLUX.1-Kontext-dev", 24): "flux.1",
        ("FLUX.2-klein", 32): "flux.2-klein-9b",
        ("demo", 4): None,
    }
    assert {model: first_tuning.shape_of(*model) for model in shapes} == shapes


@pytest.fixture(scope="module")
def usual(tiny):
    return ditfuse.load(tiny("wan2.2-t2v")).generate("cat", **SMALL, flow_shift=3).frames


@pytest.mark.parametrize(
    ("options", "modes"),
    [
        ({}, "whole whole resident resident"),
        ({"performance_mode": "speed"}, "resident resident resident resident"),
        ({"performance_mode": "memory"}, "layerwise layerwise whole layerwise"),
        ({"performance_mode": "memory", "dit_cpu_offload": False}, "resident resident whole layerwise"),
        (
            {"component_residency": "transformer_2=resident,dit=layerwise-offload"},
            "layerwise resident resident resident",
        ),
        ({"component_residency": {"all": "component-offload", "dit": "resident"}}, "resident resident whole whole"),
        ({"layerwise_offload_components": ["default"]}, "whole whole whole layerwise"),
    ],
)
def test_placement_follows_the_flags_and_changes_no_bit(tiny, usual, options, modes):
    is_vae_streamed = "layerwise_offload_components" in options
    with pytest.warns(DitfuseWarning, match="offloaded whole") if is_vae_streamed else contextlib.nullcontext():
        pipe = ditfuse.load(tiny("wan2.2-t2v"), **options)
    assert np.array_equal(pipe.generate("cat", **SMALL, flow_shift=3).frames, usual)
    placed = [pipe.weights[name].placement.mode for name in ("transformer", "transformer_2", "vae", "text_encoder")]
    assert placed == modes.split()


@pytest.mark.parametrize(
    ("switch", "others", "obstacle"),
    [
        ("use_fsdp_inference", {}, "one rank"),
        ("use_fsdp_inference", {"num_gpus": 2, "hsdp_shard_dim": 2, "dit_cpu_offload": True}, "an offloaded DiT"),
        ("use_fsdp_inference", {"num_gpus": 2, "cpu_offload_components": "transformer"}, "an offloaded DiT"),
        ("enable_breakable_cuda_graph", {}, "the device cpu"),
        ("enable_breakable_cuda_graph", {"num_gpus": 2}, "several ranks"),
        ("enable_breakable_cuda_graph", {"layerwise_offload_components": "dit"}, "layerwise offload"),
    ],
)
def test_a_switch_for_speed_that_cannot_work_is_dropped_with_a_note(tiny_wan, monkeypatch, switch, others, obstacle):
    monkeypatch.setattr(cuda_graph, "can_capture", lambda device: bool(others))
    with pytest.warns(DitfuseWarning, match=f"has no effect, since it cannot go with {obstacle}"):
        pipe = open_pipeline(tiny_wan, engine_options({switch: True, "device": "cpu", **others}))
    assert getattr(pipe.family.engine, switch) is False and pipe.degrees.world == others.get("num_gpus", 1)


def test_a_network_that_the_model_lacks_cannot_be_placed(tiny_wan):
    with pytest.raises(InputError, match=r"has no transformer_2 to place; it has .*transformer"):
        ditfuse.load(tiny_wan, component_residency="transformer_2=resident")


def test_the_text_encoder_keeps_its_own_attention():
    engine = engine_options({"component_attention_backends": {"transformer": "torch_sdpa"}})
    for activity, backend in (("denoising", "sdpa"), ("text_encoder", "auto")):
        with backends_for(engine, activity):
            assert ops.default_backend("attention") == backend


@pytest.mark.parametrize("name", ["wan2.1-i2v", "flux.1-kontext"])
def test_the_decoders_precision_leaves_the_encoder_alone(tiny, name):
    request = FAMILIES[name].request
    plain = ditfuse.load(tiny(name), dit_precision="fp32").generate("cat", **request)
    mixed = ditfuse.load(tiny(name), dit_precision="fp32", vae_decode_precision="bf16").generate("cat", **request)
    assert torch.equal(mixed.latents, plain.latents) and not np.array_equal(mixed.frames, plain.frames)
    assert np.array_equal(mixed.frames, ditfuse.load(tiny(name), vae_precision="bf16").decode(plain.latents).frames)


@pytest.mark.parametrize(
    ("name", "flags", "size"),
    [
        ("wan2.1-t2v", {"1080p": "true"}, (1920, 1072)),
        ("wan2.1-t2v", {"720p": "true"}, (1280, 720)),
        ("wan2.2-ti2v", {"1080p": "true"}, (1920, 1056)),
        ("wan2.2-ti2v", {"width": "1280", "height": "720"}, (1280, 704)),
    ],
)
def test_a_preset_is_rounded_down_with_a_note(tiny, name, flags, size):
    model_path, engine, job, _ = read_generation({"model_path": tiny(name), "prompt": "cat", **flags})
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        options = checked_requests(job, open_pipeline(model_path, engine))[0].options
    assert (options.width, options.height) == size
    said = [str(note.message) for note in notes if "cannot make" in str(note.message)]
    assert [words.endswith("makes {} x {}".format(*size)) for words in said] == [True] * (size[1] != 720)
