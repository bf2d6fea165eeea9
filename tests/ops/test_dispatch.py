"""Which backend runs, the first-use trial, and what bad arguments are told."""

import sys
import warnings

import pytest
import torch

from ditfuse import ops
from ditfuse.errors import BackendError, DitfuseWarning, InputError
from ditfuse.ops import _native
from ditfuse.ops._backends import Backend
from ditfuse.ops._norm import NORM
from support import checks
from support.backends import GPU, HAS_TRITON
from support.checks import angles, random

X, Q, (COS, SIN) = random(2, 6, 8), random(2, 6, 4, 8), angles(6, 4)
BAD_CALLS = {
    r"x has shape \[\]; it must be \[..., C\]": lambda: ops.norm_modulate(X[0, 0, 0]),
    r"\[B, S, C\] to go with index": lambda: ops.norm_modulate(X[0], X[0], index=torch.arange(6)),
    r"scale has shape \[2, 3, 1, 8\]; .* \[2, 6, 4, 8\] with 1": lambda: ops.norm_modulate(Q, Q[:, :3, :1]),
    r"shift has shape \[2, 6, 8\]; it must be \[8\] or \[2, 8\]": lambda: ops.norm_modulate(Q, None, X),
    r"residual has shape \[2, 4, 6, 8\]": lambda: ops.gated_residual(Q.transpose(1, 2), Q),
    r"out has shape \[2, 24, 8\]; it must be \[2, 6, 4, 8\]": lambda: ops.bias_gelu(Q, out=Q.flatten(1, 2)),
    "x_norm is 'group'; it must be None or 'rms' or 'layer'": lambda: ops.gated_residual(X, X, x_norm="group"),
    r"x_weight has shape \[4\]": lambda: ops.gated_residual(X, X, x_weight=random(4)),
    "x_eps is -1": lambda: ops.gated_residual(X, X, x_norm="rms", x_eps=-1),
    "approximate is 'erf'": lambda: ops.bias_gelu(X, approximate="erf"),
    "gate is 'last'": lambda: ops.geglu(X, gate="last"),
    "with values all of x is the gate": lambda: ops.swiglu(X, values=X, gate="second"),
    r"values has shape \[1, 6, 8\]": lambda: ops.swiglu(X, values=X[:1]),
    "values is torch.float16": lambda: ops.swiglu(X, values=X.half()),
    "x is torch.int64": lambda: ops.norm_modulate(X.long()),
    "scale must be a tensor": lambda: ops.norm_modulate(X, 0.5),
    r"scale has shape \[3, 8\]": lambda: ops.norm_modulate(X, random(3, 8)),
    "shift has 4 rows, which cannot share 6 tokens": lambda: ops.norm_modulate(X, None, random(2, 4, 8)),
    "weight is on meta, but the op's input is on cpu": lambda: ops.norm_modulate(X, weight=random(8).to("meta")),
    "eps is -1": lambda: ops.norm_modulate(X, eps=-1),
    "index runs from 0 to 5, but gate has rows 0 to 1": lambda: ops.gated_residual(
        X, X, random(1, 2, 8), index=torch.arange(6)
    ),
    "index runs from -1": lambda: ops.norm_modulate(X, random(1, 9, 8), index=torch.arange(6) - 1),
    r"residual has shape \[1, 6, 8\]": lambda: ops.gated_residual(X[:1], X),
    "out is torch.float16": lambda: ops.norm_modulate(X, out=X.half()),
    r"out has shape \[1, 6, 8\]": lambda: ops.norm_modulate(X, out=X[:1]),
    "out is an expanded tensor": lambda: ops.norm_modulate(X, out=random(8).expand(X.shape)),
    "out must be a pair": lambda: ops.residual_norm_modulate(X, X, out=X),
    "the two tensors of out overlap": lambda: ops.qk_norm(Q, Q, None, None, out=(Q, Q)),
    r"q_weight has shape \[16\]; it must be \[8\].*\[32\]": lambda: ops.qk_norm(Q, Q, random(16), None),
    r"k_bias has shape \[32\]; it must be \[8\]": lambda: ops.qk_norm(Q, Q, None, random(8), k_bias=random(32)),
    "norm is 'l2'": lambda: ops.norm_rope(Q, norm="l2"),
    "start is -1": lambda: ops.rope(Q, COS, SIN, start=-1),
    "start is 1.0": lambda: ops.rope(Q, COS, SIN, start=1.0),
    "cos covers 4 tokens from start=3 on, but there are only 6": lambda: ops.rope(Q, COS[:4], SIN[:4], start=3),
    r"cos has shape \[4, 4\]; it must be \[6, R/2\]": lambda: ops.rope(Q, COS[:4], SIN[:4]),
    "R even and at most 8": lambda: ops.rope(Q, *angles(6, 7), per_channel=True),
    r"cos has shape \[1, 6, 2, 4\]": lambda: ops.rope(Q, *angles(1, 6, 2, 4)),
    "each of q's 4 heads, but k has 2": lambda: ops.qk_norm_rope(Q, Q[:, :, :2], None, None, *angles(1, 6, 4, 4)),
    "cos and sin go together": lambda: ops.qk_norm_rope(Q, Q, cos=COS),
    "R/2 at most 4": lambda: ops.rope(Q, *angles(6, 8)),
    "q has 6 tokens and k has 3": lambda: ops.qk_norm_rope(Q, Q[:, :3], cos=COS, sin=SIN),
    "k is torch.float16": lambda: ops.attention(Q, Q.half(), Q),
    "k has 3 heads, which does not divide q's 4": lambda: ops.attention(Q, Q[:, :, :3], Q[:, :, :3]),
    "each must be from 0 to 6": lambda: ops.attention(Q, Q, Q, kv_lens=torch.tensor([7, 1])),
    "block_mask has shape": lambda: ops.attention(Q, Q, Q, block_mask=torch.ones(1, 1, 2, 2, dtype=torch.bool)),
    "there is no backend 'sdpa' for this op": lambda: ops.norm_modulate(X, backend="sdpa"),
    "the cpu backend cannot run norm_modulate: .*float64": lambda: ops.norm_modulate(X.double(), backend="cpu"),
    "the cuda backend cannot run attention": lambda: ops.attention(Q, Q, Q, backend="cuda"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_named(message):
    with pytest.raises(InputError, match=message):
        BAD_CALLS[message]()


@pytest.fixture
def stand_in(monkeypatch):
    """Puts a kernel that is on trial first in line on the CPU, and returns the shapes that it gets."""

    def install(finish=lambda out: None):
        def run(call):
            seen.append(tuple(call.x.shape))
            finish(call.out.copy_(NORM.reference(call)[0]))

        seen = []
        monkeypatch.setitem(NORM.backends, "cpu", Backend(run, lambda call: None, needs_self_check=True))
        monkeypatch.setattr(NORM, "_verdicts", {})
        return seen

    return install


def test_each_variant_is_tried_once_whatever_its_length(stand_in):
    seen, tensors = stand_in(), [random(1, 50, 16), random(3, 77, 16), random(1, 50, 24)]
    state = torch.get_rng_state()
    for x in tensors:
        ops.norm_modulate(x)
    assert seen == [(2, 6, 16), (1, 50, 16), (3, 77, 16), (2, 6, 24), (1, 50, 24)]
    assert torch.equal(torch.get_rng_state(), state)


def crash(out):
    raise RuntimeError("no kernel image is available\nand more")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda out: out.mul_(1.001), "differs from the reference"),
        (lambda out: out[-1, -1, -1].fill_(torch.nan), "differs from the reference"),
        (crash, r"failed to launch \(no kernel image is available\)"),
    ],
)
def test_a_wrong_kernel_warns_once_and_never_sees_real_data(stand_in, fault, reason):
    seen = stand_in(fault)
    with pytest.warns(DitfuseWarning, match=reason) as caught:
        for _ in range(3):
            x = random(1, 50, 16)
            checks.norm_modulate(None, x, out=x)
    assert (len(caught), seen) == (1, [(2, 6, 16)])
    with pytest.raises(BackendError, match=reason):
        ops.norm_modulate(x, backend="cpu")


@pytest.mark.skipif(GPU or not HAS_TRITON, reason="needs Triton's interpreter")
def test_the_trial_catches_the_unpatched_interpreters_bf16(monkeypatch):
    from support import triton_bf16

    x = random(1, 2, 200, dtype=torch.bfloat16)
    checks.norm_modulate("triton", x)
    monkeypatch.setattr(NORM, "_verdicts", {})
    monkeypatch.setattr(NORM, "_launches", {})
    monkeypatch.setattr(triton_bf16.InterpreterBuilder, "cast_impl", triton_bf16.ORIGINALS["cast_impl"])
    with pytest.raises(BackendError, match="differs from the reference"):
        ops.norm_modulate(x, backend="triton")


@pytest.mark.parametrize("backend", ["triton", "cuda-emulated"], indirect=True)
def test_an_index_outside_its_table_gives_nan_where_it_cannot_be_checked(backend, monkeypatch):
    monkeypatch.setattr(NORM, "check_values", lambda call: None)
    x, table, index = random(1, 4, 16), random(1, 2, 16), torch.tensor([0, 2, 1, -1])
    for result in (
        ops.norm_modulate(x, None, table, index=index, backend=backend),
        ops.gated_residual(x, x, table, index=index, backend=backend),
    ):
        assert result.isnan().sum(-1).tolist() == [[0, 16, 0, 16]]


def test_argument_beats_scope_beats_environment(stand_in, monkeypatch):
    seen = stand_in()

    def ran_kernel(**options):
        seen.clear()
        ops.norm_modulate(X, **options)
        return bool(seen)

    assert ran_kernel()
    monkeypatch.setenv("DITFUSE_BACKEND", "torch")
    assert not ran_kernel()
    with ops.use_backend("cpu"):
        assert ran_kernel()
        assert not ran_kernel(backend="torch")
    assert not ran_kernel()
    monkeypatch.setenv("DITFUSE_BACKEND", "sdpa")
    assert ran_kernel()
    monkeypatch.setenv("DITFUSE_BACKEND", "fastest")
    with pytest.raises(BackendError, match="DITFUSE_BACKEND is 'fastest'"):
        ran_kernel()


def test_without_the_compiled_module_one_warning_says_what_is_slower(monkeypatch):
    monkeypatch.setitem(sys.modules, "ditfuse._cpu", None)
    monkeypatch.setattr(NORM, "_launches", {})
    _native.cpu_module.cache_clear()
    try:
        with pytest.warns(DitfuseWarning, match="plain PyTorch, several times slower"):
            checks.norm_modulate(None, X)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            checks.qk_norm_rope(None, Q, Q, random(8))
        with pytest.raises(BackendError, match="C\\+\\+ kernels"):
            ops.norm_modulate(X, backend="cpu")
    finally:
        _native.cpu_module.cache_clear()


def test_widening_a_few_heads_at_a_time(monkeypatch):
    monkeypatch.setattr("ditfuse.ops._cpu_sdpa.WIDENED_AT_ONCE", 0)
    monkeypatch.setattr("ditfuse.ops._cpu_sdpa.multiplies_natively", lambda dtype: False)
    q, (k, v) = random(2, 9, 10, 8).bfloat16(), random(2, 2, 7, 5, 8).bfloat16()
    masks = {"kv_lens": torch.tensor([7, 5]), "block_mask": torch.rand(2, 10, 3, 2) < 0.7, "block_size": 4}
    checks.attention("sdpa", q, k, v, **masks)
    checks.attention("sdpa", q, k, v, out=(q, None))
