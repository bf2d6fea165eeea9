"""Work that is done once, or not waited for, with no change to the result."""

import collections
import copy
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ditfuse
from ditfuse import DitfuseWarning
from ditfuse.runtime import cuda_graph, sampling
from support import graphs as stand_in
from support import inside, recorded
from support.families import DISTINCT, assert_parity, guided_request
from support.inside import dit_of, encode
from support.loras import save_lora
from support.systems import MOVA

ALL = [*DISTINCT, "mova"]
on_cpu = functools.partial(ditfuse.load, device="cpu", dit_precision="fp32")


def request_for(name, **changes):
    return (MOVA if name == "mova" else guided_request(name)) | changes


def counted(**modules):
    calls = collections.Counter()
    for name, module in modules.items():
        module.register_forward_hook(lambda *_, name=name: calls.update([name]))
    return calls


@pytest.mark.parametrize("name", ["wan2.1-t2v", "qwen-image", "z-image", "flux.1-dev", "flux.2-klein-base"])
def test_recent_prompts_are_not_encoded_again(tiny, name):
    pipeline, request = on_cpu(tiny(name)), request_for(name, num_inference_steps=2)
    pipeline.family.remembered_prompts = 3
    calls = counted(encoder=[c for c in pipeline.weights if c.spec.role == "text_encoder"][-1].load())
    first = pipeline.generate("cat", **request)
    assert not torch.equal(pipeline.generate("dog", **request).latents, first.latents)
    assert torch.equal(pipeline.generate("cat", **request).latents, first.latents)
    assert calls["encoder"] == 3
    for prompt in ("owl", "cat", "dog"):
        encode(pipeline, prompt)
    assert calls["encoder"] == 5, "the owl takes the place of the dog, which was used longest ago"


def test_a_remembered_prompt_still_gets_its_note(tiny_wan):
    pipeline = on_cpu(tiny_wan)
    for _ in range(2):
        with pytest.warns(DitfuseWarning, match="reads only the first"):
            encode(pipeline, "long " * 200)


@pytest.mark.parametrize(("width", "negative"), [(80, "dog"), (80, "dog " * 20), (128, "dog " * 20)])
def test_z_image_with_captions_of_unlike_lengths(tiny, width, negative):
    assert_parity(tiny("z-image"), "cat", **request_for("z-image", height=64, width=width, negative_prompt=negative))


def test_steps_are_told_apart_by_number_even_if_their_timesteps_are_equal(tiny_wan):
    """100 steps at a shift of 12 begin 999, 999."""
    pipeline = on_cpu(tiny_wan)
    request = request_for("wan2.1-t2v", num_frames=1, height=96, width=128, num_inference_steps=100, flow_shift=12)
    assert pipeline.family.scheduler(pipeline.check(["cat"], **request).options).timesteps[:2].tolist() == [999, 999]
    runs = []
    for options in ({}, {"sparse_attention": "tile", "dense_steps": 1}):
        runs.append([])
        with pytest.raises(ZeroDivisionError):
            pipeline.generate("cat", on_step=lambda n, _, x: (runs[-1].append(x), 1 / (2 - n)), **request, **options)
    assert [torch.equal(*pair) for pair in zip(*runs, strict=True)] == [True, True, False]


@pytest.mark.parametrize("name", ["qwen-image", "flux.1-dev"])
def test_modulation_is_one_product_for_all_steps(tiny, monkeypatch, name):
    pipeline = on_cpu(tiny(name))
    calls = counted(modulation=dit_of(pipeline).load().double_blocks[0].image.modulation)
    tabled = pipeline.generate("cat", **request_for(name))
    assert calls.pop("modulation") == 2, "one for each branch"
    monkeypatch.setattr(sampling, "MOST_TABLED_STEPS", 2)
    torch.testing.assert_close(pipeline.generate("cat", **request_for(name)).latents, tabled.latents, rtol=0, atol=1e-4)
    assert calls["modulation"] == 6


def test_a_lora_set_midway_reaches_the_modulation(tiny, monkeypatch, tmp_path):
    lora, results = save_lora(tiny("qwen-image"), tmp_path / "lora.safetensors"), []
    for tabled in (100, 0):
        monkeypatch.setattr(sampling, "MOST_TABLED_STEPS", tabled)
        pipeline = on_cpu(tiny("qwen-image"))

        def on_step(done, total, latents, pipeline=pipeline):
            pipeline.set_lora(lora if done else None)

        results.append(pipeline.generate("cat", on_step=on_step, **request_for("qwen-image")).latents)
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


class NoUploads(TorchDispatchMode):
    """A copy from pageable memory waits for the device too."""

    strict = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
        assert not (self.strict and any(t.is_meta for t in tensors) and any(t.is_cpu and t.ndim for t in tensors)), op
        return result


@pytest.mark.parametrize("name", ALL)
@torch.no_grad()
def test_a_prediction_never_waits_for_the_device(tiny, monkeypatch, name):
    """Reading a meta tensor raises, and after a stage's first step so does an upload."""
    pipeline = on_cpu(tiny(name))
    family = pipeline.family
    request = pipeline.check(
        ["cat"], **request_for(name, num_inference_steps=6, sparse_attention="topk", dense_steps=1)
    )
    prompts = "cat", request.options.negative_prompt
    texts = dict(zip(prompts, encode(pipeline, *prompts), strict=True))
    image = family.encode_images(pipeline.weights, request, False) if request.images else None
    models = {spec: spec.build() for spec in family.components if spec.is_dit}
    monkeypatch.setattr(family, "device", torch.device("meta"))
    monkeypatch.setattr(pipeline.weights, "use", lambda *specs: [models[spec] for spec in specs])
    velocity = sampling.Denoiser.velocity
    strict_steps = []

    def watched(denoiser, *arguments, **options):
        with NoUploads() as mode:
            mode.strict = bool(denoiser._versions)
            strict_steps.append(mode.strict)
            return velocity(denoiser, *arguments, **options)

    monkeypatch.setattr(sampling.Denoiser, "velocity", watched)
    assert inside.sampled(pipeline, inside.sampling(pipeline, request.options, texts, image)).is_meta
    assert sum(strict_steps) >= 4


@pytest.mark.filterwarnings("error::ditfuse.DitfuseWarning")
@pytest.mark.parametrize("name", ALL)
def test_a_replayed_step_is_the_step(tiny, monkeypatch, name):
    request = request_for(name, num_inference_steps=8, num_outputs_per_prompt=1 + (name == "z-image"))
    expected, replays = on_cpu(tiny(name)).generate_many(["cat"], **request), stand_in.install(monkeypatch)
    pipeline = on_cpu(tiny(name), enable_breakable_cuda_graph=True)
    for output, wanted in zip(pipeline.generate_many(["cat"], **request), expected, strict=True):
        assert torch.equal(output.latents, wanted.latents)
    assert len(replays) >= 6 * len(expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("error::ditfuse.DitfuseWarning")
@pytest.mark.parametrize("name", ALL)
def test_real_graphs(tiny, name):
    pipelines = (ditfuse.load(tiny(name), enable_breakable_cuda_graph=wanted) for wanted in (False, True))
    assert torch.equal(*(p.generate("cat", **request_for(name, num_inference_steps=6)).latents for p in pipelines))


def test_a_graph_that_is_wrong_or_outdated_is_not_used(tiny_wan, monkeypatch, tmp_path):
    lora, replays = save_lora(tiny_wan, tmp_path / "lora.safetensors"), stand_in.install(monkeypatch)
    graphed = on_cpu(tiny_wan, enable_breakable_cuda_graph=True)

    def generate(pipeline=graphed):
        pipeline.remove_lora()
        request = request_for("wan2.1-t2v", num_inference_steps=8)
        return pipeline.generate("cat", on_step=lambda done, *_: done == 4 and pipeline.set_lora(lora), **request)

    expected = generate(on_cpu(tiny_wan))
    assert not replays, "graphs are off unless they are asked for"
    assert torch.equal(generate().latents, expected.latents) and len(set(replays)) == 2
    for capture, note in (
        (lambda work, device: functools.partial(lambda frozen: frozen, work()), "the replay differs"),
        (lambda work, device: torch.ones(2).item(), "cannot be recorded"),
    ):
        monkeypatch.setattr(cuda_graph, "capture", capture)
        with pytest.warns(DitfuseWarning, match=note):
            assert torch.equal(generate().latents, expected.latents)


def test_graphs_that_were_asked_for_run_or_say_why_not(tiny_wan, monkeypatch):
    with pytest.warns(DitfuseWarning, match="has no effect"):
        on_cpu(tiny_wan, enable_breakable_cuda_graph=True)
    replays = stand_in.install(monkeypatch)
    with pytest.warns(DitfuseWarning, match="cannot go with layerwise offload"):
        on_cpu(tiny_wan, enable_breakable_cuda_graph=True, dit_layerwise_offload=True)
    pipeline = on_cpu(tiny_wan, enable_breakable_cuda_graph=True)
    with pytest.warns(DitfuseWarning, match="cannot go with --step-cache"):
        pipeline.generate("cat", **request_for("wan2.1-t2v"), step_cache=0.1)
    assert not replays
    pipeline.generate("cat", **request_for("wan2.1-t2v"))
    assert len(replays) == 2


@pytest.mark.parametrize(
    ("name", "backend", "engine"),
    [
        ("wan2.2-ti2v", "aot_eager", {"dit_layerwise_offload": True}),
        ("z-image", "aot_eager", {"quantization": "fp8"}),
        ("flux.2-klein-base", "aot_eager", {"step_cache": 9, "sparse_attention": "tile"}),
        ("qwen-image", "eager", {}),
        ("flux.1-dev", "eager", {}),
        pytest.param("flux.2-klein-base", "inductor", {}, marks=pytest.mark.slow),
    ],
)
def test_torch_compile_gives_the_same_and_blocks_share_their_code(tiny, monkeypatch, name, backend, engine):
    compiled = []

    def counting(graph, inputs):
        compiled.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counting))
    request = request_for(name)
    pipeline = on_cpu(tiny(name), enable_torch_compile=True, **engine)
    expected = on_cpu(tiny(name), **engine).generate("cat", **request)
    torch.testing.assert_close(pipeline.generate("cat", **request).latents, expected.latents, rtol=0, atol=1e-4)
    count = len(compiled)
    pipeline.generate("cat", **request, seed=1)
    assert 2 <= count == len(compiled) <= 8


@pytest.mark.parametrize("name", ["wan2.1-i2v", "longlive"])
def test_no_block_after_the_first_two_compiles_anything(tiny, monkeypatch, name):
    def graphs_at_depth(depth):
        made = []
        torch.compiler.reset()
        with monkeypatch.context() as patch:
            patch.setattr(torch, "compile", functools.partial(torch.compile, backend=lambda g, _: made.append(g) or g))
            files = {"transformer_path": tiny(name) / "longlive.pt"} if name == "longlive" else {}
            dit = dit_of(pipeline := on_cpu(tiny(name), **files)).module
            dit.blocks.extend(copy.deepcopy(dit.blocks[0]) for _ in range(depth - len(dit.blocks)))
            for block in dit.blocks:
                block.forward = torch.compile(block.forward)
            pipeline.generate("cat", **recorded.CASES[name][1])
        return len(made)

    assert graphs_at_depth(2) == graphs_at_depth(5) > 0
