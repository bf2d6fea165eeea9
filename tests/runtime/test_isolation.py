"""Nothing that one request does touches another, and nothing outside changes a result."""

import functools
import gc
import os
import random
import shutil
import subprocess
import sys
import traceback
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import ditfuse
from ditfuse import InputError, RunError
from ditfuse.io.stored import Stored
from ditfuse.runtime import component, torch_settings
from support import recorded
from support.families import DISTINCT, guided_request, picture
from support.inside import dit_of
from support.loras import save_lora
from support.systems import LONGLIVE

CLIP = {"height": 32, "width": 32, "num_frames": 9, "num_inference_steps": 3}
BLOCKS = {"num_frame_per_block": 1, "local_attn_size": 2, "sink_size": 1}
MOVED = dict.fromkeys(("text_encoder_cpu_offload", "image_encoder_cpu_offload", "vae_cpu_offload"), True)
PLACEMENTS = {
    "resident": {"dit_cpu_offload": False},
    "whole": {"dit_cpu_offload": True, **MOVED},
    "layerwise": {"dit_layerwise_offload": True, **MOVED},
}
REQUESTS = {
    "wan2.2-i2v": {**CLIP, "image_path": picture(32, 32)},
    "wan2.1-i2v": {**CLIP, "image_path": picture(32, 32)},
    "longlive": {**CLIP, **BLOCKS, "num_inference_steps": 2},
    "qwen-image": {"height": 32, "width": 32, "num_inference_steps": 3},
}


def loader(tiny, name):
    files = {"transformer_path": tiny(name) / "longlive.pt"} if name == "longlive" else {}
    return functools.partial(ditfuse.load, tiny(name), device="cpu", **files)


def same(output, expected):
    return torch.equal(output.latents, expected.latents) and np.array_equal(output.frames, expected.frames)


class Stop(Exception):
    pass


class Scene:
    """Threads that do all sorts of things to one pipeline, and keep each result with the LoRA that it records."""

    def __init__(self, pipeline, request, loras):
        self.pipeline, self.request, self.loras = pipeline, request, loras
        self.results = []

    def play(self, seed, turns):
        rng = random.Random(seed)
        streams = []
        for _ in range(turns):
            options = {
                "seed": rng.randrange(2),
                "quantization": rng.choice(["off", "fp8"]),
                "step_cache": rng.choice([0, 100]),
            }
            action = rng.choice([self.generate, self.preview, self.fail, self.change_lora, self.stream, self.stream])
            streams += filter(None, [action(rng, options)])
            for stream in rng.sample(streams, len(streams)):
                if rng.random() < 0.15:  # Some are closed, and the others left to the garbage collector.
                    streams.remove(stream)
                    stream[1].close() if rng.random() < 0.5 else None
                elif not self.advance(*stream):
                    streams.remove(stream)
        for stream in streams:
            while self.advance(*stream):
                pass

    def keep(self, options, chunks):
        (settings,) = {repr(chunk.settings) for chunk in chunks}
        assert ("'quantization': 'fp8'" in settings) == (options["quantization"] == "fp8")
        lora = next((lora["path"] for lora in chunks[0].settings["loras"]), None)
        latents = torch.cat([chunk.latents for chunk in chunks if chunk.latents is not None], 2)
        self.results.append((tuple(options.items()), lora, latents, np.concatenate([c.frames for c in chunks])))

    def generate(self, rng, options, on_step=None):
        self.keep(options, [self.pipeline.generate("cat", on_step=on_step, **self.request, **options)])

    def preview(self, rng, options):
        self.generate(rng, options, lambda done, total, latents: self.pipeline.decode(latents))

    def fail(self, rng, options):
        def stop(done, *_, at=rng.randrange(3)):  # noqa: B008
            if done == at:
                raise Stop

        with pytest.raises(Stop):
            self.generate(rng, options, stop)
        with pytest.raises(InputError):
            self.pipeline.set_lora(self.loras[-1], lora_target="nothing")

    def change_lora(self, rng, options):
        self.pipeline.set_lora(rng.choice(self.loras))

    def stream(self, rng, options):
        return options, self.pipeline.stream("cat", **self.request, **options), []

    def advance(self, options, stream, chunks):
        if chunk := next(stream, None):
            chunks.append(chunk)
        else:
            self.keep(options, chunks)
        return chunk


def assert_undisturbed(load, engine, name, tiny, tmp_path, seed):
    loras = [None, *(str(save_lora(tiny(name), tmp_path / f"{n}.safetensors")) for n in ("a", "bb"))]
    with load(**engine) as pipeline, ThreadPoolExecutor(3) as pool:
        scene = Scene(pipeline, REQUESTS[name], loras)
        for play in [pool.submit(scene.play, 3 * seed + thread, 7) for thread in range(3)]:
            play.result()
        gc.collect()
        assert pipeline.alive and not pipeline._open_runs
        if "num_gpus" not in engine:
            assert all(c.placement.mode == "resident" or not c.is_loaded for c in pipeline.weights)
    assert len(scene.results) >= 6
    ranks = {name: value for name, value in engine.items() if name == "num_gpus"}
    with load(**ranks) as alone:
        for options, lora, latents, frames in scene.results:
            alone.set_lora(lora)
            expected = alone.generate("cat", **REQUESTS[name], **dict(options))
            assert torch.equal(latents, expected.latents) and np.array_equal(frames, expected.frames), (options, lora)


@pytest.mark.parametrize(
    ("name", "placement", "seed"),
    [
        pytest.param(name, placement, seed, marks=[pytest.mark.slow] * (seed > 0 or (row + column) % 2 == 1))
        for row, name in enumerate(REQUESTS)
        for column, placement in enumerate(PLACEMENTS)
        for seed in range(2)
    ],
)
def test_interleaved_requests_each_get_the_bits_that_they_would_alone(tiny, tmp_path, name, placement, seed):
    assert_undisturbed(loader(tiny, name), PLACEMENTS[placement], name, tiny, tmp_path, seed)


@pytest.mark.slow
def test_the_same_on_sharded_ranks(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Scene, "preview", Scene.generate)  # With ranks, a call in on_step is refused.
    engine = {"num_gpus": 2, "use_fsdp_inference": True, "vae_cpu_offload": True}
    assert_undisturbed(loader(tiny, "longlive"), engine, "longlive", tiny, tmp_path, 0)


def test_a_stream_keeps_its_own_lora_quantisation_and_new_prompt(tiny, tmp_path):
    load = loader(tiny, "longlive")
    request = REQUESTS["longlive"]
    expected = load().generate("x", block_prompts=["cat", "dog", "dog"], **request)
    pipeline = load(vae_cpu_offload=True)
    stream = pipeline.stream("cat", **request)
    pipeline.set_lora(save_lora(tiny("longlive"), tmp_path / "lora.safetensors"))
    chunks = [next(stream)]
    pipeline.set_prompt("dog")
    assert "prompt_changes" not in pipeline.generate("owl", quantization="fp8", **request).settings
    chunks += stream
    assert np.array_equal(np.concatenate([chunk.frames for chunk in chunks]), expected.frames)
    assert [chunk.settings.get("prompt_changes") for chunk in chunks] == [None, *[[{"block": 1, "prompt": "dog"}]] * 2]
    assert chunks[-1].settings["loras"] == [] and "quantization" not in chunks[-1].settings
    with pytest.warns(ditfuse.DitfuseWarning, match="no request is running"):
        pipeline.set_prompt("cat")


def test_a_prompt_from_another_thread_goes_to_the_stream_and_not_to_a_request_between_its_chunks(tiny):
    pipeline = loader(tiny, "longlive")()
    request = REQUESTS["longlive"]
    stream = pipeline.stream("cat", **request)
    next(stream)
    with ThreadPoolExecutor(1) as pool:
        between = pipeline.generate(
            "owl", on_step=lambda *_: pool.submit(pipeline.set_prompt, "dog").result(), **request
        )
    assert "prompt_changes" not in between.settings and next(stream).settings["prompt_changes"][0]["prompt"] == "dog"


def test_a_preview_changes_nothing_even_with_the_step_cache_and_an_offloaded_dit(tiny_wan):
    request = {**CLIP, "num_inference_steps": 8, "step_cache": 100}
    pipeline = ditfuse.load(tiny_wan, **PLACEMENTS["whole"])
    previews = []
    output = pipeline.generate("cat", on_step=lambda *step: previews.append(pipeline.decode(step[2])), **request)
    assert same(output, ditfuse.load(tiny_wan).generate("cat", **request)) and same(previews[-1], output)


def test_on_step_may_wait_for_a_thread_that_uses_the_pipeline_and_is_not_disturbed_by_it(tiny_wan, tmp_path):
    lora = save_lora(tiny_wan, tmp_path / "lora.safetensors")
    pipeline = ditfuse.load(tiny_wan, **PLACEMENTS["whole"])
    expected = pipeline.generate("cat", **CLIP)
    previews = []

    def preview(latents):
        pipeline.set_lora(lora)
        pipeline.generate("dog", quantization="fp8", **CLIP)
        previews.append(pipeline.decode(latents))

    with ThreadPoolExecutor(1) as pool:
        output = pipeline.generate("cat", on_step=lambda *step: pool.submit(preview, step[2]).result(60), **CLIP)
    assert same(output, expected) and same(previews[-1], expected) and output.settings == expected.settings


def test_a_finished_stream_takes_no_new_prompt(tiny):
    pipeline = loader(tiny, "longlive")()
    finished, running = (pipeline.stream("cat", **REQUESTS["longlive"]) for _ in range(2))
    while not next(finished).final:
        pass
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, running).result()
    pipeline.set_prompt("dog")
    assert next(running).settings["prompt_changes"] == [{"block": 1, "prompt": "dog"}]


def test_a_lora_set_in_on_step_serves_the_rest_of_that_request_and_is_recorded(tiny_wan, tmp_path):
    first, second = (str(save_lora(tiny_wan, tmp_path / f"{name}.safetensors")) for name in ("a", "bb"))
    pipeline = ditfuse.load(tiny_wan, lora_path=first)
    changes = iter([second])

    def on_step(done, total, latents):
        if done == 1 and (lora := next(changes, None)):
            pipeline.set_lora(lora)

    mixed, later = pipeline.generate_many(["cat"], num_outputs_per_prompt=2, on_step=on_step, **CLIP)
    expected = ditfuse.load(tiny_wan, lora_path=second).generate("cat", seed=43, **CLIP)
    assert same(later, expected) and later.settings["loras"] == expected.settings["loras"]
    assert mixed.settings["loras"][0]["path"] == first and "lora_changes" not in later.settings
    assert mixed.settings["lora_changes"] == [{"step": 1, "loras": expected.settings["loras"]}]


def test_health_and_checks_do_not_wait_for_a_running_request(tiny_wan):
    pipeline = ditfuse.load(tiny_wan)

    def look():
        return pipeline.alive and pipeline.check(["dog"]) and pipeline.memory_plan and pipeline.peak_memory_mib()

    with ThreadPoolExecutor(1) as pool:
        pipeline.generate("cat", on_step=lambda *_: pool.submit(look).result(60) or pytest.fail(), **CLIP)


def torch_state():
    backends = torch.backends
    switches = (
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.mkldnn.matmul,
        backends.mkldnn.conv,
    )
    older = backends.cudnn.allow_tf32, torch.get_float32_matmul_precision(), backends.cudnn.benchmark
    return torch.get_default_dtype(), *older, *(switch.fp32_precision for switch in switches)


@pytest.fixture
def odd_torch():
    """Sets what a caller might have set, and returns torch's state then."""

    def apply(dtype):
        torch.set_default_dtype(dtype)
        torch.set_float32_matmul_precision("medium")
        torch.backends.cudnn.benchmark = True
        return torch_state()

    yield apply
    torch.set_default_dtype(torch.float32)
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.benchmark = False


@pytest.mark.parametrize("name", [*DISTINCT, "mova", "ming", "longlive"])
def test_torchs_global_settings_change_no_result_and_are_left_alone(tiny, odd_torch, name):
    load = functools.partial(loader(tiny, name), dit_precision="fp32")
    request = recorded.CASES[name][1]
    expected = load().generate(recorded.PROMPT, **request)
    state = odd_torch(torch.float64 if name == "z-image" else torch.bfloat16)
    seen = set()
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode(), sdpa_kernel(SDPBackend.MATH):
        output = load().generate(recorded.PROMPT, on_step=lambda *_: seen.add(torch_state()), **request)
    assert same(output, expected) and seen == {state} == {torch_state()}


def test_two_pipelines_in_two_threads_leave_torchs_settings_alone(tiny_wan, odd_torch):
    state = odd_torch(torch.bfloat16)

    def generate(precision):
        return [ditfuse.load(tiny_wan, dit_precision=precision).generate("cat", **CLIP) for _ in range(2)]

    with ThreadPoolExecutor(2) as pool:
        assert all(same(*pair) for pair in pool.map(generate, ("fp32", "bf16")))
    assert torch_state() == state


def test_a_setting_that_another_thread_changes_during_a_request_stays_changed(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    with torch_settings.pinned():
        torch.backends.cudnn.benchmark = True
    assert torch.backends.cudnn.benchmark


def test_an_inherited_precision_is_still_inherited_after_a_request():
    script = """
import torch
from ditfuse.runtime.torch_settings import pinned
torch.backends.fp32_precision = "tf32"
with pinned():
    print(torch.backends.mkldnn.conv.fp32_precision)
print(torch.backends.mkldnn.conv.fp32_precision)
torch.backends.fp32_precision = "ieee"
print(torch.backends.mkldnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [
        "ieee",
        "tf32",
        "ieee",
        "ieee",
    ]


def test_paths_are_resolved_when_they_are_given(tiny_wan, tmp_path, monkeypatch):
    shutil.copytree(tiny_wan, tmp_path / "model")
    shutil.copytree(tiny_wan / "vae", tmp_path / "vae")
    save_lora(tiny_wan, tmp_path / "lora.safetensors")
    monkeypatch.chdir(tmp_path)
    pipeline = ditfuse.load("model", vae_path="vae", lora_path="lora.safetensors", **PLACEMENTS["layerwise"])
    expected = pipeline.generate("cat", **CLIP)
    monkeypatch.chdir(tiny_wan)
    pipeline.generate("dog", quantization="fp8", **CLIP)
    assert same(pipeline.generate("cat", **CLIP), expected)


def touch_a_shard(folder):
    os.utime(sorted(folder.glob("transformer/*.safetensors"))[-1], ns=(0, 0))


def test_a_change_whose_files_were_touched_changes_nothing(own_wan, tmp_path):
    lora = save_lora(own_wan, tmp_path / "lora.safetensors")
    pipeline = ditfuse.load(own_wan)
    expected = pipeline.generate("cat", **CLIP)
    touch_a_shard(own_wan)
    for change in (lambda: pipeline.set_lora(lora), lambda: pipeline.generate("cat", quantization="fp8", **CLIP)):
        with pytest.raises(RunError, match="has changed since it was opened"):
            change()
        assert pipeline.alive and pipeline.loras == () and same(pipeline.generate("cat", **CLIP), expected)


def test_health_says_no_if_the_usual_weights_were_given_up_and_their_files_touched(own_wan):
    pipeline = ditfuse.load(own_wan)
    pipeline.generate("cat", quantization="fp8", **CLIP)
    touch_a_shard(own_wan)
    with pytest.raises(RunError, match="has changed since it was opened"):
        pipeline.generate("cat", **CLIP)
    assert not pipeline.alive


def test_an_interrupt_while_layers_are_being_quantised_leaves_none_so(tiny_wan):
    pipeline = ditfuse.load(tiny_wan)
    expected = pipeline.generate("cat", **CLIP)
    with mock.patch.object(component, "WeightGroup", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        pipeline.generate("cat", quantization="fp8", **CLIP)
    assert same(pipeline.generate("cat", **CLIP), expected)


@pytest.mark.parametrize("lasting", [False, True])
def test_a_change_that_fails_midway_is_undone_or_health_says_no(own_wan, tmp_path, monkeypatch, lasting):
    lora = save_lora(own_wan, tmp_path / "lora.safetensors")
    pipeline = ditfuse.load(own_wan)
    expected = pipeline.generate("cat", **CLIP)
    read_bytes = Stored.read_bytes
    reads = []

    def failing(stored, *arguments):
        reads.extend([stored] * (stored.file != lora))
        if len(reads) == 9:
            touch_a_shard(own_wan) if lasting else None
            raise RunError("the disk went away")
        return read_bytes(stored, *arguments)

    monkeypatch.setattr(Stored, "read_bytes", failing)
    with pytest.raises(RunError, match="went away"):
        pipeline.set_lora(lora)
    assert pipeline.loras == () and pipeline.alive != lasting
    assert lasting or same(pipeline.generate("cat", **CLIP), expected)


def test_huge_requests_are_refused_at_once_or_take_constant_memory(tiny_wan):
    pipeline = ditfuse.load(tiny_wan)
    with pytest.raises(InputError, match="the frames alone need 593 GiB"):
        pipeline.generate_many(["cat"] * 10, num_outputs_per_prompt=1000, height=512, width=512, num_frames=81)
    request = pipeline.check([f"cat {n}" for n in range(100_000)], num_outputs_per_prompt=1000, **CLIP)
    encodings = []
    pipeline.weights["text_encoder"].load().register_forward_hook(lambda *_: encodings.append(1))
    tracemalloc.start()
    first = next(pipeline.run(request))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert first.number == 0 and len(encodings) <= 129 and peak < 2**24


def test_prompts_past_the_first_batch_keep_their_numbers_and_seeds(tiny_wan, monkeypatch):
    pipeline = ditfuse.load(tiny_wan)
    request = {**CLIP, "num_frames": 1, "num_outputs_per_prompt": 2}
    expected = pipeline.generate_many(["a", "b", "c"], **request)
    monkeypatch.setattr(pipeline.family, "prompts_at_once", lambda request: 2)
    outputs = pipeline.generate_many(["a", "b", "c"], **request)
    assert [output.number for output in outputs] == list(range(6)) and all(map(same, outputs, expected))


def test_the_record_of_a_very_long_shot_is_small(tiny):
    pipeline = loader(tiny, "longlive")()
    request = {**LONGLIVE, "shot_prompts": ["a cat " * 80], "shot_durations": [400_000]}
    settings = next(pipeline.stream("x", **request)).settings
    assert len(repr(settings)) < 3000 and settings["shot_durations"] == (400_000,)


def test_a_pipeline_shows_few_names_and_a_short_stack(tiny_wan):
    pipeline = ditfuse.load(tiny_wan)
    assert len([name for name in dir(pipeline) if name[0] != "_"]) <= 22
    stacks = []
    qkv = dit_of(pipeline).load().blocks[0].self_attention.qkv
    qkv.register_forward_pre_hook(
        lambda *_: stacks.append([frame for frame, _ in traceback.walk_stack(sys._getframe())])
    )
    pipeline.generate("cat", **guided_request("wan2.1-t2v"))
    assert len([frame for frame in stacks[0] if frame.f_globals["__name__"].startswith("ditfuse")]) <= 12
