import functools
import shutil
from typing import Any, NamedTuple

import pytest
import torch

import ditfuse
from ditfuse.options import engine_options
from ditfuse.pipelines import open_pipeline
from ditfuse.pipelines.adapter import networks
from support import foreign


class Saved(NamedTuple):
    plain: Any  # the pipeline that was saved, which tests must not change
    folder: Any


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            plain = foreign.MAKERS[name]()
        folder = tmp_path_factory.mktemp(name)
        plain.save_pretrained(str(folder))
        return Saved(plain, folder)

    return save


@pytest.fixture(scope="session")
def opened(saved):
    """A pipeline that has not touched its weights."""
    return functools.cache(lambda name: open_pipeline(saved(name).folder, engine_options(EXACT)))


EXACT = {"backend": "diffusers", "device": "cpu", "dit_precision": "fp32"}


@pytest.fixture(scope="session")
def sd3(saved):
    """Patched, and shared, since tracing takes seconds. A test leaves it with no LoRA."""
    with ditfuse.load(saved("sd3").folder, **EXACT) as pipeline:
        yield pipeline


@pytest.fixture
def load():
    return lambda folder, **options: ditfuse.load(folder, **EXACT | options)


@pytest.fixture
def unpatched(monkeypatch):
    """For tests of what is passed to diffusers, which need not wait for tracing."""
    monkeypatch.setattr(networks, "patch", lambda *_: None)


@pytest.fixture
def own_sd3(saved, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(saved("sd3").folder, tmp_path / "sd3")
