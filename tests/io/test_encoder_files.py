"""--text-encoder-path, --text-encoder-2-path and --image-encoder-path, with files as each project saves them."""

import functools
import json
import re
import shutil

import diffusers
import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ditfuse
from ditfuse import InputError
from ditfuse.io import gguf_files
from ditfuse.io.tensors import read_headers
from ditfuse.io.weight import Weight
from ditfuse.runtime.offload import look_up_in_file
from support.checkpoints import TINY_DIT, randomized, save_wan
from support.families import FAMILIES, qwen3
from support.inside import encode
from support.single_files import finish_gguf, prefixed, respelled

pytestmark = pytest.mark.filterwarnings("error::ditfuse.DitfuseWarning")
TOKENIZER = torch.arange(99, dtype=torch.uint8)
ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}


def exact(folder, **engine):
    return ditfuse.load(folder, dit_precision="fp32", **engine)


def encoding(folder, **engine):
    return encode(exact(folder, **engine), "a cat!")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def weights(folder, part="text_encoder"):
    return {key: tensor.clone() for key, tensor in load_file(folder / part / "model.safetensors").items()}


def with_weights(folder, tmp_path, tensors, part="text_encoder"):
    """A copy in which the part has these weights, or none."""
    copy = shutil.copytree(folder, tmp_path / ("bare" if tensors is None else "changed"))
    (file := copy / part / "model.safetensors").unlink()
    if tensors is not None:
        save_file(tensors, file)
    return copy


def saved(tensors, tmp_path, name="encoder"):
    save_file(tensors, file := tmp_path / f"{name}.safetensors")
    return file


def text_stack(tensors):
    """Under `model.`, as ComfyUI and llama.cpp's converter have it."""
    found = {re.search(r"(embed_tokens\.|layers\.\d|(?<=model\.)norm\.).*|$", key)[0]: key for key in tensors}
    return {f"model.{name}": tensors[key] for name, key in found.items() if name and not key.count("vision")}


@pytest.fixture(scope="module")
def wide(tiny, tmp_path_factory):
    """Checkpoints whose text encoders are wide enough for GGUF's blocks."""

    @functools.cache
    def folder(name):
        made = tmp_path_factory.mktemp("wide")
        if name == "wan2.1-t2v":
            return save_wan(made, {**TINY_DIT, "text_dim": 64})
        shutil.copytree(tiny(name), made, dirs_exist_ok=True)
        config = json.loads((made / "text_encoder/config.json").read_text())
        config["text_config"] |= {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
        model = transformers.Mistral3ForConditionalGeneration(transformers.Mistral3Config.from_dict(config))
        randomized(model).save_pretrained(made / "text_encoder")
        kind = diffusers.Flux2Transformer2DModel
        dit = kind.from_config(kind.load_config(made / "transformer"), joint_attention_dim=96)
        dit.save_pretrained(made / "transformer")
        return made

    return folder


def _comfy_t5(tensors):
    return tensors | {"encoder.embed_tokens.weight": tensors["shared.weight"].clone(), "spiece_model": TOKENIZER}


def _whole_t5(tensors):
    return tensors | {"decoder.final_layer_norm.weight": torch.ones(24), "lm_head.weight": torch.ones(3, 24)}


def _comfy_clip(tensors):
    stack = {"text_model." + key.removeprefix("text_model."): tensor for key, tensor in tensors.items()}
    return stack | {"text_projection.weight": torch.ones(12, 12), "logit_scale": torch.ones(())}


def _pruned_mistral(tensors):
    kept = {key: t for key, t in text_stack(tensors).items() if not key.startswith(("model.layers.30.", "model.norm"))}
    return kept | {"tekken_model": TOKENIZER}


def _wans_t5(tensors):
    words = {
        "shared": "token_embedding",
        "encoder.final_layer_norm": "norm",
        "encoder.block": "blocks",
        "layer.0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
        "layer.0.SelfAttention": "attn",
        "layer.0.layer_norm": "norm1",
        "layer.1.layer_norm": "norm2",
        "layer.1.DenseReluDense.wi_0": "ffn.gate.0",
        "layer.1.DenseReluDense.wi_1": "ffn.fc1",
        "layer.1.DenseReluDense.wo": "ffn.fc2",
    }
    kept = {key: tensor for key, tensor in tensors.items() if "embed_tokens" not in key}
    return {functools.reduce(lambda key, pair: key.replace(*pair), words.items(), key): t for key, t in kept.items()}


@pytest.mark.parametrize(
    ("name", "part", "convert", "suffix"),
    [
        ("wan2.1-t2v", "text_encoder", _comfy_t5, "safetensors"),
        ("wan2.1-t2v", "text_encoder", _wans_t5, "pth"),
        ("flux.1-dev", "text_encoder", _comfy_clip, "safetensors"),
        ("flux.1-dev", "text_encoder_2", _whole_t5, "safetensors"),
        ("qwen-image", "text_encoder", dict, "safetensors"),
        ("z-image", "text_encoder", text_stack, "safetensors"),
        ("flux.2-dev", "text_encoder", _pruned_mistral, "safetensors"),
    ],
)
def test_a_file_encodes_as_the_folder_does(tiny, tmp_path, name, part, convert, suffix):
    save = torch.save if suffix == "pth" else save_file
    save(convert(weights(tiny(name), part)), file := tmp_path / f"encoder.{suffix}")
    bare = with_weights(tiny(name), tmp_path, None, part)
    assert_same(encoding(bare, **{f"{part}_path": file}), encoding(tiny(name)))


def _wans_clip(tensors):
    """The vision tower of their XLM-RoBERTa CLIP, with a little of the rest."""
    ours = {key.removeprefix("vision_model."): tensor for key, tensor in tensors.items()}
    tower = {
        "cls_embedding": ours["embeddings.class_embedding"][None, None],
        "pos_embedding": ours["embeddings.position_embedding.weight"][None],
        "patch_embedding.weight": ours["embeddings.patch_embedding.weight"],
        "head": ours["visual_projection.weight"].T.contiguous(),
    }
    layers = {"norm1": "layer_norm1", "norm2": "layer_norm2", "mlp.0": "mlp.fc1", "mlp.2": "mlp.fc2"}
    for kind in ("weight", "bias"):
        tower |= {f"pre_norm.{kind}": ours[f"pre_layrnorm.{kind}"], f"post_norm.{kind}": ours[f"post_layernorm.{kind}"]}
        for n in range(3):
            for theirs, name in (layers | {"attn.proj": "self_attn.out_proj"}).items():
                tower[f"transformer.{n}.{theirs}.{kind}"] = ours[f"encoder.layers.{n}.{name}.{kind}"]
            qkv = [ours[f"encoder.layers.{n}.self_attn.{name}_proj.{kind}"] for name in "qkv"]
            tower[f"transformer.{n}.attn.to_qkv.{kind}"] = torch.cat(qkv)
    return prefixed("visual.", tower) | {"log_scale": torch.ones(()), "textual.norm.weight": torch.ones(4)}


def _comfy_clip_vision(tensors):
    return tensors | {"vision_model.embeddings.position_ids": torch.arange(5)[None]}


@pytest.mark.parametrize("convert", [_comfy_clip_vision, _wans_clip])
def test_an_image_encoders_file(tiny, tmp_path, convert):
    folder = tiny("wan2.1-i2v")
    file = saved(convert(weights(folder, "image_encoder")), tmp_path)
    pipelines = exact(with_weights(folder, tmp_path, None, "image_encoder"), image_encoder_path=file), exact(folder)
    assert_same(*(pipeline.weights["image_encoder"].load().state_dict() for pipeline in pipelines))


def test_one_bundle_serves_every_part(tiny, tmp_path):
    pipeline = exact(folder := tiny("flux.1-dev"))
    clip = _comfy_clip(weights(folder))
    bundle = {
        **prefixed("model.diffusion_model.", respelled(pipeline.weights["transformer"].load())),
        **prefixed("vae.", respelled(pipeline.weights["vae"].load())),
        # It has the same names, and comes first.
        **prefixed("text_encoders.clip_g.transformer.", {key: torch.stack((t, t), -1) for key, t in clip.items()}),
        **prefixed("text_encoders.clip_l.transformer.", clip),
        **prefixed("text_encoders.t5xxl.transformer.", weights(folder, "text_encoder_2")),
    }
    parts = ("transformer", "vae", "text_encoder", "text_encoder_2")
    loaded = exact(folder, **dict.fromkeys((f"{part}_path" for part in parts), saved(bundle, tmp_path)))
    request = FAMILIES["flux.1-dev"].request
    assert (loaded.generate("cat", **request).frames == pipeline.generate("cat", **request).frames).all()


@pytest.mark.parametrize(("name", "word"), [("wan2.1-t2v", "scale_weight"), ("qwen-image", "weight_scale")])
def test_scaled_fp8_gives_its_dequantised_values(tiny, tmp_path, name, word):
    values = weights(tiny(name))
    stored = values | {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}
    for key in [key for key, tensor in values.items() if tensor.ndim == 2]:
        scale = values[key].abs().max() / 448
        stored |= {key: (values[key] / scale).to(torch.float8_e4m3fn), key.removesuffix("weight") + word: scale}
        values[key] = stored[key].float() * scale
    file, folder = saved(stored, tmp_path), with_weights(tiny(name), tmp_path, values)
    for engine in ({}, {"text_encoder_precisions": "fp16"}, {"text_encoder_precisions": "bf16"}):
        assert_same(encoding(tiny(name), text_encoder_path=file, **engine), encoding(folder, **engine))


def write_llama_cpp(file, architecture, tensors, heads=None):
    """Names come from the gguf package's own table. It returns the values that the file holds, by their old keys."""
    writer, values = gguf.GGUFWriter(file, architecture), {}
    names = gguf.get_tensor_name_map(ARCHITECTURES.get(architecture, gguf.MODEL_ARCH.LLAMA), 40)
    writer.add_token_list([f"token {n}" for n in range(2000)]), writer.add_token_scores([0.5] * 2000)
    if heads:
        writer.add_head_count(heads["q"]), writer.add_head_count_kv(heads["k"])
    for key, tensor in tensors.items():
        is_packed = tensor.ndim == 2 and tensor.shape[1] % 32 == 0
        kind = gguf.GGMLQuantizationType["F32" if not is_packed else "Q4_0" if "k_proj" in key else "Q8_0"]
        rows = gguf.quantize(tensor.numpy(), kind)
        values[key] = torch.from_numpy(gguf.dequantize(rows, kind).copy())
        if heads and (projection := re.search(r"\.([qk])_proj", key)):
            # Within a head, row i is followed by row i + half.
            size = len(rows) // heads[projection[1]]
            rows = rows[[row // size * size + row % size // 2 + row % 2 * size // 2 for row in range(len(rows))]]
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), rows, raw_dtype=kind)
    finish_gguf(writer)
    return values


@pytest.mark.parametrize(
    ("name", "part", "architecture"),
    [
        ("flux.1-dev", "text_encoder_2", "t5encoder"),
        ("qwen-image", "text_encoder", "qwen2vl"),
        ("z-image", "text_encoder", "qwen3"),
    ],
)
def test_llama_cpps_names(tiny, tmp_path, name, part, architecture):
    tensors = weights(tiny(name), part)
    if architecture == "t5encoder":
        tensors.pop("encoder.embed_tokens.weight", None)
    else:
        tensors = text_stack({key: t for key, t in tensors.items() if "visual" not in key})
        tensors["lm_head.weight"] = torch.ones(3, 16)
    values = write_llama_cpp(file := tmp_path / "encoder.gguf", architecture, tensors)
    folder = with_weights(tiny(name), tmp_path, values, part)
    assert_same(encoding(tiny(name), **{f"{part}_path": file}), encoding(folder))


@pytest.mark.parametrize(
    ("name", "architecture"), [("wan2.1-t2v", "t5encoder"), ("flux.2-dev", "llama"), ("flux.2-dev", "mistral3")]
)
def test_a_quantised_gguf_gives_its_dequantised_values_wherever_it_is_held(wide, tmp_path, name, architecture):
    tensors, heads = weights(wide(name)), None
    if name == "flux.2-dev":
        tensors, heads = text_stack(tensors), {"q": 4, "k": 2}
    tensors.pop("encoder.embed_tokens.weight", None)
    values = write_llama_cpp(file := tmp_path / "encoder.gguf", architecture, tensors, heads)
    folder = with_weights(wide(name), tmp_path, values)
    # Offloaded, the table's rows are read from the file.
    for engine in ({"text_encoder_cpu_offload": True}, {"text_encoder_quantization": "int8"}, {}):
        packed, plain = exact(wide(name), text_encoder_path=file, **engine), exact(folder, **engine)
        assert_same(encode(packed, "a cat!"), encode(plain, "a cat!"))
    matrices = [p.weights["text_encoder"].load().state_dict() for p in (packed, plain)]
    key = next(key for key in matrices[0] if "q_proj" in key or "wi_0" in key)
    assert matrices[0][key].nbytes < matrices[1][key].nbytes / 3


@pytest.mark.parametrize("kind", ["Q3_K", "Q4_K", "Q6_K"])
def test_a_table_of_k_quants_is_looked_up_in_its_file(tmp_path, kind):
    block_type = gguf.GGMLQuantizationType[kind]
    # Bytes this small make no scale infinite.
    raw = np.random.default_rng(0).integers(0, 64, (50, 2 * gguf.GGML_QUANT_SIZES[block_type][1]), np.uint8)
    writer = gguf.GGUFWriter(file := tmp_path / "table.gguf", "qwen3")
    writer.add_tensor("token_embd.weight", raw, raw_dtype=block_type)
    finish_gguf(writer)
    table, ids = torch.nn.Embedding(50, 512, device="meta"), torch.tensor([[49, 0, 7, 7]])
    look_up_in_file(table, Weight(["weight"], (50, 512), list(read_headers([file]).values())), ids.device)
    torch.testing.assert_close(table(ids), torch.from_numpy(gguf.dequantize(raw, block_type))[ids], rtol=1e-6, atol=0)


def test_unquantised_rows_are_put_back_in_order_too(tiny, tmp_path):
    tensors = text_stack(weights(folder := tiny("flux.2-dev")))
    write_llama_cpp(file := tmp_path / "mistral.gguf", "llama", tensors, {"q": 2, "k": 1})
    assert_same(encoding(folder, text_encoder_path=file), encoding(folder))
    write_llama_cpp(file, "llama", tensors)
    with pytest.raises(InputError, match=r"has no llama\.attention\.head_count that fits"):
        exact(folder, text_encoder_path=file)


def test_a_ggufs_vocabulary_is_stepped_over(tmp_path):
    write_llama_cpp(file := tmp_path / "encoder.gguf", "qwen3", {"model.norm.weight": torch.ones(4)})
    assert not gguf_files._reader(file).get_field("tokenizer.ggml.tokens").data
    (tensor,) = gguf.GGUFReader(file).tensors
    assert gguf_files.read_header(file)[tensor.name].offset == tensor.data_offset
    file.write_bytes(file.read_bytes()[:9999])
    with pytest.raises(InputError, match="cut off or damaged"):
        gguf_files.read_header(file)


@pytest.mark.parametrize(
    ("name", "part", "source", "message"),
    [
        ("flux.1-dev", "text_encoder_2", "flux.1-dev/text_encoder", "a CLIP text encoder of width 12 .* is a T5"),
        ("flux.1-dev", "text_encoder", "flux.1-dev/text_encoder_2", "for FLUX.1's --text-encoder-2-path.* is a CLIP"),
        ("wan2.1-t2v", "text_encoder", "flux.1-dev/text_encoder_2", "holds a T5 encoder .* is a UMT5 encoder"),
        ("flux.1-dev", "text_encoder_2", "wan2.1-t2v/text_encoder", "holds a UMT5 encoder .* is a T5 encoder"),
        ("wan2.1-i2v", "image_encoder", "flux.1-dev/text_encoder", "holds a CLIP text .* is a CLIP vision"),
        ("z-image", "text_encoder", "qwen-image/text_encoder", "holds a Qwen2.5 .* is a Qwen3"),
        ("flux.2-dev", "text_encoder", "z-image/text_encoder", "holds a Qwen3 .* is a Mistral"),
        ("qwen-image", "text_encoder", "flux.2-dev/text_encoder", "holds a Mistral .* is a Qwen2.5"),
        ("wan2.1-t2v", "text_encoder", "wan2.1-t2v/vae", r"holds a Wan or Qwen-Image VAE .*\(for --vae-path\)"),
        ("wan2.1-t2v", "transformer", "z-image/transformer", "holds a Z-Image transformer .* is a Wan transformer"),
        ("wan2.2-ti2v", "vae", "wan2.1-t2v/vae", "VAE of 16 latent channels; .* of 48 latent channels"),
        ("z-image", "vae", "qwen-image/vae", "holds a Wan or Qwen-Image VAE .* is a FLUX or Z-Image VAE"),
    ],
)
def test_a_wrong_file_is_named_for_what_it_is(tiny, name, part, source, message):
    owner, folder = source.split("/")
    (file,) = (tiny(owner) / folder).glob("*.safetensors")
    with pytest.raises(InputError, match=message):
        exact(tiny(name), **{f"{part}_path": file})


def test_an_encoder_of_another_size_or_with_too_few_layers(tiny, tmp_path):
    larger = {key: torch.cat((t, t), -1) for key, t in weights(tiny("z-image")).items()}
    write_llama_cpp(file := tmp_path / "8b.gguf", "qwen3", larger)
    with pytest.raises(InputError, match=r"holds a Qwen3 language model of width 32; .* of width 16"):
        exact(tiny("z-image"), text_encoder_path=file)
    shallow = {key: tensor.clone() for key, tensor in qwen3(1).state_dict().items()}
    with pytest.raises(InputError, match=r"is missing model\.layers\.1\."):
        exact(tiny("z-image"), text_encoder_path=saved(shallow, tmp_path))


def test_a_folder_must_be_of_the_same_kind(tiny):
    wan, other = tiny("wan2.1-t2v"), tiny("wan2.2-t2v")
    assert_same(encoding(wan, text_encoder_path=other / "text_encoder"), encoding(other))
    with pytest.raises(InputError, match="is a t5 model; this model's text_encoder is a umt5"):
        exact(wan, text_encoder_path=tiny("flux.1-dev") / "text_encoder_2")
