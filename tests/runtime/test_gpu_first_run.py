"""What a GPU's first request would meet outside the kernels, with a made-up card."""

import threading
from types import SimpleNamespace

import pytest
import torch

import ditfuse
from ditfuse.errors import is_out_of_memory
from ditfuse.runtime import cuda_graph, offload
from support import libraries
from support.checkpoints import TINY_DIT, save_wan

SMALL = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2}


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    """With heads that the libraries take."""
    return save_wan(tmp_path_factory.mktemp("wan"), {**TINY_DIT, "attention_head_dim": 32})


@pytest.mark.parametrize(
    ("name", "card"), [("cudnn", "sm_90"), ("sdpa", "sm_80"), ("flash", "sm_100"), ("aiter", "gfx942")]
)
def test_a_named_library_loads_and_runs_a_model(wan, monkeypatch, name, card):
    with ditfuse.load(wan, device="cpu") as pipe:
        expected = pipe.generate("a cat", **SMALL).latents
    used = libraries.install(monkeypatch, card, libraries.EXTRAS)
    with ditfuse.load(wan, device="cpu", kernel_backend="cpu", attention_backend=name) as pipe:
        used.clear()
        latents = pipe.generate("a cat", **SMALL).latents
    assert {"cudnn": "cudnn", "sdpa": "flash", "flash": "flash 4", "aiter": "aiter, rounding mode 0"}[name] in used
    assert (latents - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "HIP error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "HIPBLAS_STATUS_ALLOC_FAILED",
        "GET was unable to find an engine to execute this computation",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "Triton Error [CUDA]: out of memory",
    ],
)
def test_every_librarys_out_of_memory_is_known(message):
    assert is_out_of_memory(RuntimeError(message))


def test_other_errors_are_not_taken_for_it():
    assert is_out_of_memory(torch.OutOfMemoryError("no room"))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))
    assert not is_out_of_memory(ValueError("the prompt is 'out of memory'"))


def test_the_prefetch_thread_selects_its_gpu_before_anything_else(monkeypatch):
    selected, device = [], torch.device("cuda", 3)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: selected.append((threading.current_thread(), device)))
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(offload, "_Slot", lambda nbytes, device: None)
    unit = type("WeightGroup", (), {"nbytes": 0})()
    streamer = offload.LayerwiseOffloader([(torch.nn.Identity(), unit)], device)
    thread, before = streamer._fetcher.submit(lambda: (threading.current_thread(), list(selected))).result()
    streamer._fetcher.shutdown()
    assert before == [(thread, device)]


def test_graphs_are_captured_on_one_stream_for_each_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: SimpleNamespace())
    cuda_graph._capture_stream.cache_clear()
    first, again, other = (cuda_graph._capture_stream(torch.device("cuda", index)) for index in (0, 0, 1))
    cuda_graph._capture_stream.cache_clear()
    assert first is again is not other
