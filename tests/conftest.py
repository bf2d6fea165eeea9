import atexit
import functools
import gc
import os
import shutil

# Before numpy and Triton load: the interpreter is many times slower with a busy BLAS pool.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("DITFUSE_BACKEND", None)
os.environ.pop("DITFUSE_CPU_ISA", None)
os.environ["DITFUSE_CACHE_DIR"] = os.devnull  # No tuning table of this machine's takes part.

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Before the models import torch's compiler, which imports Triton.

from ditfuse.bench.recording import OPS
from ditfuse.ops import _tables
from support import backends

backends.prepare_triton()
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
atexit.register(gc.unfreeze)  # At exit, Triton's bindings report whatever was never collected.


@pytest.fixture(autouse=True, scope="module")
def _older_objects_frozen():
    """Closing a pipeline collects garbage, and would take seconds to walk every library and every collected test."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    _tables.forget()  # An earlier test may have made a table, or made up a card.


@pytest.fixture(params=backends.NAMES)
def backend(request, monkeypatch):
    """Each backend in turn. Tensors that the test makes land on its device."""
    name, device = backends.select(request.param, monkeypatch)
    with torch.device(device):
        yield name


@pytest.fixture(scope="session")
def tiny_wan(tmp_path_factory):
    """A sharded checkpoint that tests must not change."""
    from support.checkpoints import save_wan

    return save_wan(tmp_path_factory.mktemp("tiny-wan"), max_shard_size="200KB")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A family's name -> its checkpoint, which tests must not change."""
    from support import families, ming, systems

    others = {"mova": systems.save_mova, "longlive": systems.save_longlive, "ming": ming.save_ming}

    @functools.cache
    def folder(name):
        with torch.random.fork_rng([]):
            return others.get(name, functools.partial(families.save, name))(tmp_path_factory.mktemp(name))

    return folder


@pytest.fixture
def tuning_folder(tmp_path, monkeypatch):
    """Where tuning tables go in this test."""
    monkeypatch.setenv("DITFUSE_CACHE_DIR", str(tmp_path / "cache"))
    for op in OPS.values():
        monkeypatch.setattr(op, "_launches", {})
    return tmp_path / "cache"


@pytest.fixture
def own_wan(tiny_wan, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(tiny_wan, tmp_path / "wan")
