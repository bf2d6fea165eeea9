"""--transformer-path and --vae-path: other namings, other formats, quantised weights."""

import functools
import os
import shutil
import sys

import diffusers
import gguf
import numpy as np
import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import load_file, save_file

import ditfuse
from ditfuse import DitfuseWarning, InputError, RunError
from ditfuse.io import gguf_files, tensors
from ditfuse.io.stored import read_together
from ditfuse.pipelines import encoders
from ditfuse.runtime import quant
from support import graphs
from support.checkpoints import TINY_DIT, save_wan
from support.families import DISTINCT, PICTURE, VIDEO, picture_vae
from support.inside import dit_of
from support.real_configs import REAL
from support.single_files import copied, finish_gguf, respelled, same_weights, save_gguf

QUICK = {**VIDEO, "num_frames": 1, "num_inference_steps": 2}


def exact(folder, **engine):
    return ditfuse.load(folder, dit_precision="fp32", **engine)


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("wan2.1-i2v", converters.convert_wan_transformer_to_diffusers),
        ("z-image", converters.convert_z_image_transformer_checkpoint_to_diffusers),
        ("flux.1-dev", converters.convert_flux_transformer_checkpoint_to_diffusers),
        ("flux.2-dev", converters.convert_flux2_transformer_checkpoint_to_diffusers),
    ],
)
def test_the_original_names_are_those_that_diffusers_converts(name, convert):
    with torch.device("meta"):
        ours = REAL[name].build(REAL[name].sizes)
    # One number stands for each row, at the real widths.
    rows = {key: torch.randn(len(tensor)) for key, tensor in ours.state_dict().items()}
    original = respelled(ours, rows)
    if "flux" in name:
        original = {key.replace("_norm.weight", "_norm.scale"): tensor for key, tensor in original.items()}
    torch.testing.assert_close(convert(original), respelled(ours, rows, spelling=0), rtol=0, atol=0)


def test_the_original_vae_names():
    with torch.device("meta"):
        wan_21, wan_22 = encoders.wan_vae({}), encoders.wan_vae({"is_residual": True})
    rows = {key: torch.randn(2) for key in wan_21.state_dict()}
    torch.testing.assert_close(converters.convert_wan_vae_to_diffusers(respelled(wan_21, rows)), rows)
    assert {
        "decoder.upsamples.0.upsamples.3.time_conv.weight",
        "decoder.upsamples.2.upsamples.0.shortcut.weight",
        "encoder.downsamples.1.downsamples.2.resample.1.weight",
        "encoder.downsamples.0.downsamples.1.residual.3.gamma",
    } <= {key for name in wan_22.state_dict() for key in wan_22.load_spec.key_maps[-1](name)}
    flux = encoders.image_vae(dict(picture_vae(latent_channels=16).config))
    original = {k: t[..., None, None] if "attn_1" in k and t.ndim == 2 else t for k, t in respelled(flux).items()}
    same_weights(flux, converters.convert_ldm_vae_checkpoint(original, flux.config))


@pytest.mark.parametrize(
    ("name", "prefix"), list(zip(DISTINCT, ["", "model.diffusion_model.", "diffusion_model."] * 3, strict=False))
)
def test_single_files_give_the_folders_weights(tiny, tmp_path, name, prefix):
    pipeline, engine = exact(tiny(name)), {}
    replaced = [component for component in pipeline.weights if "encoder" not in component.spec.role]
    expected = [copied(component.load()) for component in replaced]
    for component in replaced:
        stored = {prefix * (component.spec.role != "vae") + key: t for key, t in respelled(component.load()).items()}
        save_file(
            stored, engine.setdefault(f"{component.spec.name}_path", tmp_path / f"{component.spec.name}.safetensors")
        )
    folder = shutil.copytree(tiny(name), tmp_path / "base")
    for file in [*folder.glob("transformer*/*.safetensors"), *folder.glob("vae/*.safetensors")]:
        file.unlink()
    loaded = [component for component in exact(folder, **engine).weights if "encoder" not in component.spec.role]
    for component, weights in zip(loaded, expected, strict=True):
        same_weights(component.load(), weights)


@pytest.mark.parametrize(
    ("name", "kind", "sizes"),
    [
        ("wan2.1-t2v", "WanTransformer3DModel", {"num_attention_heads": 5, "ffn_dim": 44, "num_layers": 3}),
        ("qwen-image", "QwenImageTransformer2DModel", {"num_attention_heads": 1, "num_layers": 3}),
        ("z-image", "ZImageTransformer2DModel", {"dim": 80, "n_heads": 5, "n_layers": 1, "n_refiner_layers": 2}),
        ("flux.1-dev", "FluxTransformer2DModel", {"num_single_layers": 3, "guidance_embeds": False}),
        ("flux.2-dev", "Flux2Transformer2DModel", {"num_attention_heads": 2, "num_layers": 1, "mlp_ratio": 2.2}),
    ],
)
def test_sizes_come_from_the_file(tiny, tmp_path, name, kind, sizes):
    kind, folder = getattr(diffusers, kind), shutil.copytree(tiny(name), tmp_path / "other")
    kind.from_config(kind.load_config(folder / "transformer"), **sizes).save_pretrained(folder / "transformer")
    dit = dit_of(exact(folder)).load()
    save_file(respelled(dit), file := tmp_path / "wan2.1_t2v_14B_flux1-dev_qwen_20B.safetensors")
    for path in (file, folder / "transformer", folder):
        same_weights(dit_of(exact(tiny(name), transformer_path=path)).load(), dit.state_dict())


@pytest.fixture(scope="module")
def wide_wan(tmp_path_factory):
    """Wide enough for GGUF's blocks."""
    sizes = {**TINY_DIT, "num_attention_heads": 2, "attention_head_dim": 32, "ffn_dim": 96}
    return save_wan(tmp_path_factory.mktemp("wide"), sizes)


@pytest.fixture
def original(wide_wan):
    return respelled(dit_of(exact(wide_wan)).load())


def assert_runs_like(folder, file, values, tmp_path, shrinks):
    save_file(values, plain := tmp_path / "widened.safetensors")
    for precision in ("fp32", "bf16"):
        packed, wide = (ditfuse.load(folder, transformer_path=path, dit_precision=precision) for path in (file, plain))
        assert torch.equal(packed.generate("cat", **QUICK).latents, wide.generate("cat", **QUICK).latents)
    qkv = [dit_of(pipeline).load().blocks[0].self_attention.qkv.weight.nbytes for pipeline in (packed, wide)]
    assert qkv[0] <= shrinks * qkv[1]


@pytest.mark.parametrize("word", ["scale_weight", "weight_scale"])
def test_fp8_is_scaled_before_fusing_and_stays_small(wide_wan, original, tmp_path, word):
    stored, values = dict(original, scaled_fp8=torch.zeros(2).to(torch.float8_e4m3fn)), dict(original)
    for number, key in enumerate(key for key, t in original.items() if t.ndim == 2):
        dtype, layer = torch.float8_e5m2 if ".v." in key else torch.float8_e4m3fn, key.removesuffix("weight")
        scale = torch.rand(len(original[key]), 1) + 0.1 if ".ffn." in key else torch.tensor(1e-3 * (5 + number))
        stored |= {key: (original[key] / scale).to(dtype), layer + word: scale, layer + "scale_input": torch.ones(())}
        values[key] = stored[key].float() * scale
    save_file(stored, file := tmp_path / "fp8.safetensors")
    assert_runs_like(wide_wan, file, values, tmp_path, shrinks=(64 + 4) / 128)  # A row of 64, and its scale.


def write_gguf(file, stored):
    writer, values, kinds = gguf.GGUFWriter(file, "wan"), dict(stored), gguf.GGMLQuantizationType
    for key, tensor in stored.items():
        if tensor.ndim == 2 and tensor.shape[1] % 32 == 0:
            kind = {"q": kinds.Q4_0, "k": kinds.Q8_0, "o": kinds.BF16}.get(key.split(".")[-2], kinds.Q5_1)
            writer.add_tensor(key, blocks := gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
            values[key] = torch.from_numpy(gguf.dequantize(blocks, kind))
        elif tensor.ndim == 5:
            writer.add_tensor(key, tensor.numpy().reshape(-1, 256))
            writer.add_array(f"comfy.gguf.orig_shape.{key}", list(tensor.shape))
        else:
            writer.add_tensor(key, tensor.numpy())
    finish_gguf(writer)
    return values


def test_gguf(wide_wan, original, tmp_path, monkeypatch):
    values = write_gguf(file := tmp_path / "wan.gguf", original)
    assert_runs_like(wide_wan, file, values, tmp_path, shrinks=0.4)
    file.write_bytes(file.read_bytes()[:-999])
    with pytest.raises(InputError, match="cut off or damaged"):
        exact(wide_wan, transformer_path=file)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(InputError, match="needs the gguf package"):
        exact(wide_wan, transformer_path=file)


@pytest.mark.parametrize("axis", range(4))
def test_a_gguf_with_its_convolutions_folded_to_four_axes(tiny, tmp_path, axis):
    """stable-diffusion.cpp joins the first two."""
    pipeline, files = exact(tiny("wan2.1-i2v")), {}
    for name in ("transformer", "vae"):
        original = respelled(pipeline.weights[name].load())
        folded = {key: t.flatten(axis, axis + 1) if t.ndim == 5 else t for key, t in original.items()}
        save_gguf(folded, files.setdefault(f"{name}_path", tmp_path / f"{name}.gguf"))
    loaded = exact(tiny("wan2.1-i2v"), **files)
    for name in ("transformer", "vae"):
        same_weights(loaded.weights[name].load(), pipeline.weights[name].load().state_dict())


def test_axes_in_another_order_are_not_taken_for_folded_ones(wide_wan, original, tmp_path):
    original["patch_embedding.weight"] = original["patch_embedding.weight"][:, :, 0].permute(0, 2, 3, 1).contiguous()
    save_gguf(original, file := tmp_path / "wan.gguf")
    with pytest.raises(InputError, match=r"patch_embedding.weight is \[64, 2, 2, 16\], but"):
        exact(wide_wan, transformer_path=file)


@pytest.mark.filterwarnings("error::ditfuse.DitfuseWarning")
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_what_comfyui_saves_beside_the_weights_is_passed_over(wide_wan, original, tmp_path, prefix):
    passengers = {name: torch.ones(9) for name in ("model_sampling.sigmas", "model_sampling.log_sigmas", "logit_scale")}
    passengers |= {name: torch.ones(9, dtype=torch.uint8) for name in ("spiece_model", "tekken_model")}
    save_file({prefix + key: t for key, t in original.items()} | passengers, file := tmp_path / "wan.safetensors")
    same_weights(dit_of(exact(wide_wan, transformer_path=file)).load(), dit_of(exact(wide_wan)).load().state_dict())


def test_quantised_files_under_torch_compile_and_graphs(wide_wan, original, tmp_path, monkeypatch):
    write_gguf(file := tmp_path / "wan.gguf", original)
    request = {"height": 16, "width": 32, "num_frames": 1, "num_inference_steps": 8}
    expected = exact(wide_wan, transformer_path=file).generate("cat", **request)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    replays = graphs.install(monkeypatch)
    compiled = exact(wide_wan, transformer_path=file, enable_torch_compile=True).generate("cat", **request)
    torch.testing.assert_close(compiled.latents, expected.latents, rtol=0, atol=1e-4)
    assert not replays


@pytest.mark.parametrize("kind", "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ3_S".split())  # noqa: SIM905
def test_every_block_type_widens_as_the_gguf_package_does(kind):
    block_type = gguf.GGMLQuantizationType[kind]
    raw = np.random.default_rng(0).integers(0, 256, (40, gguf.GGML_QUANT_SIZES[block_type][1]), np.uint8)
    with np.errstate(invalid="ignore"):
        expected = torch.from_numpy(gguf.dequantize(raw, block_type))
        widened = gguf_files.dequantize(torch.from_numpy(raw).view(-1), gguf_files.PREFIX + kind)
    torch.testing.assert_close(widened, expected, rtol=1e-6, atol=0, equal_nan=True)


def test_a_pickle_gives_tensors_and_runs_nothing(wide_wan, original, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"generator": {"model." + k: t for k, t in original.items()}, "step": 9}, file := tmp_path / "wan.pt")
    same_weights(dit_of(exact(wide_wan, transformer_path=file)).load(), dit_of(exact(wide_wan)).load().state_dict())
    torch.save({**original, "extra": MakesAFolder()}, file := tmp_path / "other.pt")
    with pytest.raises(InputError, match="no code is run"):
        exact(wide_wan, transformer_path=file)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("blocks.1.ffn.2.bias"), "is missing blocks.1.ffn.2.bias"),
        (lambda t: t.update({"vace_blocks.0.weight": torch.ones(1)}), "no place for: vace_blocks"),
        (lambda t: t.update({"blocks.0.ffn.0.weight_scale": torch.ones(3, 2)}), "only one scale for a tensor"),
        (lambda t: t.update({"blocks.0.ffn.0.weight": torch.ones(96, 32).byte()}), "is U8; only"),
        (lambda t: t.clear() or t.update(weight=torch.ones(1)), "is it a file for this model"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(wide_wan, original, tmp_path, change, message):
    change(original)
    save_file(original, file := tmp_path / "wan.safetensors")
    with pytest.raises(InputError, match=message):
        exact(wide_wan, transformer_path=file)


def test_paths_that_are_no_weights(wide_wan, tmp_path):
    (tmp_path / "wan.onnx").write_text("x")
    for name, message in (("wan.onnx", "not in a supported format"), ("absent.gguf", "does not exist")):
        with pytest.raises(InputError, match=message):
            exact(wide_wan, transformer_path=tmp_path / name)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_the_other_networks_of_an_all_in_one_file_are_named(wide_wan, original, tmp_path, prefix):
    stored = {prefix + key: tensor for key, tensor in original.items()}
    save_file({**stored, "vae.conv1.bias": torch.ones(1)}, file := tmp_path / "all.safetensors")
    with pytest.warns(DitfuseWarning, match=r"and not vae\.conv1\.bias"):
        exact(wide_wan, transformer_path=file)


@pytest.mark.parametrize(
    ("name", "rename", "extra"),
    [
        (
            "flux.1-dev",
            lambda key: "text_model." + key.removeprefix("text_model."),
            "text_model.embeddings.position_ids",
        ),
        ("qwen-image", lambda key: key.replace("model.language_model.", "model."), "visual.merger.ln_q.weight"),
        ("z-image", lambda key: key.removeprefix("model."), "lm_head.weight"),
    ],
)
def test_text_encoders_saved_by_other_releases(tiny, tmp_path, name, rename, extra):
    file = shutil.copytree(tiny(name), tmp_path / name) / "text_encoder/model.safetensors"
    save_file({rename(key): t.clone() for key, t in load_file(file).items()} | {extra: torch.arange(3)}, file)
    outputs = [exact(folder).generate("cat", **PICTURE).latents for folder in (tiny(name), tmp_path / name)]
    assert torch.equal(*outputs)


def test_a_tensor_is_converted_in_chunks_and_a_changed_file_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("ditfuse.io.stored._CHUNK_BYTES", 64)
    save_file({"w": (values := torch.randn(7, 11))}, file := tmp_path / "w.safetensors")
    stored = tensors.read_headers([file])["w"]
    targets = [torch.empty(55, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]
    read_together((stored.rows(2, 5), target) for target in targets)
    assert all(torch.equal(target, values[2:].flatten().to(target.dtype)) for target in targets)
    save_file({"w": torch.randn(7, 12)}, file)
    with pytest.raises(RunError, match="has changed since it was opened"):
        read_together([(stored, torch.empty(77))])


def test_a_pickle_that_is_saved_over_is_noticed_too(wide_wan, original, tmp_path):
    torch.save(original, file := tmp_path / "wan.pt")
    pipeline = exact(wide_wan, transformer_path=file, dit_cpu_offload=True)
    pipeline.generate("cat", **QUICK)
    torch.save({key: 2 * tensor for key, tensor in original.items()}, file)
    with pytest.raises(RunError, match="has changed since it was opened"):
        pipeline.generate("cat", **QUICK)
    assert not pipeline.alive


def test_a_large_quantised_weight_is_dequantised_a_few_rows_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(quant, "_VALUES_AT_ONCE", 1)
    values = write_gguf(file := tmp_path / "w.gguf", {"a.q.weight": torch.randn(600, 64)})["a.q.weight"]
    scales = torch.rand(600, 1)
    fp8 = torch.randn(600, 64).to(torch.float8_e4m3fn)
    save_file({"b.weight": fp8, "b.weight_scale": scales}, other := tmp_path / "w.safetensors")
    weight = quant.PackedWeight(["w"], (1200, 64), list(tensors.read_headers([file, other]).values()))
    weight.read_into(raw := torch.empty(weight.nbytes, dtype=torch.uint8), raw.device)
    assert torch.equal(weight.operand(raw), torch.cat((values, fp8.float() * scales)))
    monkeypatch.setattr("ditfuse.io.stored._SLICE_VALUES", 1)
    assert [rows.shape[0] for rows in weight.pieces[0].slices()] == [256, 256, 88]
    assert torch.equal(weight.read_fp32(raw.device), torch.cat((values, fp8.float() * scales)))
