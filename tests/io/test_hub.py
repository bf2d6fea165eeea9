"""The real huggingface_hub client, against a Hub on loopback."""

import json
import os
import shutil
import types
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, file_download, utils
from safetensors.torch import load_file, save_file

import ditfuse
from ditfuse import InputError
from ditfuse.cli import main
from ditfuse.errors import RunError
from ditfuse.io.checkpoint import Checkpoint, single_file
from ditfuse.options import EngineOptions
from ditfuse.pipelines import open_pipeline
from support import ming
from support.families import EDIT, picture
from support.hub import MEMBER, STRANGER, as_variant, serving

REQUEST = {"height": 32, "width": 32, "num_frames": 1, "num_inference_steps": 1}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in REQUEST.items()]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setattr(file_download, "time", types.SimpleNamespace(sleep=lambda seconds: None))
    with serving(tmp_path / "hf", monkeypatch) as served:
        yield served


@pytest.fixture(scope="module")
def expected(tiny_wan):
    return latents(tiny_wan)


def latents(model, request=REQUEST, **options):
    return ditfuse.load(model, **options).generate("cat", **request).latents


def command(capfd, *flags):
    capfd.readouterr()
    code = main(["generate", "--prompt=cat", "--no-save-output", *FLAGS, *flags])
    return code, capfd.readouterr().err


def go_offline(hub, monkeypatch, how):
    if how == "HF_HUB_OFFLINE":
        monkeypatch.setattr(constants, how, True)
    else:
        hub.outage = how
    hub.requests.clear()


def joined(folder, file):
    save_file({key: t for shard in folder.glob("*.safetensors") for key, t in load_file(shard).items()}, file)
    return file


def test_configs_come_first_and_only_what_is_needed_from_one_commit(hub, own_wan, expected):
    needed = {path.relative_to(own_wan).as_posix() for path in own_wan.rglob("*.*")}
    for extra in ("README.md", "demo.mp4", "transformer/model.bin", "vae/diffusion_pytorch_model.fp16.safetensors"):
        (own_wan / extra).write_text("unwanted")
    hub.publish("someone/wan", {"model_index.json": b"{}"})
    hub.publish("someone/wan", own_wan, ref="v1")
    pipeline = open_pipeline("someone/wan", EngineOptions(revision="v1"))
    pipeline.check(["cat"])
    assert not [path for path in hub.fetched if "safetensors" in path]
    hub.publish("someone/wan", {}, ref="v1")
    pipeline.prepare()
    output = pipeline.generate("cat", **REQUEST)
    assert hub.fetched == needed
    assert torch.equal(output.latents, expected) and output.settings["model_path"] == "someone/wan"


@pytest.mark.parametrize(
    ("access", "token", "words"),
    [
        ("gated", None, ["is gated (401", "Please log in", "ask for access at {url}/someone/wan"]),
        ("gated", STRANGER, ["is gated (403", "not in the authorized list", "ask for access at {url}/someone/wan"]),
        ("gated", "hf_expired", ["401", "Invalid credentials"]),
        ("private", None, ["401", "Invalid username or password", "check the spelling"]),
        (None, None, ["401", "Invalid username or password", "check the spelling"]),
        (None, STRANGER, ["no such repository (404", "check the spelling"]),
    ],
)
def test_a_refusal_gives_the_hubs_reason_and_how_to_log_in(hub, tiny_wan, monkeypatch, capfd, access, token, words):
    if access:
        hub.publish("someone/wan", tiny_wan, access)
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    code, err = command(capfd, "--model-path=someone/wan", "--log-level=error")
    assert (code, err.count("\n")) == (2, 1)
    with pytest.raises(InputError) as refused:
        single_file(f"someone/wan/vae/{next(tiny_wan.glob('vae/*.safetensors')).name}")
    for message in (err, str(refused.value)):
        assert all(word.format(url=hub.url) in message for word in (*words, "`hf auth login`", "HF_TOKEN")), message
        assert str(token) not in message


@pytest.mark.parametrize("access", ["gated", "private"])
def test_logging_in_opens_it(hub, access):
    hub.publish("someone/lora", {"a.safetensors": b"weights"}, access)
    with pytest.raises(InputError):
        single_file("someone/lora")
    Path(constants.HF_TOKEN_PATH).parent.mkdir(exist_ok=True)
    Path(constants.HF_TOKEN_PATH).write_text(MEMBER)
    assert single_file("someone/lora").read_bytes() == b"weights"


def test_what_a_repository_lacks_is_named(hub, own_wan):
    shutil.rmtree(own_wan / "vae")
    hub.publish("someone/wan", own_wan)
    hub.publish("someone/two", {"a.gguf": b"a", "b.gguf": b"b", "notes.txt": b"c"})
    Path("models").mkdir()
    failures = {
        "someone/wan on the Hub has no vae/config.json": lambda: ditfuse.load("someone/wan"),
        "no branch, tag or commit named v9": lambda: ditfuse.load("someone/wan", revision="v9"),
        "someone/wan on the Hub has no folder transfomer": lambda: Checkpoint("someone/wan/transfomer"),
        "someone/two is not a pipeline": lambda: ditfuse.load("someone/two"),
        "someone/two on the Hub has no weights at c.gguf": lambda: single_file("someone/two/c.gguf"),
        "has 2 files of weights; name one: a.gguf, b.gguf": lambda: single_file("someone/two"),
        "not in a supported format": lambda: single_file("someone/two/notes.txt"),
        "it is not a Hub id": lambda: ditfuse.load("someone/a--b"),
        "models/wan/vae does not exist": lambda: Checkpoint("models/wan/vae"),
        "two/../a.gguf does not exist": lambda: single_file("someone/two/../a.gguf"),
    }
    for message, fail in failures.items():
        with pytest.raises(InputError, match=message):
            fail()
    assert not [path for path in hub.fetched if path.endswith((".gguf", ".safetensors", ".txt"))]


OUTAGES = {"HF_HUB_OFFLINE": "while HF_HUB_OFFLINE is set", "hang up": "cannot be reached", 500: "500.*working hard"}


@pytest.mark.parametrize("how", OUTAGES)
def test_offline_the_cache_serves_what_it_has(hub, tiny_wan, expected, monkeypatch, how):
    hub.publish("someone/wan", tiny_wan)
    hub.publish("someone/half", tiny_wan)
    hub.publish("someone/lora", {"style.safetensors": b"style", "adapter_config.json": b"{}"})
    ditfuse.load("someone/wan")
    open_pipeline("someone/half", EngineOptions())
    lora = single_file("someone/lora")
    go_offline(hub, monkeypatch, how)
    assert torch.equal(latents("someone/wan"), expected)
    assert len(hub.requests) == (how != "HF_HUB_OFFLINE")
    assert single_file("someone/lora") == single_file("someone/lora/style.safetensors") == lora
    for name in ("someone/half", "someone/absent"):
        with pytest.raises(InputError, match=f"{name} .*{OUTAGES[how]}"):
            ditfuse.load(name)


def test_offline_a_cache_that_another_program_filled(hub, tiny_wan, expected, monkeypatch):
    repo = Path(constants.HF_HUB_CACHE, "models--someone--wan")
    shutil.copytree(tiny_wan, repo / "snapshots" / ("a" * 40))
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("a" * 40)
    go_offline(hub, monkeypatch, "HF_HUB_OFFLINE")
    assert torch.equal(latents("someone/wan"), expected)


def test_offline_a_lora_never_goes_without_its_config(hub, monkeypatch):
    hub.publish("someone/lora", {"style.safetensors": b"style", "adapter_config.json": b"{}"})
    single_file("someone/lora").with_name("adapter_config.json").unlink()
    go_offline(hub, monkeypatch, "HF_HUB_OFFLINE")
    with pytest.raises(InputError, match=r"has no adapter_config\.json"):
        single_file("someone/lora")


def test_progress_is_shown_only_for_a_download_at_log_level_info(hub, tiny_wan, capfd):
    for name in ("someone/wan", "someone/quiet"):
        hub.publish(name, tiny_wan)
    hub.cuts["model_index.json"] = [3]
    before = dict(os.environ), utils.logging.get_verbosity()
    assert command(capfd, "--model-path=someone/quiet", "--log-level=error") == (0, "")
    assert (dict(os.environ), utils.logging.get_verbosity()) == before
    assert "Fetching" in command(capfd, "--model-path=someone/wan")[1]
    hub.downloads.clear()
    assert command(capfd, "--model-path=someone/wan", "--log-level=error") == (0, "")
    ditfuse.load("someone/wan")
    assert capfd.readouterr().err == "" and not hub.downloads


def test_a_transfer_that_is_cut_off_goes_on_from_where_it_was(hub):
    written = constants.DOWNLOAD_CHUNK_SIZE  # The client keeps only whole chunks.
    data = torch.randint(256, [written + 5000], dtype=torch.uint8).numpy().tobytes()
    hub.publish("someone/big", {"big.gguf": data})
    hub.cuts["big.gguf"] = [written + 100]
    assert single_file("someone/big").read_bytes() == data
    assert hub.downloads == [("big.gguf", 0), ("big.gguf", written)]


def test_a_download_that_fails_is_finished_by_the_next_run(hub, tiny_wan, expected, capfd):
    hub.publish("someone/wan", tiny_wan)
    first, *_, last = (f"transformer/{file.name}" for file in sorted(tiny_wan.glob("transformer/*.safetensors")))
    hub.cuts[last] = [100] * 50
    code, err = command(capfd, "--model-path=someone/wan", "--log-level=error")
    assert (code, err.count("\n")) == (1, 1) and "download of someone/wan failed" in err and "run it again" in err
    with pytest.raises(RunError):
        ditfuse.load("someone/wan")
    hub.cuts.clear()
    finished = hub.fetched - {last}
    hub.downloads.clear()
    assert torch.equal(latents("someone/wan"), expected)
    assert first in finished and last in hub.fetched and not finished & hub.fetched


@pytest.mark.parametrize(
    ("source", "folder"),
    [
        ("someone/one", None),
        ("someone/one/v2 [new]", None),
        ("someone/one/v2 [new]/dit.safetensors", None),
        ("someone/wan", "transformer/"),
        ("someone/wan/transformer", "transformer/"),
        ("someone/wan/transformer/", "transformer/"),
        ("someone/bare", ""),
    ],
)
def test_each_way_to_name_a_transformer(hub, tiny_wan, own_wan, expected, monkeypatch, source, folder):
    hub.publish("someone/wan", tiny_wan)
    hub.publish("someone/bare", tiny_wan / "transformer")
    file = joined(tiny_wan / "transformer", own_wan / "dit")
    hub.publish("someone/one", {"v2 [new]/dit.safetensors": file.read_bytes(), "config.json": b"{}"})
    shards = list(own_wan.glob("transformer/*.safetensors"))
    for shard in shards:
        shard.unlink()
    assert torch.equal(latents(own_wan, transformer_path=source), expected)
    weights = {"v2 [new]/dit.safetensors"} if folder is None else {folder + shard.name for shard in shards}
    assert {path for path in hub.fetched if path.endswith(".safetensors")} == weights
    go_offline(hub, monkeypatch, "HF_HUB_OFFLINE")
    assert torch.equal(latents(own_wan, transformer_path=source), expected)


@pytest.mark.parametrize(
    ("source", "alpha"),
    [("a/lora", 1), ("a/lora/adapter_model.safetensors", 1), ("a/lora/old", 2), ("a/lora/old/last.safetensors", 2)],
)
def test_a_lora_comes_with_the_config_beside_it(hub, source, alpha):
    files = {"adapter_model.safetensors": b"1", "old/last.safetensors": b"2", "old/optimizer.pt": b"3"}
    configs = {"adapter_config.json": b'{"lora_alpha": 1}', "old/adapter_config.json": b'{"lora_alpha": 2}'}
    hub.publish("a/lora", files | configs)
    file = single_file(source)
    assert (
        int(file.read_bytes()) == json.loads(file.with_name("adapter_config.json").read_text())["lora_alpha"] == alpha
    )
    assert len(hub.fetched) == 2


def test_of_several_variants_one_is_fetched(hub, tiny_wan, own_wan, expected):
    as_variant(own_wan, "bf16")
    for file in list(own_wan.rglob("*bf16*")):
        file.with_name(file.name.replace("bf16", "fp16")).write_text("unwanted")
    hub.publish("someone/wan", own_wan)
    with pytest.warns(ditfuse.errors.DitfuseWarning, match="the bf16 weights of someone/wan/.* not the fp16 ones"):
        assert torch.equal(latents("someone/wan"), expected)
    assert not [path for path in hub.fetched if "fp16" in path]


@pytest.mark.parametrize(
    ("family", "networks"),
    [
        ("flux.1-dev", {"transformer", "vae", "text_encoder", "text_encoder_2"}),
        ("wan2.1-i2v", {"transformer", "vae", "text_encoder", "image_encoder"}),
    ],
)
def test_with_a_file_for_every_network_only_configs_and_tokenizers_are_fetched(hub, tiny, family, networks):
    folder = tiny(family)
    hub.publish("someone/model", folder)
    files = {f"{name}_path": joined(folder / name, f"{name}.safetensors") for name in networks}
    request = {**REQUEST, "image_path": picture()} if "image_encoder" in networks else REQUEST
    assert torch.equal(latents("someone/model", request, **files), latents(folder, request))
    assert all(
        path.endswith("config.json") or path.startswith("tokenizer") for path in hub.fetched - {"model_index.json"}
    )


def test_an_editor_fetches_its_processor(hub, tiny):
    folder = tiny("qwen-image-edit-2511")
    hub.publish("someone/editor", folder)
    assert torch.equal(latents("someone/editor", EDIT), latents(folder, EDIT))
    assert {"processor/preprocessor_config.json", "processor/tokenizer.json"} <= hub.fetched


def test_with_a_supplied_condition_ming_fetches_no_encoder(hub, tiny, tmp_path, monkeypatch):
    hub.publish("a/ming", tiny("ming"))
    first = ditfuse.load("a/ming").generate("a cat", save_condition_path="c.safetensors", **ming.REQUEST)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    hub.downloads.clear()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in ming.REQUEST.items()]
    flags += ["--condition-path=c.safetensors", "--output-file-path=b.safetensors"]
    assert main(["generate", "--model-path=a/ming", *flags]) == 0
    assert torch.equal(load_file("b.safetensors")["latents"], first.latents)
    weights = [path for path in hub.fetched if path.endswith((".safetensors", ".pt"))]
    assert {path.partition("/")[0] for path in weights} == {"transformer", "vae"}
