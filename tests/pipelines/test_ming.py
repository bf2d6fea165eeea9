"""Ming as people use it: the command line, batches, streaming, saved conditions and bad input."""

import collections
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import ditfuse
from ditfuse import InputError, RunError
from ditfuse.cli import main
from ditfuse.io.stored import Stored
from ditfuse.pipelines import ming as ming_pipeline
from ditfuse.pipelines import ming_encoders
from support.checkpoints import edit_json
from support.inside import encode, place_encoders
from support.ming import CONDITION_WIDTH, REQUEST, THINKER, save_ming

PROMPTS = ["a cat", "门上写着“福”", 'a much longer one, with "two words" in it']
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in REQUEST.items()]


@pytest.fixture(scope="module")
def ming(tmp_path_factory):
    return save_ming(tmp_path_factory.mktemp("ming"))


@pytest.fixture(scope="module")
def usual(ming):
    """Each prompt's condition, made alone with every option at its default, and the pipeline that made them."""
    pipeline = ditfuse.load(ming)
    return [encode(pipeline, prompt) for prompt in PROMPTS], pipeline


@pytest.fixture
def own(ming, tmp_path):
    return shutil.copytree(ming, tmp_path / "ming")


@pytest.fixture
def run(ming, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def generate(*flags, model=ming):
        capsys.readouterr()
        code = main(["generate", "--model-path", str(model), *FLAGS, *map(str, flags)])
        captured = capsys.readouterr()
        return code, [Path(line) for line in captured.out.splitlines()], captured.err

    return generate


@pytest.fixture
def reads(monkeypatch):
    """How often each stored tensor is read."""
    counts, read_bytes = collections.Counter(), Stored.read_bytes
    monkeypatch.setattr(Stored, "read_bytes", lambda t, *rest: counts.update([t]) or read_bytes(t, *rest))
    return counts


@pytest.fixture
def streaming(monkeypatch):
    place_encoders(monkeypatch, "layerwise")
    return ditfuse.load


def test_a_chinese_prompt_gives_a_picture_of_that_name_and_the_size_asked_for(run, usual):
    code, (path,), _ = run("--prompt", PROMPTS[1], "--save-output")
    assert (code, path.name.split("_")[0], path.suffix) == (0, "门上写着-福", ".png")
    with Image.open(path) as image:
        assert (image.size, json.loads(image.info["ditfuse"])["prompt"]) == ((80, 48), PROMPTS[1])
        assert np.array_equal(image, usual[1].generate(PROMPTS[1], **REQUEST).frames[0])


def test_backends_and_offload_on_the_command_line(run, monkeypatch):
    def latents(*flags):
        code, (path,), err = run(
            "--prompt", PROMPTS[1], "--dit-precision=fp32", "--output-file-path=a.safetensors", *flags
        )
        assert code == 0
        return load_file(path)["latents"].clone(), err

    fused = latents()[0]
    place_encoders(monkeypatch, "layerwise")
    streamed, plan = latents("--max-memory=2MiB", "--dit-layerwise-offload")
    assert torch.equal(streamed, fused)
    assert "layer by layer" in next(part for part in plan.split(", ") if part.startswith("thinker"))
    torch.testing.assert_close(latents("--kernel-backend=torch")[0], fused, atol=1e-4, rtol=0)


def test_a_streamed_batch_has_the_bits_of_each_prompt_alone_and_reads_once(ming, usual, reads, streaming):
    alone, pipeline = usual[0], streaming(ming)
    reads.clear()
    together = encode(pipeline, *PROMPTS)
    assert [len(rows) for rows in together] == [256, 512, 512]
    assert all(torch.equal(a, b) for a, b in zip(alone, together, strict=True))
    # The first block is fetched again, in case another pass follows.
    for name in ("thinker", "connector"):
        groups = pipeline.weights[name].grouped(None)[3:]
        counts = [reads[piece] for group in groups for weight in group for piece in weight.pieces]
        assert max(counts) == 1


def test_experts_that_no_token_chose_are_not_read(own, reads, streaming):
    shunned = [0, 4, 5, 11]
    for shard in own.glob("model-*.safetensors"):
        stored = {name: tensor.clone() for name, tensor in load_file(shard).items()}
        for name in (name for name in stored if name.endswith("expert_bias")):
            stored[name][shunned] = -9
        save_file(stored, shard)
    pipeline, called = streaming(own), set()
    for name, module in pipeline.family.encoders.thinker.model.named_modules():
        module.register_forward_hook(lambda *_, name=name: called.add(name))
    reads.clear()
    encode(pipeline, "a cat")
    weights = [weight for weight in pipeline.weights["thinker"].weights if reads[weight.pieces[0]]]
    read = {weight.names[0].rpartition(".")[0] for weight in weights if ".experts." in weight.names[0]}
    assert read == {name for name in called if ".experts." in name}
    assert read and not {int(name.rpartition(".")[2]) for name in read} & set(shunned)


def test_large_batches_are_split_and_recent_prompts_remembered(ming, usual, monkeypatch):
    monkeypatch.setattr(ming_encoders, "TOKENS_A_PASS", 800)
    monkeypatch.setattr(ming_pipeline.Ming, "remembered_prompts", 2)
    expected, pipeline, passes = usual[0], ditfuse.load(ming), []
    pipeline.family.encoders.thinker.model.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
    together = encode(pipeline, *PROMPTS)
    assert all(torch.equal(a, b) for a, b in zip(together, expected, strict=True))
    assert torch.equal(encode(pipeline, PROMPTS[1]), expected[1]) and passes == [2, 1]
    assert torch.equal(encode(pipeline, PROMPTS[0]), expected[0]) and passes == [2, 1, 1]


def test_saved_conditions_give_the_same_pictures_with_no_encoder_files(run, ming, tmp_path):
    Path("prompts.txt").write_text("\n".join(PROMPTS[:2]), encoding="utf-8")
    _, first, _ = run(
        "--prompt-path=prompts.txt", "--save-condition-path=条件/c.safetensors", "--output-file-path=a.png"
    )
    for name in ("transformer", "vae", "scheduler"):
        shutil.copytree(ming / name, tmp_path / "small" / name)
    shutil.copy(ming / "config.json", "small")
    supplied = "--condition-path=条件/c.safetensors"
    _, every, _ = run(supplied, "--output-file-path=b.png", model="small")
    _, chosen, _ = run(supplied, "--prompt", PROMPTS[1], "--output-file-path=c.png", model="small")
    pictures = [[np.array(Image.open(path)) for path in paths] for paths in (first, every, chosen)]
    assert np.array_equal(pictures[0], pictures[1]) and np.array_equal(pictures[0][1:], pictures[2])
    assert not np.array_equal(*pictures[0])
    code, _, err = run(supplied, "--prompt", "a dog", model="small")
    assert code == 2 and "no condition for 'a dog'" in err and "'a cat'" in err


def test_the_tokenizer_may_be_elsewhere(run, own, ming, usual):
    (own / "tokenizer.json").unlink()
    code, _, err = run("--prompt=cat", model=own)
    assert code == 2 and "has no tokenizer.json; give --tokenizer-path" in err
    assert torch.equal(encode(ditfuse.load(own, tokenizer_path=ming), PROMPTS[0]), usual[0][0])
    edit_json(own / "config.json", llm_config={**THINKER, "image_patch_token": 257})
    with pytest.raises(InputError, match="not this model's tokenizer"):
        ditfuse.load(own, tokenizer_path=ming)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt=a", "--height=40"], "nearest: 32 or 48"),
        (["--prompt=a", "--negative-prompt=blurry"], "--negative-prompt) is not supported"),
        (["--prompt=a <imagePatch>"], "contains <imagePatch>"),
        (["--prompt", "猫" * 300], "Ming reads at most 766"),
        (["--prompt=a", "--tokenizer-path=."], "has no tokenizer.json"),
        (["--prompt=a", "--save-condition-path=c.pt"], "end its name with .safetensors"),
        (["--prompt=a", "--save-condition-path=file/c.safetensors"], "is not a folder"),
        (["--condition-path=c.safetensors"], "is not a file"),
        (["--condition-path=c.safetensors", "--save-condition-path=d.safetensors"], "give one"),
    ],
    ids=range(9),
)
def test_bad_requests_are_refused_before_any_weight_is_read(run, reads, flags, message):
    Path("file").touch()
    code, _, err = run(*flags)
    assert code == 2 and message in err and not reads


@pytest.mark.parametrize(
    ("record", "rows", "message"),
    [
        (None, torch.ones(4, CONDITION_WIDTH), "holds no conditions"),
        ({"format_version": 2}, torch.ones(4, CONDITION_WIDTH), "format version 2"),
        ({"prompts": []}, torch.ones(4, CONDITION_WIDTH), "one or more prompts"),
        ({"prompts": ["a", "b"]}, torch.ones(4, CONDITION_WIDTH), "condition.1 must be fp32"),
        ({}, torch.ones(4, 7), r"another model: a condition is \[4, 7\]"),
        ({}, torch.full((4, CONDITION_WIDTH), torch.nan), "not finite"),
    ],
)
def test_bad_condition_files(usual, tmp_path, record, rows, message):
    metadata = {"ditfuse_conditions": json.dumps({"format_version": 1, "prompts": ["a"], **(record or {})})}
    save_file({"condition.0": rows}, path := tmp_path / "c.safetensors", None if record is None else metadata)
    with pytest.raises(InputError, match=message):
        usual[1].check([], condition_path=path)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("mlp/config.json", {"dit_type": "sd3"}, "dit_type is sd3"),
        ("mlp/config.json", {"use_vlm": True}, "sets use_vlm"),
        ("mlp/config.json", {"diffusion_c_input_dim": 12}, "takes 16 text channels"),
        ("byt5/byt5.json", {"byt5_config": {}}, "byt5_ckpt_path"),
        ("config.json", {"llm_config": {**THINKER, "rope_scaling": None}}, "only video_rope"),
        ("config.json", {"llm_config": {**THINKER, "n_group": 5}}, "do not fit together"),
        ("config.json", {"llm_config": {**THINKER, "num_hidden_layers": 2}}, "no place for: model.model.layers.2"),
    ],
)
def test_checkpoints_that_would_run_wrongly_are_refused(own, reads, file, changes, message):
    edit_json(own / file, **changes)
    with pytest.raises(InputError, match=message):
        ditfuse.load(own)
    assert not reads


def test_a_condition_that_is_not_finite_is_never_saved(own, tmp_path):
    stored = {name: tensor.clone() for name, tensor in load_file(own / "mlp/model.safetensors").items()}
    stored["query_tokens_dict.16x16"][9] = torch.nan
    save_file(stored, own / "mlp/model.safetensors")
    with pytest.raises(RunError, match="condition is not finite"):
        ditfuse.load(own).generate("cat", save_condition_path=tmp_path / "c.safetensors", **REQUEST)
    assert not (tmp_path / "c.safetensors").exists()
