import fnmatch
import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import ditfuse
from ditfuse import InputError
from ditfuse.io.stored import Stored
from ditfuse.options import EngineOptions
from ditfuse.pipelines import open_pipeline
from support.checkpoints import edit_json as edit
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
    "is a SanaPipeline; ditfuse runs WanPipeline": lambda f: edit(f / "model_index.json", _class_name="SanaPipeline"),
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
        ({"tp_size": 2}, r"see --sp-degree.* \(only 1 is accepted\)"),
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


def test_a_hub_id_fetches_configs_first_and_only_what_is_needed(own_wan, tmp_path, monkeypatch):
    needed = {path.relative_to(own_wan) for path in own_wan.rglob("*.*")}
    for extra in (
        "README.md",
        "assets/demo.mp4",
        "transformer/model.bin",
        "vae/diffusion_pytorch_model.fp16.safetensors",
    ):
        (own_wan / extra).parent.mkdir(exist_ok=True)
        (own_wan / extra).write_text("unwanted")
    snapshot, revisions = tmp_path / "0123abcd", []

    def download(repo_id, revision, allow_patterns):
        revisions.append(revision)
        for path in own_wan.rglob("*.*"):
            if any(fnmatch.fnmatch(path.relative_to(own_wan), pattern) for pattern in allow_patterns):
                (snapshot / path.relative_to(own_wan)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, snapshot / path.relative_to(own_wan))
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    pipeline = open_pipeline("someone/tiny-wan", EngineOptions(revision="v1"))
    pipeline.check(["cat"])
    assert not list(snapshot.rglob("*.safetensors"))
    pipeline.prepare()
    assert {path.relative_to(snapshot) for path in snapshot.rglob("*.*")} == needed
    assert (revisions[0], set(revisions[1:])) == ("v1", {"0123abcd"})


def test_a_hub_id_loads_offline_from_the_cache(tiny_wan, tmp_path, monkeypatch):
    repo = tmp_path / "models--someone--tiny-wan"
    shutil.copytree(tiny_wan, repo / "snapshots" / ("a" * 40))
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    output = ditfuse.load("someone/tiny-wan").generate("cat", height=16, width=16, num_frames=1, num_inference_steps=1)
    assert output.settings["model_path"] == "someone/tiny-wan"
    with pytest.raises(InputError, match="someone/absent is not a folder here, and the Hub did not supply it"):
        ditfuse.load("someone/absent")
