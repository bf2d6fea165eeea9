"""ComfyUI's int8 and NVFP4 files. comfy-kitchen's eager backend writes them, and says what they mean."""

import importlib
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import ditfuse
from ditfuse import InputError, ops
from ditfuse.io.deltas import Delta, Product, Span
from ditfuse.io.tensors import read_headers
from ditfuse.ops._int8 import rotate
from ditfuse.runtime import quant
from support import released
from support.backends import unavailable
from support.checkpoints import TINY_DIT, save_wan
from support.families import VIDEO
from support.inside import dit_of
from support.loras import save_every_method, save_lora
from support.single_files import respelled

QUICK = {**VIDEO, "num_frames": 1, "num_inference_steps": 2}
CONVROT = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16}


@pytest.fixture(scope="module")
def kitchen():
    try:
        return importlib.import_module("comfy_kitchen.backends.eager.quantization")
    except ImportError:
        unavailable("comfy-kitchen is not installed")


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    sizes = {**TINY_DIT, "num_attention_heads": 2, "attention_head_dim": 32, "ffn_dim": 160}
    return save_wan(tmp_path_factory.mktemp("wide"), sizes)


def load(folder, **engine):
    return ditfuse.load(folder, **{"dit_precision": "fp32", "device": "cpu", **engine})


def marker(description):
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)


def block_layers(stored):
    return [key.removesuffix(".weight") for key, t in stored.items() if "blocks" in key and t.ndim == 2]


def as_int8(kitchen, wan, description=CONVROT):
    stored = respelled(dit_of(load(wan)).load())
    for layer in block_layers(stored):
        weight = stored[f"{layer}.weight"]
        made = (
            kitchen.quantize_int8_convrot_weight(weight, 16)
            if "convrot" in str(description)
            else kitchen.quantize_int8_tensorwise(weight)
        )
        stored |= {
            f"{layer}.weight": made[0],
            f"{layer}.weight_scale": made[1],
            f"{layer}.comfy_quant": marker(description),
        }
    return stored


def saved(stored, tmp_path, name="model", **metadata):
    save_file(stored, file := tmp_path / f"{name}.safetensors", metadata)
    return file


@pytest.mark.parametrize(
    "description",
    [CONVROT, {"format": "int8_tensorwise"}, {"format": "int8_tensorwise", "params": CONVROT}],
    ids=["rotated", "one scale", "nested"],
)
def test_int8_layers_keep_their_bytes_and_multiply_as_comfyui_does(kitchen, wan, tmp_path, description):
    stored = as_int8(kitchen, wan, description)
    block = dit_of(load(wan, transformer_path=saved(stored, tmp_path))).load().blocks[1]
    for ours, theirs in ((block.self_attention.qkv, "self_attn.q self_attn.k self_attn.v"), (block.ffn.down, "ffn.2")):
        parts = [
            [stored[f"blocks.1.{name}.{kind}"] for kind in ("weight", "weight_scale", "bias")]
            for name in theirs.split()
        ]
        assert torch.equal(ours.operand().values, torch.cat([part[0] for part in parts]))
        x = torch.randn(1, 7, ours.in_features)
        expected = [kitchen.int8_linear(x, *part, torch.float32, "convrot" in str(description), 16) for part in parts]
        torch.testing.assert_close(ours(x), torch.cat(expected, 2), rtol=0, atol=1e-5)


def test_the_description_may_be_in_the_metadata_and_every_placement_gives_the_same(kitchen, wan, tmp_path):
    stored = as_int8(kitchen, wan)
    expected = load(wan, transformer_path=saved(stored, tmp_path)).generate("cat", **QUICK).latents
    assert 0 < (expected - load(wan).generate("cat", **QUICK).latents).norm() < 0.03 * expected.norm()
    layers = json.dumps({"format_version": "1.0", "layers": dict.fromkeys(block_layers(as_plain(stored)), CONVROT)})
    bare = {f"model.diffusion_model.{key}": t for key, t in stored.items() if "comfy_quant" not in key}
    pipeline = load(
        wan, transformer_path=saved(bare, tmp_path, "bare", _quantization_metadata=layers), dit_layerwise_offload=True
    )
    for quantization in ("off", "int8"):
        assert torch.equal(pipeline.generate("cat", quantization=quantization, **QUICK).latents, expected)


def as_plain(stored):
    return {key: tensor for key, tensor in stored.items() if key.endswith(".weight")}


@pytest.mark.parametrize("why", ["mixed", "asked by the file", "ignored"])
def test_a_layer_that_cannot_multiply_in_int8_is_widened(kitchen, wan, tmp_path, why):
    stored = as_int8(kitchen, wan, {**CONVROT, "full_precision_matrix_mult": why == "asked by the file"})
    names = [f"blocks.0.self_attn.{name}" for name in "qkv"]
    wide = [
        kitchen.dequantize_int8_convrot_weight(stored[f"{n}.weight"], stored[f"{n}.weight_scale"], 16) for n in names
    ]
    if why == "mixed":
        stored[f"{names[1]}.weight"] = wide[1]
        del stored[f"{names[1]}.weight_scale"], stored[f"{names[1]}.comfy_quant"]
    ignored = {"quantization_ignored_layers": "attn1.to_v"} if why == "ignored" else {}
    layer = dit_of(load(wan, transformer_path=saved(stored, tmp_path), **ignored)).load().blocks[0].self_attention.qkv
    torch.testing.assert_close(layer.operand(), torch.cat(wide), rtol=0, atol=1e-6)


def test_a_lora_far_below_one_level_is_not_rounded_away(tmp_path):
    weight = ops.Int8.of(torch.randn(512, 256))
    stored = {
        "a.weight": weight.values,
        "a.weight_scale": weight.scales,
        "a.comfy_quant": marker({**CONVROT, "convrot_groupsize": 256}),
    }
    held = quant.StoredInt8Weight(["a.weight"], (512, 256), [read_headers([saved(stored, tmp_path)])["a.weight"]])
    change = torch.randn(256, 256) * weight.scales.mean() / 10
    held.deltas = [Delta([Span(256, 256)], 1.0, Product(change))]
    rounded = held.rounded(torch.device("cpu"))
    assert torch.equal(rounded.values[:256], weight.values[:256])
    assert torch.equal(rounded.scales[:256], weight.scales[:256])
    made = (rounded.widened() - weight.widened())[256:]
    assert float((made * change).sum() / change.square().sum()) == pytest.approx(1, abs=0.05)
    # Dithering a change of c levels has a variance of |c|, which is 0.08 here.
    assert float((made - change).std() / weight.scales.mean()) == pytest.approx(0.08**0.5, rel=0.1)


@pytest.mark.parametrize("save", [save_lora, save_every_method])
def test_a_lora_on_an_int8_file_comes_and_goes(kitchen, wan, tmp_path, save):
    lora = save(wan, tmp_path / "lora.safetensors")
    pipeline = load(wan, transformer_path=saved(as_int8(kitchen, wan), tmp_path))
    before = pipeline.generate("cat", **QUICK).latents
    pipeline.set_lora(lora)
    exact = load(wan, lora_path=lora).generate("cat", **QUICK).latents
    assert (pipeline.generate("cat", **QUICK).latents - exact).norm() < 0.25 * (before - exact).norm()
    pipeline.remove_lora()
    assert torch.equal(pipeline.generate("cat", **QUICK).latents, before)


def test_every_method_on_an_int8_file_is_within_a_level_of_the_widened_files_result(kitchen, wan, tmp_path):
    stored = as_int8(kitchen, wan)
    wide = {key: tensor for key, tensor in stored.items() if not key.endswith(("weight_scale", "comfy_quant"))}
    for layer in block_layers(as_plain(stored)):
        values, scales = stored[f"{layer}.weight"], stored[f"{layer}.weight_scale"]
        wide[f"{layer}.weight"] = kitchen.dequantize_int8_convrot_weight(values, scales, 16)
    lora = save_every_method(wan, tmp_path / "lora.safetensors")
    files = saved(stored, tmp_path), saved(wide, tmp_path, "wide")
    rounded, exact = (dit_of(load(wan, transformer_path=file, lora_path=lora)).load() for file in files)
    layers = {name: layer for name, layer in rounded.named_modules() if isinstance(layer, quant.QuantizedLinear)}
    assert len(layers) == 14
    for name, layer in layers.items():
        held = layer.operand()
        levels = rotate(exact.get_submodule(name).weight, 16) / held.scales
        assert (held.values - levels).abs().max() < 1.001, name


def test_nvfp4_is_widened_as_comfyui_does_and_stays_small(kitchen, wan, tmp_path):
    stored = respelled(dit_of(load(wan)).load())
    wide = dict(stored)
    for layer in block_layers(stored):
        scale = stored[f"{layer}.weight"].abs().max() / (6 * 448)
        pairs, block_scales = kitchen.quantize_nvfp4(stored[f"{layer}.weight"], scale)
        wide[f"{layer}.weight"] = kitchen.dequantize_nvfp4(pairs, scale, block_scales, torch.float32)
        parts = {"weight": pairs, "weight_scale": block_scales, "weight_scale_2": scale, "input_scale": scale.clone()}
        stored |= {f"{layer}.{name}": t for name, t in {**parts, "comfy_quant": marker({"format": "nvfp4"})}.items()}
    packed, plain = (
        load(wan, transformer_path=saved(each, tmp_path, name)) for each, name in ((stored, "4"), (wide, "32"))
    )
    torch.testing.assert_close(*(p.generate("cat", **QUICK).latents for p in (packed, plain)), rtol=0, atol=1e-4)
    assert dit_of(packed).load().blocks[0].ffn.up.weight.nbytes < 0.7 * 160 * 64
    part = read_headers([tmp_path / "4.safetensors"])["blocks.0.ffn.0.weight"].rows(80, 80)
    torch.testing.assert_close(part.rows(40, 30).read(), wide["blocks.0.ffn.0.weight"][120:150])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"comfy_quant": None}, "holds integers, and no comfy_quant says in what format"),
        ({"comfy_quant": torch.zeros(9, dtype=torch.uint8)}, "comfy_quant in .* is damaged"),
        ({"comfy_quant": marker({"format": "int8_blockwise"})}, "in the format 'int8_blockwise'"),
        ({"comfy_quant": marker({**CONVROT, "convrot_groupsize": 32})}, "convrot_groupsize of 32"),
        ({"comfy_quant": marker({**CONVROT, "convrot_groupsize": 256})}, "divides its 64 columns"),
        ({"weight_scale": None}, "is I8; only"),
        ({"weight_scale": torch.ones(160, 2)}, "only one scale for a tensor, or one for each row"),
    ],
)
def test_what_is_ambiguous_is_refused(kitchen, wan, tmp_path, changes, message):
    stored = as_int8(kitchen, wan) | {f"blocks.0.ffn.0.{name}": value for name, value in changes.items()}
    with pytest.raises(InputError, match=message):
        load(wan, transformer_path=saved({key: t for key, t in stored.items() if t is not None}, tmp_path))


def test_another_networks_integers_are_no_obstacle_and_int8_is_recorded(kitchen, wan, tmp_path):
    stored = {f"model.diffusion_model.{key}": tensor for key, tensor in as_int8(kitchen, wan).items()}
    stored["text_encoders.a.weight"] = torch.ones(4, 4, dtype=torch.int8)
    stored["text_encoders.a.weight_scale"] = torch.ones(())
    with pytest.warns(ditfuse.DitfuseWarning, match="not text_encoders.a.weight"):
        pipeline = load(wan, transformer_path=saved(stored, tmp_path))
    assert pipeline.generate("cat", **QUICK).settings["int8_file"] is True


@pytest.mark.reference
@pytest.mark.parametrize("name", ["wan2.2_t2v_high_noise_14B_int8_convrot", "qwen_image_int8_convrot"])
def test_released_headers(tmp_path, name):
    stand_ins = released.stand_ins(tmp_path)
    file = Path(stand_ins.file(name, stand_ins.item("files", name)))
    with file.open("rb+") as opened:  # The stand-in's descriptions are zeros.
        length = int.from_bytes(opened.read(8), "little")
        for key, entry in json.loads(opened.read(length)).items():
            if key.endswith("comfy_quant"):
                opened.seek(8 + length + entry["data_offsets"][0])
                opened.write(json.dumps({**CONVROT, "convrot_groupsize": 256}).encode().ljust(entry["shape"][0]))
    folder = stand_ins.pipeline(stand_ins.item("files", name)["base"])
    offload = dict.fromkeys(("dit_layerwise_offload", "text_encoder_cpu_offload", "vae_cpu_offload"), True)
    dit = ditfuse.load(folder, transformer_path=file, device="cpu", **offload).weights["transformer"]
    blocks = [weight for group in dit.grouped(None)[2:] for weight in group if len(weight.shape) == 2]
    assert blocks and all(type(weight) is quant.StoredInt8Weight and weight.int8_group == 256 for weight in blocks)
    assert sum(dit.sizes(None).blocks) < 0.51 * 2 * sum(weight.shape[0] * weight.shape[1] for weight in blocks)
