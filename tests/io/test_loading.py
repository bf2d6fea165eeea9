import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import ditfuse
from ditfuse import InputError
from ditfuse.errors import DitfuseWarning
from ditfuse.io.checkpoint import Checkpoint
from ditfuse.io.stored import Stored
from support.checkpoints import edit_json as edit
from support.hub import as_variant
from support.inside import dit_of

BIAS = "blocks.1.attn1.to_k.bias"


def shard_of(folder, name=BIAS):
    index = json.loads((folder / "transformer/diffusion_pytorch_model.safetensors.index.json").read_text())
    return folder / "transformer" / index["weight_map"][name]


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(shard_of(folder)).items()}
    change(tensors)
    save_file(tensors, shard_of(folder))


DAMAGE = {
    "cut off or damaged": lambda f: shard_of(f).write_bytes(shard_of(f).read_bytes()[:-9]),
    r"\.safetensors is cut off": lambda f: shard_of(f).write_text("version https://git-lfs.github.com/spec/v1"),
    "is missing; download it again": lambda f: shard_of(f).unlink(),
    f"transformer is missing {BIAS}": lambda f: rewrite(f, lambda t: t.pop(BIAS)),
    "no place for: lora.up": lambda f: rewrite(f, lambda t: t.update({"lora.up": torch.ones(1)})),
    rf"{BIAS} is \[1\], but the config implies \[60\]": lambda f: rewrite(f, lambda t: t.update({BIAS: torch.ones(1)})),
    "is I8; only": lambda f: rewrite(f, lambda t: t.update({BIAS: t[BIAS].to(torch.int8)})),
    "is not a pipeline: it has no model_index.json": lambda f: (f / "model_index.json").unlink(),
    "model_index.json is not valid JSON": lambda f: (f / "model_index.json").write_text("{"),
    "is a NewPipeline, which diffusers .* not have": lambda f: edit(f / "model_index.json", _class_name="NewPipeline"),
    "cannot read .*transformer_2/config": lambda f: edit(f / "model_index.json", boundary_ratio=0.875),
    r"cannot read .*vae/config\.json": lambda f: shutil.rmtree(f / "vae"),
    "only safetensors are read": lambda f: [p.unlink() for p in f.glob("text_encoder/model*")],
    "does not describe a model": lambda f: edit(f / "transformer/config.json", num_layers="two"),
    "do not fit": lambda f: edit(f / "transformer/config.json", text_dim=4096),
    "has no tokenizer.json": lambda f: (f / "tokenizer/tokenizer.json").unlink(),
    "the tokenizer in .* cannot be read": lambda f: (f / "tokenizer/tokenizer.json").write_text("{"),
    "files in its own folder": lambda f: edit(next(f.glob("transformer/*index.json")), weight_map={"x": "../vae/x"}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_before_any_weight_is_read(own_wan, message, monkeypatch):
    DAMAGE[message](own_wan)
    monkeypatch.setattr(Stored, "read_bytes", lambda *args: pytest.fail("weights were read"))
    with pytest.raises(InputError, match=message):
        ditfuse.load(own_wan)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "PyTorch sees only cpu"),
        ({"dit_precision": "int8"}, "one of bf16, fp16, fp32"),
        ({"model_id": "Wan9"}, "one of Wan2.1-T2V-1.3B"),
        ({"revision": "main"}, "applies only to a Hub id"),
        ({"seed": 1}, "an option of generate"),
        ({"enable_upscaling": True}, r"not post-processed.* \(only false is accepted\)"),
        ({"transformer_2_path": "low.safetensors"}, "transformer_2_path .* has no use for it"),
        ({"text_encoder_precisions": ["bf16", "fp32"]}, "more entries than"),
        ({"kernel_backend": "cuda", "device": "cpu"}, "the cuda backend cannot run"),
    ],
)
def test_bad_engine_options(tiny_wan, options, message):
    with pytest.raises(InputError, match=message):
        ditfuse.load(tiny_wan, **options)


def test_weights_land_in_their_own_dtypes(tiny_wan):
    dit = dit_of(ditfuse.load(tiny_wan)).load()
    stored = load_file(shard_of(tiny_wan))[BIAS]
    assert torch.equal(dit.blocks[1].self_attention.qkv.bias[60:120].cpu(), stored.bfloat16())
    assert dit.blocks[1].modulation.dtype == dit.time_projection.weight.dtype == torch.float32


@pytest.mark.parametrize(
    "index", ["safetensors.index.{}.json", "safetensors.{}.index.json", "{}.safetensors.index.json"]
)
def test_a_folder_with_only_a_variant(tiny_wan, own_wan, index, recwarn):
    as_variant(own_wan, "bf16", index)
    assert all(".bf16" in file.name for file in own_wan.rglob("*.safetensors"))
    request = {"height": 16, "width": 16, "num_frames": 1, "num_inference_steps": 1}
    expected, output = (ditfuse.load(folder).generate("cat", **request) for folder in (tiny_wan, own_wan))
    assert torch.equal(output.latents, expected.latents) and (output.frames == expected.frames).all()
    assert not [warning for warning in recwarn if "weights of" in str(warning.message)]


def test_the_choice_among_variants(tmp_path, recwarn):
    def chosen(*variants):
        for variant in variants:
            (tmp_path / f"model{variant}.safetensors").touch()
        return [file.name for file in Checkpoint(tmp_path).weight_files("")]

    assert chosen(".ema") == ["model.ema.safetensors"]
    with pytest.raises(InputError, match=r"only variants \(ema, non_ema\)"):
        chosen(".non_ema")
    for variant in ("fp16", "bf16", "fp32"):
        with pytest.warns(DitfuseWarning, match=f"the {variant} weights of .* are used, and not the .*ema"):
            assert chosen(f".{variant}") == [f"model.{variant}.safetensors"]
    assert chosen("") == ["model.safetensors"] and not recwarn


def test_an_index_whose_shards_were_never_downloaded_gives_way(own_wan):
    index = next(own_wan.glob("transformer/*index.json"))
    plain = index.read_text()
    as_variant(own_wan, "fp16")
    index.write_text(plain)
    with pytest.warns(DitfuseWarning, match="the fp16 weights of .*transformer are used, and not the plain ones"):
        files = Checkpoint(own_wan).weight_files("transformer")
    assert files == sorted(own_wan.glob("transformer/*.safetensors")) and len(files) > 1


def test_a_replacing_folder_needs_no_config_or_usual_name(tiny_wan, own_wan):
    checkpoint = Checkpoint(tiny_wan)
    (own_wan / "transformer/config.json").unlink()
    part = checkpoint.part("transformer", str(own_wan / "transformer"))
    assert part.files() == sorted(own_wan.glob("transformer/*.safetensors"))
    assert part.config == checkpoint.config("transformer")
    for shard in own_wan.glob("vae/diffusion*"):
        shard.unlink()
    (file := own_wan / "vae/mine.safetensors").touch()
    assert checkpoint.part("vae", str(own_wan)).files() == checkpoint.part("vae", str(file.parent)).files() == [file]
    shutil.rmtree(file.parent)
    with pytest.raises(InputError, match="has no vae folder"):
        checkpoint.part("vae", str(own_wan))
