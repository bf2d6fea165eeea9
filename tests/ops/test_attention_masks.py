"""`mask=`, queries with no keys, and what attention keeps for its backward pass."""

import math

import pytest
import torch

from ditfuse import ops
from ditfuse.errors import BackendError, InputError
from ditfuse.ops import _int8_attention, _masks
from support import checks, formulas
from support.backends import ATTENTION_NAMES, NAMES, VNNI_NAMES

SHAPES = [(), (7,), (5, 7), (5, 1), (4, 1, 7), (2, 1, 1, 7), (2, 1, 5, 7), (1, 4, 5, 7), (2, 4, 5, 7)]
takers = pytest.mark.parametrize("backend", ["torch", "sdpa", "sdpa-stand-in"], indirect=True)


def qkv(queries=5, keys=7, width=8, dtype=torch.float32):
    return torch.randn(2, queries, 4, width).to(dtype), *torch.randn(2, 2, keys, 2, width).to(dtype)


def draw_mask(shape, kind):
    allowed = torch.rand(shape) < 0.6
    return allowed if kind == "bool" else torch.randn(shape).masked_fill(~allowed, -math.inf)


def by_the_formula(q, k, v, mask=None, scale=None, key_bias=None, **masks):
    """The output and the log-sum-exp, in float64."""
    bias = formulas.attention_bias(q, k, **masks) + (0 if key_bias is None else key_bias[:, None, None])
    if mask is not None:
        bias = torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask
    k, v = (t.double().repeat_interleave(q.shape[2] // t.shape[2], 2) for t in (k, v))
    logits = torch.einsum("bihd,bjhd->bhij", q.double(), k) * (q.shape[3] ** -0.5 if scale is None else scale)
    weights = logits.exp() * bias.exp()
    totals = weights.sum(-1, keepdim=True)
    return torch.einsum("bhij,bjhd->bihd", weights / totals.where(totals > 0, 1), v), totals[..., 0].log()


def check(backend, q, k, v, out=None, **options):
    expected = by_the_formula(q, k, v, **options)
    results = ops.attention(q, k, v, **options, return_lse=True, backend=backend, out=out)
    tolerance = max(2 * torch.finfo(q.dtype).eps, 1e-5)
    assert results[0].dtype == q.dtype
    torch.testing.assert_close(results, expected, rtol=tolerance, atol=tolerance, check_dtype=False)
    return results


@takers
@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_masks_of_every_shape_alone_and_with_the_others(backend, kind, monkeypatch):
    others = {"causal": True, "kv_lens": torch.tensor([6, 3]), "key_bias": torch.randn(2, 7), "scale": 0.5}
    for shape in SHAPES:
        for options in ({}, others):
            check(backend, *qkv(), mask=draw_mask(shape, kind), **options)
    monkeypatch.setattr(_masks, "SCORES_PER_SLICE", 40)
    for shape in SHAPES:
        check(backend, *qkv(), mask=draw_mask(shape, kind), **others)


@takers
def test_an_additive_mask_is_not_rounded_to_qs_dtype(backend):
    check(backend, *qkv(dtype=torch.bfloat16), mask=torch.randn(5, 7) + 100)
    bias, mask = torch.randn(1, 7).bfloat16(), (torch.randn(5, 7) + 100).bfloat16()
    for part in (mask, mask[:1]):
        check(backend, *qkv(dtype=torch.bfloat16), mask=part, key_bias=bias)


@pytest.mark.parametrize("backend", ATTENTION_NAMES, indirect=True)
def test_a_mask_of_keys_runs_on_every_backend(backend):
    for kind in ("bool", "additive"):
        mask = draw_mask((2, 1, 1, 7), kind).expand(2, 4, 5, 7)
        check(backend, *qkv(width=64, dtype=torch.float16), mask=mask, block_mask=torch.ones(1, 1, 1, 1).bool())


def test_a_mask_with_out_precision_and_the_compiler():
    (q, k, v), mask = qkv(), draw_mask((5, 7), "additive")
    for _ in range(2):  # The second launch is cached.
        out = q.clone(), torch.empty(2, 4, 5)
        assert all(map(torch.Tensor.is_set_to, check(None, out[0], k, v, out, mask=mask), out))
    rounded = ops.attention(q, k, v, key_bias=mask[:1], precision="int8")
    assert torch.equal(ops.attention(q, k, v, mask=mask[0], precision="int8"), rounded)
    compiled = torch.compile(ops.attention, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, k, v, mask=mask), ops.attention(q, k, v, mask=mask))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": torch.ones(2, 7)}, InputError, r"mask has shape \[2, 7\].*\[2, 4, 5, 7\]"),
        ({"mask": torch.ones(7).expand(3, 5, 7)}, InputError, "mask has shape"),
        ({"mask": torch.ones(1, 1, 1, 1, 7)}, InputError, "mask has shape"),
        ({"mask": torch.ones(7).long()}, InputError, "mask is torch.int64"),
        ({"mask": torch.ones(7, device="meta")}, InputError, "mask is on meta"),
        ({"mask": [True]}, InputError, "mask must be a tensor"),
        ({"precision": "int8"}, InputError, "precision='int8' cannot go with a mask that differs"),
        ({"block_mask": torch.ones(1, 1, 1, 1).bool()}, InputError, "cannot go with block_mask"),
        ({"backend": "cpu"}, BackendError, "only sdpa and torch take a mask that differs"),
        ({"kv_lens": torch.tensor([8, 0])}, InputError, "each must be from 0 to 7"),
    ],
)
def test_what_cannot_go_with_a_mask_is_named(options, error, message):
    with pytest.raises(error, match=message):
        ops.attention(*qkv(), **{"mask": torch.ones(5, 7), **options})


def check_keyless(backend, **options):
    q, k, v = (t[:1, :, :1] for t in qkv(9, 4, 64, torch.float16))
    v[:, 1, :, ::2], v[:, 2, :, 1::2] = math.inf, math.nan
    hidden = torch.full((1, 4), -math.inf)
    for masks, rows, keys in (
        ({"causal": True}, 5, k),
        ({"causal": True}, 5, k * math.inf),
        ({"key_bias": hidden}, 9, k),
    ):
        out, lse = ops.attention(q, keys, v, **masks, **options, return_lse=True, backend=backend)
        assert not out[:, :rows].any() and (lse[..., :rows] == -math.inf).all()
        assert not out[:, 7:].isfinite().any() or rows == 9, "a query that sees them must show them"


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("backend", ATTENTION_NAMES, indirect=True)
def test_a_query_with_no_keys_gives_zeros_whatever_the_values(backend):
    check_keyless(backend)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("backend", [n for n in (*NAMES, *VNNI_NAMES) if not n.startswith("hip")], indirect=True)
def test_so_it_does_in_8_bits(backend, monkeypatch):
    check_keyless(backend, precision="int8-qk")
    monkeypatch.setattr(_int8_attention, "takes_fp8_values", lambda call, device: backend != "cpu")
    check_keyless(backend, precision="int8")


@takers
@pytest.mark.parametrize("gradient", [False, True])
def test_so_it_does_under_a_mask(backend, gradient):
    q, k, v = qkv()
    v[:, 0] = math.inf
    mask = torch.ones(5, 7).bool().tril(-2)
    assert not ops.attention(q.requires_grad_(gradient), k, v, mask=mask, backend=backend)[:, :2].any()


def training_options(length):
    blocks = -(-length // 4)
    return {
        "dense": {},
        "causal": {"causal": True},
        "causal, with a negative scale": {"causal": True, "scale": -0.5},
        "keys": {"kv_lens": torch.tensor([length - 1, 0]), "key_bias": torch.randn(2, length)},
        "causal keys": {"kv_lens": torch.tensor([length, 2]), "causal": True},
        "blocks": {"block_mask": torch.rand(1, 4, blocks, blocks) < 0.7, "block_size": 4},
        "mask": {"mask": draw_mask((length, length), "bool")},
        "a bias that is trained": {"key_bias": torch.randn(1, length).requires_grad_()},
        "a mask that is trained": {"mask": torch.randn(length).expand(length, length).requires_grad_()},
    }


TRAINING = [(name, {}) for name in training_options(1)]
TRAINING += [("causal", extra) for extra in ({"return_lse": True}, {"backend": "torch"}, {"precision": "int8"})]


@pytest.mark.parametrize(("name", "extra"), TRAINING, ids=str)
def test_nothing_kept_for_the_backward_pass_is_square(name, extra):
    tensors, options = [t.requires_grad_() for t in qkv(512, 512)], training_options(512)[name]
    kept = checks.bytes_kept_for_gradients(ops.attention, *tensors, **options, **extra)
    # The output, and k and v for each head. One head's scores would be 16 times q.
    assert 0 < kept <= 3.5 * tensors[0].nbytes


@pytest.mark.parametrize(("name", "extra"), TRAINING, ids=str)
def test_first_and_second_derivatives(name, extra, monkeypatch):
    monkeypatch.setattr(_masks, "SCORES_PER_SLICE", 40)
    (q, k, _), options = (t.requires_grad_() for t in qkv(6, 6)), training_options(6)[name]
    inputs = [q, k, *(t for t in options.values() if getattr(t, "requires_grad", False))]

    def derivatives(results):
        out, *lse = results if isinstance(results, tuple) else [results]
        loss = out.mul_(2).sin().sum() + (lse[0].cos().sum() if "return_lse" in extra else 0)
        first = torch.autograd.grad(loss, inputs, retain_graph=True)
        recorded = torch.autograd.grad(loss, inputs, create_graph=True)
        return first, recorded, torch.autograd.grad(sum(t.square().sum() for t in recorded), inputs)

    expected = derivatives(by_the_formula(q, k, k, **options))
    torch.testing.assert_close(derivatives(ops.attention(q, k, k, **options, **extra)), expected, rtol=1e-3, atol=3e-4)


def test_16_bit_gradients_are_as_near_as_sdpas():
    tensors = [t.requires_grad_() for t in qkv(70, 70, 64, torch.bfloat16)]
    results = ops.attention(*tensors), formulas.attention(*tensors)[0], by_the_formula(*tensors)[0]
    weights = checks.random(*results[0].shape, dtype=torch.bfloat16)
    for ours, sdpas, exact in zip(*(torch.autograd.grad((t * weights).sum(), tensors) for t in results), strict=True):
        assert (ours - exact).float().norm() <= 1.1 * (sdpas - exact).float().norm()
