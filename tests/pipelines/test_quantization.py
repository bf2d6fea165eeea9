import re

import pytest
import torch
from safetensors.torch import load_file

import ditfuse
from ditfuse import InputError
from ditfuse.ops import _linear
from ditfuse.runtime import devices
from support.checkpoints import TINY_DIT, save_wan
from support.families import assert_parity, guided_request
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


def test_each_request_chooses(tiny, tmp_path):
    folder = tiny("wan2.2-t2v")
    lora = save_lora(folder, tmp_path / "lora.safetensors")
    exact, rounded = (ditfuse.load(folder, lora_path=lora, quantization=kind) for kind in ("off", "fp8"))
    assert sum(rounded.dit.sizes[2]) < 0.75 * sum(exact.dit.sizes[2])
    expected = {kind: p.generate("cat", **REQUEST).latents for kind, p in (("off", exact), ("fp8", rounded))}
    assert 0 < (expected["fp8"] - expected["off"]).norm() < 0.3 * expected["off"].norm()
    pipeline = ditfuse.load(folder, dit_layerwise_offload=True, quantization="fp8")
    pipeline.set_lora(lora)
    for kind in ("off", "fp8", "fp8", "off"):
        output = pipeline.generate("cat", **REQUEST, quantization=kind)
        assert torch.equal(output.latents, expected[kind])
        assert output.settings.get("quantization", "off") == kind


def test_a_request_that_does_not_fit_unquantised_leaves_the_pipeline_as_it_was(tiny_wan, monkeypatch):
    pipeline, request = ditfuse.load(tiny_wan, quantization="fp8", device="cpu"), guided_request("wan2.1-t2v")
    expected = pipeline.generate("cat", **request)
    monkeypatch.setattr(devices, "free_host_bytes", lambda: 2**34 if pipeline.dit.quantization else 1000)
    with pytest.raises(InputError, match="nothing fits"):
        pipeline.generate("cat", **request, quantization="off")
    assert torch.equal(pipeline.generate("cat", **request).latents, expected.latents)


@pytest.mark.parametrize("name", ["wan", "z-image", "flux.1-dev"])
def test_fp8_products_take_their_input_from_the_norm(tiny, tmp_path, monkeypatch, name):
    """With torch's CPU form of the product that a GPU runs."""
    sizes = {**TINY_DIT, "attention_head_dim": 16, "ffn_dim": 64}
    folder = save_wan(tmp_path, sizes) if name == "wan" else tiny(name)
    request = {**guided_request("wan2.1-t2v" if name == "wan" else name), "num_inference_steps": 2}
    weights_only = ditfuse.load(folder, quantization="fp8", device="cpu").generate("cat", **request).latents
    monkeypatch.setattr(_linear, "multiplies_fp8", lambda device: True)
    pipeline, fused = ditfuse.load(folder, quantization="fp8", device="cpu"), {}
    for path, layer in pipeline.dit.load().named_modules():
        if re.search(r"\.\d+\..*(qkv|up|\.q)$", path):
            layer.register_forward_pre_hook(lambda _, x, path=path: fused.update({path: type(x[0]) is ditfuse.ops.Fp8}))
    latents = pipeline.generate("cat", **request).latents
    assert len(fused) >= 4 and all(fused.values()), fused
    assert 0 < (latents - weights_only).norm() < 0.25 * weights_only.norm()
