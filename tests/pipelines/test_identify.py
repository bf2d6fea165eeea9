"""--transformer-path with no --model-path. The repositories are tiny checkpoints in a Hub cache of the test's own."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import ditfuse
from ditfuse import DitfuseWarning, InputError
from ditfuse.cli import main
from ditfuse.options import EngineOptions
from ditfuse.pipelines.identify import identify
from support.families import FAMILIES
from support.single_files import hub_cache, prefixed, respelled, same_weights

MISLEADING = "z_image_flux1-dev_wan2.2_14B.safetensors"


def exact(*folder, **engine):
    return ditfuse.load(*folder, dit_precision="fp32", **engine)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a folder in the cache without the weights of some parts, which therefore cannot have been needed."""
    add = hub_cache(tmp_path / "hub", monkeypatch)

    def publish(repository, folder, without="transformer*"):
        copy = shutil.copytree(folder, tmp_path / "repository")
        for file in copy.glob(f"{without}/*.safetensors"):
            file.unlink()
        add(repository, copy)

    return publish


@pytest.mark.parametrize(
    ("name", "needs_id", "repository"),
    [
        ("wan2.1-t2v", False, "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"),
        ("wan2.1-i2v", True, "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers"),
        ("wan2.2-t2v", False, "Wan-AI/Wan2.2-T2V-A14B-Diffusers"),
        ("wan2.2-i2v", False, "Wan-AI/Wan2.2-I2V-A14B-Diffusers"),
        ("wan2.2-ti2v", False, "Wan-AI/Wan2.2-TI2V-5B-Diffusers"),
        ("qwen-image", False, "Qwen/Qwen-Image"),
        ("z-image-turbo", True, "Tongyi-MAI/Z-Image-Turbo"),
        ("flux.1-dev", False, "black-forest-labs/FLUX.1-dev"),
        ("flux.1-schnell", False, "black-forest-labs/FLUX.1-schnell"),
        ("flux.2-dev", False, "black-forest-labs/FLUX.2-dev"),
        ("flux.2-klein-base", True, "black-forest-labs/FLUX.2-klein-base-4B"),
    ],
)
def test_each_family_is_told_in_either_naming(tiny, tmp_path, publish, name, needs_id, repository):
    expected, model_id = exact(tiny(name)), FAMILIES[name].model_id
    dits = [component for component in expected.weights if component.spec.is_dit]
    files = {f"{dit.spec.name}_path": str(tmp_path / f"{n}_{MISLEADING}") for n, dit in enumerate(dits)}
    for dit, file in zip(dits, files.values(), strict=True):
        save_file(prefixed("model.diffusion_model.", respelled(dit.load())), file)
    publish(repository, tiny(name))
    choice = {"model_id": model_id} if needs_id else {}
    with pytest.warns(DitfuseWarning, match=f"is run as {model_id}.*; {repository} supplies") as notes:
        pipeline = exact(**files, **choice)
    assert ("is gated" in str(notes[0].message)) == (name in ("flux.1-dev", "flux.1-schnell", "flux.2-dev"))
    assert (pipeline.model_id, pipeline.defaults) == (model_id, expected.defaults)
    for dit in dits:
        same_weights(pipeline.weights[dit.spec.name].load(), dit.load().state_dict())
    as_folder = files | {"transformer_path": str(tiny(name) / "transformer")}
    with pytest.warns(DitfuseWarning):
        assert identify(EngineOptions(**as_folder, **choice))[0] == repository
    if needs_id:
        with pytest.raises(InputError, match=f"{model_id}.*have the same tensors; say which with --model-id"):
            exact(**files)


@pytest.mark.parametrize(
    ("name", "file_name", "mark", "repository"),
    [
        ("qwen-image-edit-2511", "model", True, "Qwen/Qwen-Image-Edit-2511"),
        ("qwen-image-edit-2509", "qwen_image_edit_2509_bf16", False, "Qwen/Qwen-Image-Edit-2509"),
        ("flux.1-kontext", "flux1-Kontext-dev", False, "black-forest-labs/FLUX.1-Kontext-dev"),
    ],
)
@pytest.mark.filterwarnings("ignore:.* is run as")
def test_an_editors_file_is_not_taken_for_its_base(tiny, tmp_path, publish, name, file_name, mark, repository):
    model_id = FAMILIES[name].model_id
    tensors = load_file(tiny(name) / "transformer/diffusion_pytorch_model.safetensors")
    tensors |= {"__index_timestep_zero__": torch.tensor([])} if mark else {}
    save_file(tensors, file := tmp_path / f"{file_name}.safetensors")
    publish(repository, tiny(name))
    if not mark:
        with pytest.raises(InputError, match=f"{model_id}.*have the same tensors; say which with --model-id"):
            exact(transformer_path=file)
    assert exact(transformer_path=file, model_id=None if mark else model_id).model_id == model_id


def test_a_bundle_needs_no_other_weights(tiny, tmp_path, publish):
    expected = exact(folder := tiny("flux.1-schnell"))
    bundle = {
        **prefixed("model.diffusion_model.", respelled(expected.weights["transformer"].load())),
        **prefixed("vae.", respelled(expected.weights["vae"].load())),
        **prefixed("text_encoders.clip_l.transformer.", load_file(folder / "text_encoder/model.safetensors")),
        **prefixed("text_encoders.t5xxl.transformer.", load_file(folder / "text_encoder_2/model.safetensors")),
    }
    (given := tmp_path / "bundle").mkdir()
    save_file(bundle, given / MISLEADING)
    shutil.copytree(tiny("z-image") / "vae", given / "vae")  # It must not be taken for the bundle's own.
    publish("black-forest-labs/FLUX.1-schnell", folder, without="*")
    with pytest.warns(
        DitfuseWarning, match="with its own text_encoder, text_encoder_2, vae; .* and no weights"
    ) as notes:
        pipeline = exact(transformer_path=given)
    assert len(notes) == 1
    request = FAMILIES["flux.1-schnell"].request
    assert (pipeline.generate("cat", **request).frames == expected.generate("cat", **request).frames).all()


def test_the_command_of_a_comfyui_user(tiny, tmp_path, publish, capsys):
    expected = exact(folder := tiny("wan2.1-t2v"))
    publish("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", folder, without="*")
    flags = ["--text-encoder-path", folder / "text_encoder/model.safetensors"]
    for part in ("transformer", "vae"):
        save_file(respelled(expected.weights[part].load()), file := tmp_path / f"{part}.safetensors")
        flags += [f"--{part}-path", file]
    request = {"height": 16, "width": 32, "num_frames": 1, "num_inference_steps": 2}
    flags += [f"--{name.replace('_', '-')}={value}" for name, value in request.items()]
    flags += ["--dit-precision", "fp32", "--output-file-path", output := tmp_path / "cat.safetensors"]
    assert main(["generate", "--prompt", "cat", *map(str, flags)]) == 0
    assert "Wan-AI/Wan2.1-T2V-1.3B-Diffusers supplies the configs and the tokenizer" in capsys.readouterr().err
    assert torch.equal(load_file(output)["latents"], expected.generate("cat", **request).latents)


def test_longlives_pickle(tiny, tmp_path, publish):
    folder = tiny("longlive")
    publish("Wan-AI/Wan2.2-TI2V-5B-Diffusers", folder)
    with pytest.warns(DitfuseWarning, match="is run as longlive; Wan-AI/Wan2.2-TI2V-5B-Diffusers"):
        assert exact(transformer_path=folder / "longlive.pt").model_id == "LongLive-2.0"
    (alone := tmp_path / "alone").mkdir()
    shutil.copy(folder / "longlive.pt", alone)
    assert exact(folder, transformer_path=alone).model_id == "LongLive-2.0"


def wan(width, inputs=16, outputs=16, *more):
    """Only the tensors that tell."""
    shapes = {"patch_embedding.weight": (width, inputs, 1, 2, 2), "patch_embedding.bias": (width,)}
    return shapes | {"head.head.bias": (4 * outputs,)} | dict.fromkeys(("blocks.0.modulation", *more), (1,))


KLEIN_9B = {"double_stream_modulation_img.lin.weight": (1,), "img_in.weight": (4096, 128)}
QWEN = {"transformer_blocks.0.img_mod.1.weight": (1,)}
FLF2V = wan(8, 36, 16, "img_emb.proj.0.weight", "img_emb.emb_pos")


def written(shapes, tmp_path):
    save_file({key: torch.zeros(shape) for key, shape in shapes.items()}, file := tmp_path / MISLEADING)
    return str(file)


@pytest.mark.parametrize(
    ("shapes", "given", "model_id", "repository", "remark"),
    [
        (wan(5120), "wan2.1-t2v-14b", "Wan2.1-T2V-14B", "Wan2.1-T2V-14B-Diffusers", "weights of text_encoder, vae$"),
        (wan(5120), "Wan-AI/Wan2.2-T2V-A14B-Diffusers", "Wan2.2-T2V-A14B", "Wan2.2-T2V-A14B-Diffusers", "high-noise"),
        (wan(8, 36), None, "Wan2.2-I2V-A14B", "Wan2.2-I2V-A14B-Diffusers", "weights of transformer_2, "),
        (FLF2V, None, "Wan2.1-FLF2V-14B-720P", "Wan2.1-FLF2V-14B-720P-diffusers", "image_encoder"),
        (wan(8, 48, 48), "LongLive-2.0", "longlive", "Wan2.2-TI2V-5B-Diffusers", "run as"),
        (wan(8, 48, 48), "FastWan2.2-TI2V-5B-FullAttn", "FastWan2.2-TI2V-5B", "Wan2.2-TI2V-5B-Diffusers", "run as"),
        (QWEN, "Qwen-Image-2512", "Qwen-Image-2512", "Qwen-Image-2512", "run as"),
        (KLEIN_9B, "FLUX.2-klein", "FLUX.2-klein", "FLUX.2-klein-9B", "is gated: accept its licence"),
        (KLEIN_9B, "FLUX.2-klein-base-9B", "FLUX.2-klein-base", "FLUX.2-klein-base-9B", "is gated"),
    ],
)
def test_sizes_and_the_model_id_choose_the_repository(tmp_path, shapes, given, model_id, repository, remark):
    with pytest.warns(DitfuseWarning, match=remark):
        found, engine = identify(EngineOptions(transformer_path=written(shapes, tmp_path), model_id=given))
    assert (found.partition("/")[2], engine.model_id) == (repository, model_id)


@pytest.mark.parametrize(
    ("shapes", "model_id", "message"),
    [
        (wan(5120), None, "is Wan2.1-T2V-14B or Wan2.2-T2V-A14B, .* --model-id, or .* --transformer-2-path"),
        (wan(5120), "Wan2.1-T2V-1.3B", "is 'Wan2.1-T2V-1.3B', but .* has the tensors of Wan2.1-T2V-14B or"),
        (KLEIN_9B, "FLUX.2-klein-4B", "has the tensors of FLUX.2-klein or FLUX.2-klein-base"),
        (wan(8, 48, 16), None, "is not the transformer of a release .*--model-path"),
        ({"unet.weight": (1,)}, None, "is not the transformer of a release"),
        ({"blocks.0.ffn.0.lora_A.weight": (1,)}, None, r"holds a LoRA \(for --lora-path\)"),
        ({"decoder.head.0.gamma": (1,)}, None, r"holds a Wan or Qwen-Image VAE \(for --vae-path\)"),
    ],
)
def test_what_cannot_be_told(tmp_path, shapes, model_id, message):
    with pytest.raises(InputError, match=message):
        ditfuse.load(transformer_path=written(shapes, tmp_path), model_id=model_id)


def test_a_model_or_a_transformer_is_needed(tmp_path, publish):
    with pytest.raises(InputError, match=r"give model_path .* or transformer_path"):
        ditfuse.load()
    with pytest.warns(DitfuseWarning), pytest.raises(InputError, match="Qwen/Qwen-Image"):
        ditfuse.load(transformer_path=written(QWEN, tmp_path))
