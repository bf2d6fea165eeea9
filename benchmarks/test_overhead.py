"""What a call costs on top of its compiled kernel, once its layout is cached. The tensors are tiny."""

import pytest
import torch

from ditfuse import ops
from ditfuse.ops import _native
from ditfuse.ops._norm import NORM
from ditfuse.ops._rope import ROPE

CALLS, GOAL_MICROSECONDS = 500, 10


def cases():
    (x, residual), (scale, shift, gate), (q, k) = (
        torch.randn(2, 1, 4, 64),
        torch.randn(3, 1, 64),
        torch.randn(2, 1, 4, 2, 32),
    )
    (q_weight, k_weight), angles = torch.ones(2, 32), torch.randn(4, 16)
    cos, sin, q, k = angles.cos(), angles.sin(), q.clone(), k.clone()
    return {
        "norm_modulate": (NORM, lambda: ops.norm_modulate(x, scale, shift)),
        "gated_residual": (NORM, lambda: ops.gated_residual(residual, x, gate)),
        "residual_norm_modulate": (NORM, lambda: ops.residual_norm_modulate(residual, x, gate, scale, shift)),
        "qk_norm_rope": (ROPE, lambda: ops.qk_norm_rope(q, k, q_weight, k_weight, cos, sin)),
        "qk_norm_rope in place": (ROPE, lambda: ops.qk_norm_rope(q, k, q_weight, k_weight, cos, sin, out=(q, k))),
    }


def repeated(function):
    def run():
        for _ in range(CALLS):
            function()

    return run


@pytest.mark.parametrize("name", cases())
def test_python_over_the_kernel(race, benchmark, device, monkeypatch, capsys, name):
    with device:
        op, call = cases()[name]
    backend = ops.backend_order(op.name, device)[0]
    kernel, seen = op.backends[backend].run, []
    if not isinstance(kernel, _native.Compiled):
        pytest.skip("this device has no compiled kernels")
    with monkeypatch.context() as spying:
        spying.setitem(op.backends, backend, op.backends[backend]._replace(run=seen.append, needs_self_check=False))
        call()
    (made,) = seen
    launch, fields = kernel.bind(made[0].device), _native.as_fields(made)
    new = [] if "in place" in name else [out for field in op.outputs if (out := getattr(made, field)) is not None]

    def allocate_and_launch():
        for out in new:
            torch.empty_like(out)
        launch(fields)

    rivals = {"kernel": repeated(lambda: launch(fields)), "with outputs": repeated(allocate_and_launch)}
    race(repeated(call), rivals, rounds=41)
    over = {
        rival: (benchmark.stats["median"] - seconds) / CALLS * 1e6
        for rival, seconds in benchmark.extra_info["rival_seconds"].items()
    }
    with capsys.disabled():
        print(f"\n{name}: {over['kernel']:.1f} us over the kernel, {over['with outputs']:.1f} besides allocation")
    assert over["kernel"] <= GOAL_MICROSECONDS


def test_attention_over_torchs_kernel(race, benchmark, device, capsys):
    with device:
        q, k, v = torch.randn(3, 1, 4, 2, 64)

    def sdpa():
        heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(1, 2)

    torch.testing.assert_close(ops.attention(q, k, v), sdpa(), rtol=1e-4, atol=1e-4)
    race(repeated(lambda: ops.attention(q, k, v)), {"sdpa": repeated(sdpa)}, rounds=21)
    over = (benchmark.stats["median"] - benchmark.extra_info["rival_seconds"]["sdpa"]) / CALLS * 1e6
    with capsys.disabled():
        print(f"\nattention: {over:.1f} us over SDPA on the same layout")
    assert over <= GOAL_MICROSECONDS
