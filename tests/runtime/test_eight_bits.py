"""--quantization int8 and --attention-precision in whole pipelines."""

import re

import pytest
import torch
from safetensors.torch import load_file

import ditfuse
from ditfuse import InputError, ops
from ditfuse.ops import _attend
from ditfuse.ops._int8 import group_for
from ditfuse.runtime import quant
from support import formulas, recorded
from support.families import guided_request, run_diffusers
from support.inside import dit_of, encode
from support.loras import save_lora

BOTH = {"quantization": "int8", "attention_precision": "int8"}


def load(tiny, name, **engine):
    files = {"transformer_path": tiny(name) / "longlive.pt"} if name == "longlive" else {}
    return ditfuse.load(tiny(name), **{"dit_precision": "fp32", "device": "cpu", **files, **engine})


def int8_layers(module):
    return {path: layer for path, layer in module.named_modules() if getattr(layer, "int8_group", 0)}


def widened(weight, raw):
    return ops.Int8(*weight._split(raw, torch.int8), weight.dtype, group_for(weight.shape[1])).widened()


def distance(result, exact):
    return float((result - exact).norm() / exact.norm())


@pytest.mark.parametrize("name", ["wan2.2-t2v", "qwen-image", "z-image", "flux.1-dev", "flux.2-dev"])
def test_it_is_diffusers_with_each_blocks_weights_rounded_after_the_lora(tiny, tmp_path, monkeypatch, name):
    lora = save_lora(tiny(name), tmp_path / "lora.safetensors")
    stored = load_file(lora)
    request = {**guided_request(name), "seed": 7}

    def simulated(rounds_inputs):
        def edit(pipeline):
            for dit in filter(None, (pipeline.transformer, getattr(pipeline, "transformer_2", None))):
                for path, layer in dit.named_modules():
                    if (down := stored.get(f"transformer.{path}.lora_A.weight")) is not None:
                        layer.weight.data.addmm_(stored[f"transformer.{path}.lora_B.weight"], down)
                    if isinstance(layer, torch.nn.Linear) and re.search(r"(blocks|layers|refiner)\.\d+\.", path):
                        layer.weight.data = formulas.through_int8(layer.weight.data).float()
                        if rounds_inputs:
                            layer.register_forward_pre_hook(lambda _, x: formulas.through_int8(x[0]).float())

        return run_diffusers(tiny(name), "cat", edit=edit, **request)[0][-1].flatten().sort().values

    def ours(kind):
        return pipeline.generate("cat", quantization=kind, **request).latents.flatten().sort().values

    pipeline = load(tiny, name, lora_path=lora)
    exact = ours("off")
    # An input that is rounded the other way at a tie changes every later rounding, so only the errors' sizes agree.
    assert distance(ours("int8"), exact) < 1.5 * distance(simulated(True), exact)
    monkeypatch.setattr(quant.Int8Weight, "__post_init__", lambda self: None)
    monkeypatch.setattr(quant.Int8Weight, "operand", widened)
    pipeline = load(tiny, name, lora_path=lora)
    expected = simulated(False)
    assert distance(ours("int8"), expected) < 0.1 * distance(exact, expected)


@pytest.mark.parametrize("name", ["wan2.1-i2v", "z-image", "flux.2-dev", "mova", "longlive"])
def test_norms_write_int8_and_every_self_attention_is_in_it(tiny, monkeypatch, name):
    request = recorded.CASES[name][1]
    pipeline = load(tiny, name)
    exact = pipeline.generate("cat", **request)
    calls = []
    rounded = _attend.int8_attention
    monkeypatch.setattr(_attend, "int8_attention", lambda *arguments: calls.append(1) or rounded(*arguments))
    attended = pipeline.generate("cat", attention_precision="int8", **request)
    assert calls and 0 < distance(attended.latents, exact.latents) < 0.02
    assert attended.settings["attention_precision"] == "int8" and "attention_precision" not in exact.settings

    pipeline = load(tiny, name, **BOTH)
    given = {}
    dit = pipeline.weights["video_dit"] if name == "mova" else dit_of(pipeline)
    for path, layer in int8_layers(dit.load()).items():
        layer.register_forward_pre_hook(lambda _, inputs, path=path: given.update({path: type(inputs[0])}))
    output = pipeline.generate("cat", **request)
    from_norms = [kind for path, kind in given.items() if re.search(r"(qkv|up|\.q)$", path)]
    assert len(from_norms) >= 4 and set(from_norms) == {ops.Int8}
    assert 0 < distance(output.latents, exact.latents) < 0.1 and output.settings["quantization"] == "int8"
    off = pipeline.generate("cat", quantization="off", attention_precision="off", **request)
    assert torch.equal(off.latents, exact.latents)


def test_every_placement_gives_the_same_bits_with_both_experts_a_lora_and_sparsity(tiny, tmp_path):
    engine = {
        **BOTH,
        "dit_precision": "bf16",
        "lora_path": save_lora(tiny("wan2.2-t2v"), tmp_path / "lora.safetensors"),
    }
    request = {**guided_request("wan2.2-t2v"), "height": 96, "sparse_attention": "topk", "step_cache": 0.1}
    placements = [{"dit_cpu_offload": False}, {"dit_cpu_offload": True}, {"dit_layerwise_offload": True}]
    first, *others = (load(tiny, "wan2.2-t2v", **engine, **each).generate("cat", **request) for each in placements)
    assert all(torch.equal(first.latents, other.latents) for other in others)
    without = load(tiny, "wan2.2-t2v", **engine).generate("cat", attention_precision="off", dense_steps=0, **request)
    sparse = load(tiny, "wan2.2-t2v", **engine).generate("cat", dense_steps=0, **request)
    assert not torch.equal(without.latents, sparse.latents)


@pytest.mark.parametrize("part", ["ffn.down", "ffn.net.2", "ffn.2"], ids=["ours", "diffusers'", "the authors'"])
def test_ignored_layers_are_named_in_any_naming(tiny, part):
    engine = {"quantization": "convrot_int8", "quantization_ignored_layers": [part, "blocks.0."]}
    pipeline = load(tiny, "wan2.1-t2v", **engine)
    kept = [path.removeprefix("blocks.1.") for path in int8_layers(dit_of(pipeline).load())]
    attention = (
        "self_attention.qkv self_attention.out cross_attention.q cross_attention.out cross_attention.contexts.0.kv"
    )
    assert kept == [*attention.split(), "ffn.up"]
    output = pipeline.generate("cat", **guided_request("wan2.1-t2v"))
    assert output.settings["quantization"] == "int8" and part in output.settings["quantization_ignored_layers"]


@pytest.mark.parametrize("method", quant.METHODS)
@pytest.mark.parametrize("name", ["wan2.1-t2v", "qwen-image", "flux.1-dev", "flux.2-dev"])
def test_text_encoders_when_asked(tiny, name, method):
    exact, rounded, streamed = (
        load(tiny, name, **engine)
        for engine in (
            {"quantization": method},
            {"text_encoder_quantization": method},
            {"text_encoder_quantization": method, "text_encoder_cpu_offload": True},
        )
    )
    before, after = (sum(p.weights["text_encoder"].sizes(None).blocks) for p in (exact, rounded))
    assert after < before
    expected, found, again = (
        torch.utils._pytree.tree_leaves(encode(p, "a cat"))[0] for p in (exact, rounded, streamed)
    )
    assert 0 < distance(found, expected) < (0.05 if method == "int8" else 0.15) and torch.equal(found, again)


def test_refusals(tiny, monkeypatch):
    with pytest.raises(InputError, match="'to_nowhere', which is in the name of no linear layer"):
        load(tiny, "wan2.1-t2v", quantization_ignored_layers="to_nowhere")
    with pytest.raises(InputError, match="--text-encoder-quantization is not supported by Ming"):
        load(tiny, "ming", text_encoder_quantization="int8")
    with pytest.raises(InputError, match="cannot go with sdpa, which has no int8 kernel"):
        load(tiny, "wan2.1-t2v", attention_backend="sdpa").check(["cat"], attention_precision="int8")
    monkeypatch.setenv("DITFUSE_BACKEND", "sdpa")
    with pytest.raises(InputError, match="cannot go with sdpa"):
        load(tiny, "wan2.1-t2v", attention_precision="int8")
