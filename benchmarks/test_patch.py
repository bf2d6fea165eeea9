"""A patched diffusers block at each family's real width, against the same block eager and under torch.compile."""

import copy
import itertools
import time

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import ditfuse
from blocks import BLOCKS


def contenders(name, device, dtype, tokens, matrices=True):
    """Calls of the eager, the compiled and the patched block, which share their weights and inputs."""
    make, make_arguments = BLOCKS[name]
    with torch.device("meta"):
        eager = make().eval()
    with device:
        for module in eager.modules():
            for key, old in module.named_parameters(recurse=False):
                if old.ndim != 2:
                    values = torch.randn(old.shape, dtype=dtype) * 0.2 + ("weight" in key)
                elif matrices:
                    values = torch.empty(old.shape, dtype=dtype).uniform_(-0.02, 0.02)
                else:
                    values = torch.zeros(1, dtype=dtype).expand(old.shape)
                setattr(module, key, torch.nn.Parameter(values))
        arguments = make_arguments(lambda *shape: torch.randn(shape, dtype=dtype), tokens, tokens // 8)
    patched = copy.deepcopy(eager, {id(parameter): parameter for parameter in eager.parameters()})
    assert not ditfuse.patch(patched).skipped
    torch.compiler.reset()
    return [lambda block=block: block(*arguments) for block in (eager, torch.compile(eager, fullgraph=True), patched)]


def distance(result, expected):
    result, expected = (torch.cat([t.flatten().float() for t in tree_leaves(tree)]) for tree in (result, expected))
    return (result - expected).norm() / expected.norm()


class Prepared:
    """Results of matrix products and attention that are ready before the clock starts."""

    def __init__(self):
        self.buffers, self.used = [], 0

    def take(self, like, width):
        if self.used == len(self.buffers):
            self.buffers.append(self.filled(like.new_empty(*like.shape[:-1], width)))
        self.used += 1
        return self.buffers[self.used - 1].detach()

    def refill(self):
        self.used = 0
        for buffer in self.buffers:
            self.filled(buffer)

    @staticmethod
    def filled(buffer):
        return buffer.copy_(torch.arange(buffer.shape[-1], device=buffer.device).sin())


PREPARED = Prepared()


@torch.library.custom_op("benchmark::prepared", mutates_args=(), tags=[torch.Tag.flexible_layout])
def prepared(inputs: list[torch.Tensor], width: int) -> torch.Tensor:
    """Opaque to the compiler, which therefore still computes every input."""
    return PREPARED.take(inputs[0], width)


@prepared.register_fake
def _(inputs, width):
    return inputs[0].new_empty(*inputs[0].shape[:-1], width)


def prepared_attention(query, key, value, **options):
    return prepared([t.transpose(1, 2) for t in (query, key, value)], value.shape[-1]).transpose(1, 2)


def without_products(monkeypatch):
    monkeypatch.setattr(F, "linear", lambda x, weight, bias=None: prepared([x], weight.shape[0]))
    monkeypatch.setattr(F, "scaled_dot_product_attention", prepared_attention)
    monkeypatch.setattr(PREPARED, "buffers", [])


@torch.library.custom_op("benchmark::allocated", mutates_args=(), tags=[torch.Tag.flexible_layout])
def allocated(x: torch.Tensor, width: int) -> torch.Tensor:
    return x.new_ones(*x.shape[:-1], width)


allocated.register_fake(lambda x, width: x.new_empty(*x.shape[:-1], width))


def allocating_linear(x, weight, bias=None):
    """Allocates its result, as a real product does, and skips the arithmetic."""
    return allocated(x, weight.shape[0])


@pytest.mark.parametrize("name", BLOCKS)
def test_all_but_products_and_attention(race, device, monkeypatch, name):
    eager, compiled, patched = contenders(name, device, torch.bfloat16, 4096, matrices=False)
    without_products(monkeypatch)
    result, ratios = race(patched, {"(set-up)": PREPARED.refill, "eager": eager, "compile": compiled}, rounds=7)
    result = [t.clone() for t in tree_leaves(result)]
    PREPARED.refill()
    with torch.no_grad():
        assert distance(result, eager()) < 1e-2
    assert ratios["eager"] >= 3
    assert ratios["compile"] >= 1


@pytest.mark.parametrize("name", BLOCKS)
def test_whole_block(race, device, name):
    # Most CPUs multiply bf16 so slowly that nothing else would show.
    dtype, tokens = (torch.float32, 256) if device.type == "cpu" else (torch.bfloat16, 4096)
    eager, compiled, patched = contenders(name, device, dtype, tokens)
    # Products take nearly all the time, so the shortest block needs many rounds to show through the noise.
    result, ratios = race(patched, {"eager": eager, "compile": compiled}, rounds=41 if name == "wan-1.3b" else 5)
    with torch.no_grad():
        assert distance(result, eager()) < (1e-5 if dtype == torch.float32 else 2e-2)
    assert ratios["eager"] >= 1


@torch.no_grad()
def peak_bytes(call, device):
    """The most that torch's allocator held during the call, beyond what it held before."""
    call()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("name", BLOCKS)
def test_peak_memory(device, monkeypatch, report, name, dtype):
    eager, compiled, patched = contenders(name, device, dtype, 1024, matrices=False)
    monkeypatch.setattr(F, "linear", allocating_linear)
    theirs, ours = peak_bytes(eager, device), peak_bytes(patched, device)
    line = f"ours {ours / 2**20:.0f} MiB, eager {theirs / 2**20:.0f} MiB ({ours / theirs:.2f})"
    if dtype == torch.bfloat16:
        line += f", compile {peak_bytes(compiled, device) / 2**20:.0f} MiB"
    report(line)
    assert ours < theirs


@pytest.mark.parametrize("name", BLOCKS)
@torch.no_grad()
def test_first_call(device, report, name):
    """With products and attention, which the comparison treats in its own way."""
    _, _, patched = contenders(name, device, torch.float32, 384)
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        tree_leaves(patched())[0].cpu()
        seconds.append(time.perf_counter() - started)
    report(f"{seconds[0] - seconds[1]:.1f} s more than the second")
    assert seconds[0] - seconds[1] < 10
