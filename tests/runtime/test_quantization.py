import collections
import functools
import re

import pytest
import torch
from safetensors.torch import load_file

import ditfuse
from ditfuse import InputError
from ditfuse.ops import _linear
from ditfuse.options import EngineOptions, parse_options
from ditfuse.runtime import quant
from support.checkpoints import TINY_DIT, save_wan
from support.families import assert_parity, guided_request, run_diffusers
from support.inside import dit_of
from support.loras import save_lora

IN_A_BLOCK = r"(blocks|layers|refiner)\.\d+\.(?!.*(norm|_mod\.|modulation))"
REQUEST = guided_request("wan2.2-t2v")


def round_blocks(dit):
    for name, layer in dit.named_modules():
        if isinstance(layer, torch.nn.Linear) and re.search(IN_A_BLOCK, name):
            scales = layer.weight.data.abs().amax(1, keepdim=True) / 448
            layer.weight.data = (layer.weight.data / scales).to(torch.float8_e4m3fn).float() * scales


@pytest.mark.parametrize("name", ["wan2.2-t2v", "qwen-image", "z-image", "flux.1-dev"])
def test_it_is_diffusers_with_each_blocks_weights_rounded_after_the_lora(tiny, tmp_path, name):
    lora = save_lora(tiny(name), tmp_path / "lora.safetensors")
    stored = load_file(lora)

    def edit(pipeline):
        for dit in filter(None, (pipeline.transformer, getattr(pipeline, "transformer_2", None))):
            for path, layer in dit.named_modules():
                if (down := stored.get(f"transformer.{path}.lora_A.weight")) is not None:
                    layer.weight.data.addmm_(stored[f"transformer.{path}.lora_B.weight"], down)
            round_blocks(dit)

    assert_parity(tiny(name), "cat", {"quantization": "fp8", "lora_path": lora}, edit, **guided_request(name))


def test_a_request_that_asks_for_it_gets_the_same_rounding(tiny_wan):
    request = {**guided_request("wan2.1-t2v"), "seed": 7}
    expected, _ = run_diffusers(tiny_wan, "cat", edit=lambda pipeline: round_blocks(pipeline.transformer), **request)
    output = ditfuse.load(tiny_wan, dit_precision="fp32").generate("cat", quantization="fp8", **request)
    torch.testing.assert_close(output.latents, expected[-1], rtol=0, atol=1e-4)


def test_the_option_names_every_method():
    assert all(parse_options(EngineOptions(), {"quantization": name}).quantization == name for name in quant.METHODS)


def test_each_request_chooses(tiny, tmp_path):
    folder = tiny("wan2.2-t2v")
    lora = save_lora(folder, tmp_path / "lora.safetensors")
    exact, rounded = (ditfuse.load(folder, lora_path=lora, quantization=kind) for kind in ("off", "fp8"))
    assert sum(dit_of(rounded).sizes("fp8").blocks) < 0.75 * sum(dit_of(exact).sizes(None).blocks)
    expected = {kind: p.generate("cat", **REQUEST).latents for kind, p in (("off", exact), ("fp8", rounded))}
    assert not torch.equal(expected["fp8"], expected["off"])
    pipeline = ditfuse.load(folder, dit_layerwise_offload=True, quantization="fp8")
    pipeline.set_lora(lora)
    for kind in ("off", "fp8", "fp8", "off"):
        output = pipeline.generate("cat", **REQUEST, quantization=kind)
        assert torch.equal(output.latents, expected[kind])
        assert output.settings.get("quantization", "off") == kind


def test_a_request_that_does_not_fit_unquantised_leaves_the_pipeline_as_it_was(tiny_wan, monkeypatch):
    pipeline = ditfuse.load(tiny_wan, quantization="fp8", device="cpu", max_memory="1GiB")
    request = guided_request("wan2.1-t2v")
    expected = pipeline.generate("cat", **request)
    dit = dit_of(pipeline)
    version = dit.version
    monkeypatch.setitem(dit._sizes, None, dit.sizes(None)._replace(blocks=[2**31] * 2))
    with pytest.raises(InputError, match="nothing fits"):
        pipeline.generate("cat", **request, quantization="off")
    assert torch.equal(pipeline.generate("cat", **request).latents, expected.latents) and dit.version == version


def test_a_change_reads_only_the_dit_again(tiny_wan):
    pipeline = ditfuse.load(tiny_wan)
    before = {component: component.version for component in pipeline.weights}
    pipeline.generate("cat", **guided_request("wan2.1-t2v"), quantization="fp8")
    assert [component.spec.name for component in before if component.version != before[component]] == ["transformer"]


@pytest.mark.parametrize("name", ["wan", "z-image", "flux.1-dev"])
def test_fp8_products_take_their_input_from_the_norm(tiny, tmp_path, monkeypatch, name):
    """With torch's CPU form of the product that a GPU runs."""
    sizes = {**TINY_DIT, "attention_head_dim": 16, "ffn_dim": 64}
    folder = save_wan(tmp_path, sizes) if name == "wan" else tiny(name)
    request = {**guided_request("wan2.1-t2v" if name == "wan" else name), "num_inference_steps": 2}
    monkeypatch.setattr(_linear, "multiplies_fp8", lambda device: True)
    pipeline = ditfuse.load(folder, quantization="fp8", device="cpu")
    dit = dit_of(pipeline).load()
    layers = {path: layer for path, layer in dit.named_modules() if getattr(layer, "multiplies_fp8", False)}
    fused = {}
    inputs = collections.defaultdict(list)

    def check_product(layer, arguments, options, result, path):
        x = arguments[0]
        fused[path] = type(x) is ditfuse.ops.Fp8
        x = x if fused[path] else ditfuse.ops.Fp8.of(x)
        weight = layer.operand()
        bias = 0 if layer.bias is None else layer.bias
        expected = (x.values.float() * x.scales) @ (weight.values.float() * weight.scales).T + bias
        expected = torch.nn.functional.gelu(expected, approximate="tanh") if options.get("gelu") else expected
        assert (result - expected).norm() <= 2**-7 * expected.norm(), path
        inputs[path].append(x)

    def check_input(layer, arguments, path):
        """What the kernel before it would have written in bf16, had every earlier product been the same."""
        products_input = inputs[path].pop(0)
        assert (products_input.widened() - arguments[0]).norm() <= 2**-4 * arguments[0].norm(), path
        return (products_input,)

    check = functools.partial
    hooks = [m.register_forward_hook(check(check_product, path=path), with_kwargs=True) for path, m in layers.items()]
    pipeline.generate("cat", **request)
    from_norms = [fused[path] for path in fused if re.search(r"(qkv|up|\.q)$", path)]
    assert len(from_norms) >= 4 and all(from_norms), fused
    for hook, (path, layer) in zip(hooks, layers.items(), strict=True):
        hook.remove()
        layer.multiplies_fp8 = False
        layer.register_forward_pre_hook(check(check_input, path=path))
    pipeline.generate("cat", **request)
    assert not any(inputs.values())
