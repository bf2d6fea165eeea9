import contextlib

import pytest
import torch

import ditfuse
from serve.harness import Gate, hosted, spawned
from support.loras import save_lora


@pytest.fixture(autouse=True)
def _one_thread_like_the_server():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def demo():
    with ditfuse.load("demo", device="cpu") as pipeline:
        yield pipeline


@pytest.fixture(scope="session")
def shelf(demo, tmp_path_factory):
    """A folder of LoRAs for the demo, and one beside it that clients must not reach."""
    folder = tmp_path_factory.mktemp("loras") / "offered"
    folder.mkdir()
    for file in (folder / "ink.safetensors", folder / "chalk.safetensors", folder.parent / "private.safetensors"):
        save_lora(demo.family.checkpoint.folder, file)
    (folder / "torn.safetensors").write_bytes(b"not a file of tensors")
    return folder


@pytest.fixture(scope="session")
def api(shelf, tmp_path_factory):
    """One real process. A test leaves it idle and with no LoRA."""
    flags = ["--webui", "--lora-dir", shelf, "--max-steps", 1000, "--max-body-mib", 2, "--webui-port", 0]
    with spawned(tmp_path_factory.mktemp("server") / "jobs", *flags, key="sesame") as api:
        yield api
        assert "Traceback" not in api.log.read_text()


@pytest.fixture
def load(tiny):
    """A tiny model of another family."""
    with contextlib.ExitStack() as pipelines:
        yield lambda name, **options: pipelines.enter_context(ditfuse.load(tiny(name), device="cpu", **options))


@pytest.fixture
def host(demo, load, tmp_path):
    """Starts a server in a thread, for the demo or a pipeline from `load`, which outlasts it."""
    with contextlib.ExitStack() as servers:
        yield lambda pipeline=demo, **options: servers.enter_context(hosted(pipeline, tmp_path / "jobs", **options))


@pytest.fixture
def gate(demo):
    demo.run = Gate(demo.run)
    yield demo.run
    demo.run.open()
    del demo.run
