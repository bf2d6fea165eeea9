"""The ops as citizens of PyTorch: registration, compilation, gradients, threads and streams."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ditfuse import ops
from support import checks, formulas
from support.backends import GPU
from support.checks import angles, random

each_compiler = pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])


def block(x, table, weight, cos, sin, backend=None):
    """Every op, with outputs that are new, in place, and views of one buffer."""
    options = {"backend": backend}
    qkv = ops.norm_modulate(x, table, table, **options).repeat(1, 1, 3).unflatten(-1, (3, 2, -1))
    q, k, v = qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2]
    ops.qk_norm_rope(q, k, weight, weight, cos, sin, out=(q, k), **options)
    q, k = ops.qk_norm(q, ops.rope(k, cos, sin, **options), weight, None, **options)
    attended, lse = ops.attention(q, k, v, return_lse=True, **options)
    residual = x.clone()
    normed, _ = ops.residual_norm_modulate(residual, attended.flatten(2), table, table, out=(None, residual), **options)
    return ops.gated_residual(residual, normed, table, **options), lse


def block_inputs(tokens=6, dtype=torch.float32):
    return [random(2, tokens, 128, dtype=dtype), random(2, 128), random(64), *angles(tokens, 32)]


def test_opcheck():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "ditfuse":
                calls.append((op, tuple(a.clone() if isinstance(a, torch.Tensor) else a for a in args)))
            return op(*args, **kwargs or {})

    calls = []
    with Recorder():
        block(*block_inputs())
    assert len(calls) == 7
    for op, args in calls:
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@each_compiler
def test_compiles_whole_and_once_for_all_lengths(compiler):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=compiler)
    for tokens in (6, 9, 17):
        inputs = block_inputs(tokens)
        with torch._dynamo.config.patch(error_on_recompile=True):
            torch.testing.assert_close(compiled(*inputs), block(*inputs), rtol=0, atol=0)


@each_compiler
def test_a_compiled_out_keeps_an_offset_that_varies(compiler):
    def store(cache, x, start):
        q, k = cache[:, start : start + 2].unbind(2)
        ops.qk_norm(x, x * 2 + 1, x[0, 0, 0], x[0, 0, 0], out=(q, k))

    torch.compiler.reset()
    compiled, x = torch.compile(store, fullgraph=True, backend=compiler), random(1, 2, 3, 8)
    ours, expected = torch.zeros(1, 9, 2, 3, 8), torch.zeros(1, 9, 2, 3, 8)
    for start in (0, 3, 6):
        compiled(ours, x, start), store(expected, x, start)
        torch.testing.assert_close(ours, expected)


@each_compiler
def test_start_and_other_ranks_compile_once(compiler):
    def layer(x, table, cos, sin, start):
        q = ops.norm_rope(x, table[0], cos, sin, bias=table[1], norm="layer", per_channel=True, start=start)
        residual = x.clone()
        normed, _ = ops.residual_norm_modulate(residual, q, table, x[:, :, :1], x_norm="rms", out=(None, residual))
        return ops.geglu(normed.flatten(0, 2), gate="second", approximate="none"), residual

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler)
    for tokens, length, start in ((9, 4, 5), (11, 5, 2), (17, 6, 0)):
        inputs = random(2, tokens, 3, 16), random(2, 16), *angles(length, 16), start
        with torch._dynamo.config.patch(error_on_recompile=True):
            torch.testing.assert_close(compiled(*inputs), layer(*inputs), rtol=0, atol=0)


def test_compiles_with_masks_indices_and_gradients():
    def masked(x, table, index, kv_lens, mask):
        q = ops.norm_modulate(x, table, index=index).unflatten(-1, (2, -1))
        return ops.attention(q, q, q, causal=True, kv_lens=kv_lens, block_mask=mask, block_size=4)

    rest = random(2, 3, 16), torch.randint(3, (7,)), torch.tensor([7, 5]), torch.rand(1, 2, 2, 2) < 0.8
    compiled = torch.compile(masked, fullgraph=True, backend="aot_eager")
    for x in (random(2, 7, 16), random(2, 7, 16).requires_grad_()):
        torch.testing.assert_close(compiled(x, *rest), masked(x, *rest))


def test_gradients_equal_the_formulas(backend):
    def plain(x, table, weight, cos, sin):
        v = formulas.norm_modulate(x, table, table).unflatten(-1, (2, -1))
        q = formulas.norm_rope(v, weight, cos, sin)
        q, k = formulas.norm_rope(q, weight), formulas.norm_rope(q, None, cos, sin)
        attended, lse = formulas.attention(q, k, v)
        residual = formulas.gated_residual(x, attended.flatten(2), table)
        return formulas.gated_residual(residual, formulas.norm_modulate(residual, table), table), lse

    inputs = [t.double().requires_grad_() for t in block_inputs()]
    ours, theirs = (
        torch.autograd.grad(out.square().sum() + lse.sum(), inputs)
        for out, lse in (block(*inputs, backend), plain(*inputs))
    )
    torch.testing.assert_close(ours, theirs)


def test_rows_without_keys_have_finite_gradients():
    q = random(1, 3, 1, 8).requires_grad_()
    ops.attention(q, q, q, causal=True, kv_lens=torch.tensor([1])).sum().backward()
    assert q.grad.isfinite().all() and q.grad.any()


def test_autograd_notices_an_overwritten_input():
    x, weight = random(1, 2, 8), random(8).requires_grad_()
    loss = (x * weight).sum()
    ops.norm_modulate(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode_meta_tensors_and_float64():
    with torch.inference_mode():
        checks.norm_modulate(None, random(1, 2, 8))
    assert block(*(t.to("meta") for t in block_inputs()))[0].shape == (2, 6, 128)
    x = random(1, 2, 8).double()
    torch.testing.assert_close(ops.norm_modulate(x), formulas.norm_modulate(x), rtol=1e-13, atol=1e-13)


def test_results_do_not_depend_on_threads():
    x, table, weight, cos, sin = random(3, 401, 256), random(3, 256), random(256), *angles(401, 32)

    def run(_=None):
        normed = ops.residual_norm_modulate(x, x, table, table)[0].unflatten(-1, (4, 64))
        return torch.cat(ops.qk_norm_rope(normed, normed, weight, weight, cos, sin))

    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = run()
        torch.set_num_threads(5)
        with ThreadPoolExecutor(3) as pool:
            assert all(torch.equal(result, expected) for result in pool.map(run, range(6)))
    finally:
        torch.set_num_threads(before)


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


def test_importing_ops_loads_nothing_heavy():
    heavy = "{'triton', 'diffusers', 'transformers', 'PIL', 'av', 'torch._dynamo'}"
    code = f"import sys, torch; old = set(sys.modules); import ditfuse.ops; print({heavy} & (set(sys.modules) - old))"
    assert run_python(code).strip() == "set()"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_cpu_attention_never_holds_the_whole_score_matrix():
    code = """
import re, torch
from ditfuse import ops
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
q, before = torch.randn(1, 16384, 1, 8), peak()
for options in ({}, {"causal": True, "key_bias": torch.randn(1, 16384)}):
    ops.attention(q, q, q, return_lse=True, **options)
print(peak() - before)
"""
    score_matrix_kib = 16384**2 * 4 // 1024
    assert int(run_python(code)) < score_matrix_kib / 3


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_side_streams_and_graph_replay(backend):
    inputs = block_inputs(300, torch.bfloat16)
    if not inputs[0].is_cuda:
        pytest.skip("not a GPU backend")
    expected, side = block(*inputs, backend), torch.cuda.Stream()
    late = torch.zeros_like(inputs[0])
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)  # A kernel on any other stream would run first, and see zeros.
        on_side = block(late.copy_(inputs[0]), *inputs[1:], backend)
    side.synchronize()
    torch.testing.assert_close(on_side, expected, rtol=0, atol=0)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = block(*inputs, backend)
    inputs[0].normal_()
    graph.replay()
    torch.testing.assert_close(replayed, block(*inputs, backend), rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device(backend):
    inputs = block_inputs(dtype=torch.bfloat16)
    if not inputs[0].is_cuda:
        pytest.skip("not a GPU backend")
    elsewhere = block(*(t.to("cuda:1") for t in inputs), backend)
    torch.testing.assert_close(elsewhere, block(*inputs, backend), check_device=False)
