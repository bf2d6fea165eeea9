"""Work that is done once, or not waited for, with no change to the result."""

import collections
import functools

import diffusers
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import ditfuse
from ditfuse import DitfuseWarning, InputError
from ditfuse.runtime import graphs, passes
from ditfuse.runtime.family import Conditions
from ditfuse.runtime.schedulers import without_waiting
from support import graphs as stand_in
from support.families import DISTINCT, assert_parity, guided_request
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
    pipeline.recent.capacity = 3
    calls = counted(encoder=[c for c in pipeline.components if c.role == "text_encoder"][-1].load())
    first = pipeline.generate("cat", **request)
    assert not torch.equal(pipeline.generate("dog", **request).latents, first.latents)
    assert torch.equal(pipeline.generate("cat", **request).latents, first.latents)
    assert calls["encoder"] == 3
    for prompt in ("owl", "cat", "dog"):
        pipeline.encode(prompt)
    assert calls["encoder"] == 5, "the owl takes the place of the dog, which was used longest ago"


def test_a_remembered_prompt_still_gets_its_note(tiny_wan):
    pipeline = on_cpu(tiny_wan)
    for _ in range(2):
        with pytest.warns(DitfuseWarning, match="reads only the first"):
            pipeline.encode("long " * 200)


def test_wans_branches_share_the_first_self_attention(tiny_wan):
    pipeline = on_cpu(tiny_wan)
    dit = pipeline.dit.load()
    calls = counted(first=dit.blocks[0].self_attention, second=dit.blocks[1].self_attention, time=dit.time_projection)
    pipeline.generate("cat", **request_for("wan2.1-t2v"))
    assert calls == {"first": 3, "second": 6, "time": 1}


@pytest.mark.parametrize(("width", "negative", "runs"), [(80, "dog", 3), (80, "dog " * 20, 6), (128, "dog " * 20, 3)])
def test_z_images_branches_share_the_refiner_unless_filler_tokens_would_tell(tiny, width, negative, runs):
    request = request_for("z-image", height=64, width=width, negative_prompt=negative)
    assert_parity(tiny("z-image"), "cat", **request)
    pipeline = on_cpu(tiny("z-image"))
    calls = counted(refiner=pipeline.dit.load().noise_refiner[0])
    pipeline.generate("cat", **request)
    assert calls["refiner"] == runs


@pytest.mark.parametrize(("name", "products"), [("qwen-image", 1), ("flux.1-dev", 2)])
def test_modulation_is_one_product_for_all_steps(tiny, monkeypatch, name, products):
    pipeline = on_cpu(tiny(name))
    calls = counted(modulation=pipeline.dit.load().double_blocks[0].image.modulation)
    tabled = pipeline.generate("cat", **request_for(name))
    assert calls.pop("modulation") == products
    monkeypatch.setattr(passes, "MOST_TABLED_STEPS", 2)
    torch.testing.assert_close(pipeline.generate("cat", **request_for(name)).latents, tabled.latents, rtol=0, atol=1e-4)
    assert calls["modulation"] == 6


def test_a_lora_set_midway_reaches_the_modulation(tiny, monkeypatch, tmp_path):
    lora, results = save_lora(tiny("qwen-image"), tmp_path / "lora.safetensors"), []
    for tabled in (100, 0):
        monkeypatch.setattr(passes, "MOST_TABLED_STEPS", tabled)
        pipeline = on_cpu(tiny("qwen-image"))

        def on_step(done, total, latents, pipeline=pipeline):
            pipeline.set_lora(lora if done else None)

        results.append(pipeline.generate("cat", on_step=on_step, **request_for("qwen-image")).latents)
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


@pytest.mark.parametrize("config", [{}, {"solver_order": 3}, {"solver_type": "bh1", "final_sigmas_type": "sigma_min"}])
def test_unipc_on_unit_vectors_is_unipc(config):
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    theirs, inner = (diffusers.UniPCMultistepScheduler(**flow, **config) for _ in range(2))
    theirs.set_timesteps(9), inner.set_timesteps(9)
    ours, expected = without_waiting(inner), torch.randn(1, 4, 2, 3, 3)
    latents = expected.clone()
    assert ours is not inner
    for timestep, velocity in zip(theirs.timesteps, torch.randn(9, *latents.shape), strict=True):
        expected = theirs.step(velocity, timestep, expected).prev_sample
        latents = ours.step(velocity, timestep, latents, return_dict=False)[0]
        torch.testing.assert_close(latents, expected, rtol=0, atol=5e-6)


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
def test_the_loop_never_waits_for_the_device(tiny, monkeypatch, name):
    """Reading a meta tensor raises."""
    pipeline = on_cpu(tiny(name))
    _, options, picture, *_ = pipeline.check(["cat"], **request_for(name, sparse_attention="topk", dense_steps=1))
    image = picture and pipeline.encode_image(picture, options)
    conditions = Conditions(*pipeline.encode_all(["cat", "dog"], options), image)
    monkeypatch.setattr(pipeline, "device", torch.device("meta"))
    monkeypatch.setattr(pipeline, "use", lambda *components: [c.outline for c in components])
    sampler = pipeline.sampler(tree_map_only(torch.Tensor, lambda t: t.to("meta"), conditions), options)
    with NoUploads() as mode:
        (sampled,) = sampler(0, lambda *_: setattr(mode, "strict", True))
    assert sampled.latents.is_meta and sampled.latents.shape == pipeline.latent_shape(options)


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
        monkeypatch.setattr(graphs, "capture", capture)
        with pytest.warns(DitfuseWarning, match=note):
            assert torch.equal(generate().latents, expected.latents)


def test_graphs_that_were_asked_for_run_or_say_why_not(tiny_wan, monkeypatch):
    with pytest.raises(InputError, match="needs a GPU"):
        on_cpu(tiny_wan, enable_breakable_cuda_graph=True)
    replays = stand_in.install(monkeypatch)
    with pytest.raises(InputError, match="cannot go with layerwise offload"):
        on_cpu(tiny_wan, enable_breakable_cuda_graph=True, dit_layerwise_offload=True)
    pipeline = on_cpu(tiny_wan, enable_breakable_cuda_graph=True)
    with pytest.raises(InputError, match="cannot go with --step-cache"):
        pipeline.check(["cat"], step_cache=0.1)
    pipeline.generate("cat", **request_for("wan2.1-t2v"))
    assert len(replays) == 2


@pytest.mark.parametrize(
    ("name", "backend", "engine"),
    [
        ("wan2.2-ti2v", "aot_eager", {"dit_layerwise_offload": True}),
        ("z-image", "aot_eager", {"quantization": "fp8"}),
        ("flux.2-klein-base", "aot_eager", {"step_cache": 9, "sparse_attention": "tile"}),
        pytest.param("flux.2-klein-base", "inductor", {}, marks=pytest.mark.slow),
    ],
)
def test_torch_compile_breaks_no_graph(tiny, monkeypatch, name, backend, engine):
    """With fullgraph, a break raises."""
    compiled, compile_ = [], torch.compile

    def spy(function, fullgraph):
        assert fullgraph
        return compile_(function, fullgraph=True, backend=counting)

    def counting(graph, inputs):
        compiled.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", spy)
    request, pipeline = request_for(name), on_cpu(tiny(name), enable_torch_compile=True, **engine)
    expected = on_cpu(tiny(name), **engine).generate("cat", **request)
    torch.testing.assert_close(pipeline.generate("cat", **request).latents, expected.latents, rtol=0, atol=1e-4)
    count = len(compiled)
    pipeline.generate("cat", **request, seed=1)
    assert 2 <= count == len(compiled) <= 8
