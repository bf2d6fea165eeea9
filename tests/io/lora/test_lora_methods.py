"""DoRA, LoKr and LoHa: their values, and that they are the same however the weights are held."""

import copy
import functools

import gguf
import peft
import pytest
import torch
from diffusers.loaders import lora_conversion_utils as converters

import ditfuse
from ditfuse.io import deltas
from ditfuse.runtime import quant
from support.checkpoints import TINY_DIT, save_wan
from support.families import VIDEO, load_diffusers
from support.inside import dit_of, place_encoders
from support.loras import changes, lora_of, lycoris_of, save_every_method, saved
from support.single_files import copied, respelled, same_weights

pytestmark = pytest.mark.filterwarnings("error::ditfuse.DitfuseWarning")
QUICK = {**VIDEO, "num_frames": 1, "num_inference_steps": 1, "guidance_scale": 1}
TARGETS = {"target_modules": ["to_q", "to_v", "proj", "proj_out"]}
DORA = {"r": 2, "lora_alpha": 3, "use_dora": True, "target_modules": ["to_q", "to_v", "proj", "patch_embedding"]}
CONFIGS = {
    "lora": lambda: peft.LoraConfig(r=2, lora_alpha=6, **TARGETS),
    "lora with bias": lambda: peft.LoraConfig(r=2, lora_alpha=6, lora_bias=True, **TARGETS),
    "dora": lambda: peft.LoraConfig(**DORA),
    "rank-stabilised dora": lambda: peft.LoraConfig(**DORA, use_rslora=True),
    "loha": lambda: peft.LoHaConfig(r=2, alpha=3, alpha_pattern={"to_v": 1}, **TARGETS),
    "lokr": lambda: peft.LoKrConfig(r=2, alpha=3, **TARGETS),
    "lokr of low ranks": lambda: peft.LoKrConfig(r=2, alpha=3, decompose_both=True, **TARGETS),
    "lokr of whole factors": lambda: peft.LoKrConfig(r=64, alpha=16, rank_pattern={"to_v": 32}, **TARGETS),
}


@pytest.fixture(scope="module")
def diffusers_dit(tiny):
    load = functools.cache(lambda name: load_diffusers(tiny(name)).transformer.requires_grad_(False))
    return lambda name: copy.deepcopy(load(name))


def trained(model):
    for name, parameter in model.named_parameters():
        if "magnitude" in name:
            parameter.data *= 0.5 + torch.rand_like(parameter)
        elif any(word in name for word in ("lora_", "lokr_", "hada_")):
            parameter.data.normal_(std=0.3)
    return model


def assert_merged(pipeline, model):
    torch.testing.assert_close(respelled(dit_of(pipeline).load(), spelling=0), model.state_dict())


@pytest.mark.parametrize("scale", [1, 0.6])
@pytest.mark.parametrize("method", CONFIGS)
def test_a_folder_that_peft_saved_gives_its_merge(opened, diffusers_dit, tmp_path, method, scale):
    adapted = trained(peft.get_peft_model(diffusers_dit("wan2.1-t2v"), CONFIGS[method]()))
    adapted.save_pretrained(tmp_path)
    for layer in adapted.modules():
        if hasattr(layer, "set_scale"):
            layer.set_scale("default", scale)
    wan = opened("wan2.1-t2v")
    wan.set_lora(tmp_path, scale)
    assert_merged(wan, adapted.merge_and_unload())


@pytest.mark.parametrize("order", ["plain dora", "dora plain", "dora other"])
def test_stacked_doras_give_pefts_merge(opened, diffusers_dit, tmp_path, order):
    first, second = names = order.split()
    configs = {name: CONFIGS["lora" if name == "plain" else "dora"]() for name in names}
    for config in configs.values():
        config.target_modules = {"to_q", "proj"}
    adapted = peft.get_peft_model(diffusers_dit("wan2.1-t2v"), configs[first], first)
    adapted.add_adapter(second, configs[second])
    trained(adapted).save_pretrained(tmp_path)
    wan = opened("wan2.1-t2v")
    wan.set_lora([tmp_path / name for name in names])
    assert_merged(wan, adapted.merge_and_unload(adapter_names=names))


@pytest.mark.parametrize("method", ["lokr", "lokr w1", "lokr w2", "lokr w1 w2"])
def test_a_lokr_takes_alpha_only_if_it_has_a_rank_as_in_diffusers(opened, tmp_path, method):
    weight = torch.zeros(144, 48)
    tensors, expected = lycoris_of("diffusion_model.double_blocks.1.img_attn.qkv", weight, method)
    converted = converters._convert_non_diffusers_flux2_lokr_to_diffusers(
        {key: torch.as_tensor(tensor) for key, tensor in tensors.items()}
    )
    parts = {key.rpartition("lokr_")[2]: tensor for key, tensor in converted.items()}
    factors = (parts[w] if w in parts else parts[f"{w}_a"] @ parts[f"{w}_b"] for w in ("w1", "w2"))
    torch.testing.assert_close(peft.tuners.lokr.layer.make_kron(*factors), expected)
    found = changes(opened("flux.2-klein"), tensors, tmp_path)
    torch.testing.assert_close(found, {"double_blocks.1.image.qkv.weight": expected})


def test_the_alpha_of_a_whole_lokr_may_have_overflowed(opened, tmp_path):
    tensors, expected = lycoris_of("lycoris_blocks_0_attn1_to_out_0", torch.zeros(60, 60), "lokr", alpha=torch.inf)
    found = changes(opened("wan2.1-t2v"), tensors, tmp_path)
    torch.testing.assert_close(found, {"blocks.0.self_attention.out.weight": expected})


@pytest.mark.parametrize("dora_axis", [None, 0, 1])
@pytest.mark.parametrize("method", ["lora", "loha", "lokr", "lokr w2"])
@pytest.mark.parametrize("spelling", [0, 1], ids=["split", "fused"])
def test_lycoris_files_are_normalised_by_their_own_layers(opened, tmp_path, monkeypatch, spelling, method, dora_axis):
    """A scale moves each weight part of the way, as in ComfyUI."""
    monkeypatch.setattr(deltas, "_VALUES_AT_ONCE", 1000)
    flux = opened("flux.1-dev")
    expected = respelled(dit_of(flux).load(), spelling=spelling)
    tensors = {}
    for key, weight in expected.items():
        if weight.ndim == 2 and "blocks.0." not in key:
            own, result = lycoris_of("lora_unet_" + key[:-7].replace(".", "_"), weight, method, dora_axis)
            tensors |= own
            expected[key] = weight.lerp(result, 0.7)
    flux.set_lora(saved(tensors, tmp_path / "lora.safetensors"), 0.7)
    torch.testing.assert_close(respelled(dit_of(flux).load(), spelling=spelling), expected)


def test_a_dora_scale_for_outputs_is_pefts_magnitude(opened, tmp_path):
    wan, layer, magnitudes = opened("wan2.1-t2v"), "blocks.0.attn1.to_k", torch.rand(60)
    pair = lora_of(layer, 60, 60)[0]
    expected = changes(wan, {**pair, f"{layer}.lora_magnitude_vector": magnitudes}, tmp_path)
    for key in ("dora_scale", "magnitude", "lora_magnitude_vector.weight", "lora_magnitude_vector.default.weight"):
        given = magnitudes[:, None] if key == "dora_scale" else magnitudes
        torch.testing.assert_close(changes(wan, {**pair, f"{layer}.{key}": given}, tmp_path), expected)


@pytest.mark.parametrize("scale", [1.5, -0.5])
def test_a_dora_scale_moves_the_weight_any_share_of_the_way(opened, tmp_path, scale):
    wan, layer = opened("wan2.1-t2v"), "blocks.0.attn1.to_k"
    tensors = {**lora_of(layer, 60, 60)[0], f"{layer}.dora_scale": torch.rand(60, 1)}
    expected = {name: scale * change for name, change in changes(wan, tensors, tmp_path).items()}
    torch.testing.assert_close(changes(wan, tensors, tmp_path, lora_scale=scale), expected)


def test_a_file_named_twice_gives_the_encoder_only_its_own_layers(opened, tmp_path):
    """Wan's authors have a blocks.0.norm2 in their T5 too."""
    wan, change = opened("wan2.1-t2v"), torch.randn(60)
    text, product = lora_of("text_encoder.encoder.block.0.layer.0.SelfAttention.q", 16, 24)
    file = saved({**text, "transformer.blocks.0.norm2.diff": change}, tmp_path / "both.safetensors")

    def weights():
        encoder = wan.weights["text_encoder"].load().encoder
        return dit_of(wan).load().blocks[0].cross_norm.weight.clone(), encoder.block[0].layer[
            0
        ].SelfAttention.q.weight.clone()

    before = weights()
    wan.set_lora([file, file], [1, 0.5], ["transformer", "text_encoder"])
    torch.testing.assert_close(weights(), (before[0] + change, before[1] + 0.5 * product))


def test_a_convolutions_input_channel_has_one_length(opened, tmp_path):
    wan, scales = opened("wan2.1-t2v"), torch.rand(1, 16, 1, 1, 1)
    w1, w2 = torch.randn(6, 4), torch.randn(10, 4, 1, 2, 2)
    weight = dit_of(wan).load().patch_embedding.weight.clone()
    result = weight + torch.kron(w1[..., None, None, None], w2)
    expected = result * scales / torch.linalg.vector_norm(result, dim=(0, 2, 3, 4), keepdim=True) - weight
    tensors = {f"patch_embedding.{key}": t for key, t in {"lokr_w1": w1, "lokr_w2": w2, "dora_scale": scales}.items()}
    torch.testing.assert_close(changes(wan, tensors, tmp_path), {"patch_embedding.weight": expected})


@pytest.fixture(scope="module")
def every_method(tiny, tmp_path_factory):
    return save_every_method(tiny("wan2.1-t2v"), tmp_path_factory.mktemp("adapter") / "every.safetensors")


@pytest.mark.parametrize("quantization", ["off", *(pytest.param(q, marks=pytest.mark.slow) for q in ("fp8", "int8"))])
def test_every_placement_gives_the_bits_of_the_merged_checkpoint(
    tiny, opened, every_method, tmp_path, monkeypatch, quantization
):
    wan, request = opened("wan2.1-t2v"), {**QUICK, "quantization": quantization}
    plain = wan.generate("cat", **request).latents
    wan.set_lora(every_method)
    expected = wan.generate("cat", **request).latents
    wan.generate("cat", **QUICK)
    merged = saved(respelled(dit_of(wan).load()), tmp_path / "merged.safetensors")
    load = functools.partial(ditfuse.load, tiny("wan2.1-t2v"), dit_precision="fp32", device="cpu")
    with pytest.warns(ditfuse.DitfuseWarning, match="match no layer of text_encoder"):
        premerged = load(transformer_path=merged, lora_path=every_method, lora_target="text_encoder")
    assert torch.equal(premerged.generate("cat", **request).latents, expected) and not torch.equal(expected, plain)
    for flag, mode in (("dit_cpu_offload", "whole"), ("dit_layerwise_offload", "layerwise")):
        with monkeypatch.context() as patch:
            place_encoders(patch, mode)
            pipeline = load(lora_path=every_method, **{flag: True})
            assert torch.equal(pipeline.generate("cat", **request).latents, expected)
            pipeline.remove_lora()
            assert torch.equal(pipeline.generate("cat", **request).latents, plain)


@pytest.fixture(scope="module")
def wide_wan(tmp_path_factory):
    """GGUF's blocks need rows of a multiple of 32."""
    sizes = {**TINY_DIT, "num_attention_heads": 2, "attention_head_dim": 32, "ffn_dim": 320}
    return save_wan(tmp_path_factory.mktemp("wide"), sizes)


def as_fp8(weights, file):
    scales = {key: t.abs().max() / 448 for key, t in weights.items() if t.ndim == 2}
    rounded = {key: (weights[key] / scale).to(torch.float8_e4m3fn) for key, scale in scales.items()}
    saved(weights | rounded | {f"{key}_scale": scale for key, scale in scales.items()}, file)
    return weights | {key: t.float() * scales[key] for key, t in rounded.items()}


def as_gguf(weights, file):
    writer, wide, kind = gguf.GGUFWriter(file, "flux"), dict(weights), gguf.GGMLQuantizationType.Q8_0
    for key, tensor in weights.items():
        if tensor.ndim == 2 and tensor.shape[1] % 32 == 0:
            packed = gguf.quantize(tensor.numpy(), kind)
            wide[key] = torch.from_numpy(gguf.dequantize(packed, kind))
            writer.add_tensor(key, packed, raw_dtype=kind)
        else:
            writer.add_tensor(key, tensor.numpy())
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return wide


@pytest.mark.parametrize(("write", "name"), [(as_fp8, "fp8.safetensors"), (as_gguf, "q8.gguf")])
def test_a_quantised_file_gives_the_result_of_its_widened_copy(wide_wan, tmp_path, monkeypatch, write, name):
    monkeypatch.setattr(quant, "_VALUES_AT_ONCE", 1)  # 256 rows at a time, of the feed-forward layer's 320
    load = functools.partial(ditfuse.load, wide_wan, dit_precision="fp32", device="cpu")
    wide = saved(write(respelled(dit_of(load()).load()), tmp_path / name), tmp_path / "wide.safetensors")
    lora = save_every_method(wide_wan, tmp_path / "lora.safetensors")
    packed, exact = load(transformer_path=tmp_path / name), load(transformer_path=wide, lora_path=lora, lora_scale=0.8)
    before, plain = copied(dit_of(packed).load()), packed.generate("cat", **QUICK).latents
    packed.set_lora(lora, 0.8)
    layers = {n: layer for n, layer in dit_of(packed).load().named_modules() if hasattr(layer, "held")}
    assert len(layers) >= 14
    for path, layer in layers.items():
        torch.testing.assert_close(layer.operand(), dit_of(exact).load().get_submodule(path).weight)
    adapted = packed.generate("cat", **QUICK).latents
    torch.testing.assert_close(adapted, exact.generate("cat", **QUICK).latents, rtol=0, atol=1e-4)
    streamed = load(transformer_path=tmp_path / name, dit_layerwise_offload=True)
    streamed.set_lora(lora, 0.8)
    assert torch.equal(streamed.generate("cat", **QUICK).latents, adapted)
    packed.remove_lora()
    same_weights(dit_of(packed).load(), before)
    assert torch.equal(packed.generate("cat", **QUICK).latents, plain)
