import os

# Before numpy and Triton load: the interpreter is many times slower with a busy BLAS pool.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["HF_HUB_OFFLINE"] = "1"
for variable in ("DITFUSE_BACKEND", "DITFUSE_CPU_ISA"):
    os.environ.pop(variable, None)

import pytest
import torch
from hypothesis import HealthCheck, settings

from support import backends

backends.prepare_triton()
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=backends.NAMES)
def backend(request, monkeypatch):
    """Each backend in turn. Tensors that the test makes land on its device."""
    name, device = backends.select(request.param, monkeypatch)
    with torch.device(device):
        yield name
