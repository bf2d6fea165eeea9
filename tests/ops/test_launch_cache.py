"""The cached path gives what the checked path gives, and steps aside when anything that mattered has changed."""

import pytest
import torch

from ditfuse import ops
from ditfuse.errors import BackendError, InputError
from ditfuse.ops import _dispatch, _launch_cache
from ditfuse.ops._activation import ACTIVATION
from ditfuse.ops._attention import ATTENTION
from ditfuse.ops._norm import NORM
from ditfuse.ops._rope import ROPE
from support import backends, checks, formulas
from support.checks import angles, random


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    """The names of the ops whose calls took the checked path."""
    names, uncached = [], _dispatch.Op._uncached
    for op in (NORM, ROPE, ACTIVATION, ATTENTION):
        monkeypatch.setattr(op, "_launches", {})
    monkeypatch.setattr(_dispatch.Op, "_uncached", lambda op, *rest: names.append(op.name) or uncached(op, *rest))
    return names


@pytest.mark.parametrize("label", [name for name in backends.NAMES if name != "torch"])
def test_a_repeated_call_is_cached_and_right(label, checked, monkeypatch):
    # Not the `backend` fixture: its default device is a torch function mode, under which nothing is cached.
    backend, device = backends.select(label, monkeypatch)

    def draw(*shape, dtype=torch.float16):
        return random(*shape, dtype=dtype).to(device)

    for _ in range(2):
        checked.clear()
        x, residual, table = draw(2, 3, 64), draw(2, 3, 64, dtype=torch.float32), draw(2, 64)
        checks.norm_modulate(backend, x, table, draw(64), weight=draw(64))
        checks.gated_residual(backend, residual, x, table, out=residual)
        checks.residual_norm_modulate(backend, residual, x, table, table, draw(2, 3, 64), out=(x, None))
        q, k, v = draw(2, 3, 3, 1, 64).unbind(2)
        rotation = [table.to(device) for table in angles(3, 32)]
        checks.qk_norm_rope(backend, q, k, draw(64), draw(64), *rotation)
        checks.qk_norm_rope(backend, q, k, draw(64), draw(64), *rotation, out=(q, k))
        checks.attention(backend, q, k, v)
        checks.gated_residual(backend, residual[0], x[0], x_norm="layer", x_weight=draw(64))
        tables = draw(2, 1, 2, 2, 32, dtype=torch.float32)
        options = {"bias": draw(2, 32), "norm": "layer", "start": 1, "per_channel": True}
        checks.norm_rope(backend, draw(2, 3, 2, 32), draw(2, 32), *tables, **options)
        checks.Expected(formulas.geglu, x, table[0], gate="second").check(
            ops.geglu(x, table[0], gate="second", backend=backend)
        )
    assert checked == []


def test_what_shapes_do_not_show_still_counts():
    x, scale = random(1, 8, 8), random(8)
    checks.norm_modulate(None, x, scale)
    checks.norm_modulate(None, x.mT, scale)
    checks.norm_modulate(None, x.half(), scale)
    checks.norm_modulate(None, x, None, scale)
    checks.norm_modulate(None, x, scale, eps=0.5)
    checks.norm_modulate(None, x, scale, rms=True)
    checks.norm_modulate(None, x, torch._neg_view(scale))
    eps = torch.tensor(0.25)
    for _ in range(2):
        assert torch.equal(ops.norm_modulate(x, eps=eps.mul_(2)), ops.norm_modulate(x, eps=eps.item()))
    with pytest.raises(InputError, match="scale must be a tensor, not float"):
        ops.norm_modulate(x, 0.5)
    with pytest.raises(InputError, match="scale is on meta"):
        ops.norm_modulate(x, scale.to("meta"))
    with pytest.raises(InputError, match=r"scale has shape \[7\]"):
        ops.norm_modulate(x, scale[:7])


def test_each_option_of_a_rotation_counts():
    x, (cos, sin) = random(1, 4, 2, 8), angles(2, 4)
    for change in ({}, {"start": 2}, {"per_channel": True}, {"across_heads": True}, {"norm": "layer"}):
        checks.norm_rope(None, x, None, cos, sin, **{"start": 0, **change})
    with pytest.raises(InputError, match=r"cos has shape \[2, 4\]"):
        ops.norm_rope(x, None, cos, sin)


def test_an_output_that_comes_to_overlap_is_staged_or_refused():
    for start in (8, 8, 0, 0, 1, 1, 3):
        buffer = random(1, 16, 8)
        checks.norm_modulate(None, buffer[:, :8], out=buffer[:, start : start + 8])
    for out in (x := random(1, 8, 8), x, torch.empty_like(x)):
        checks.norm_modulate(None, x, out=out)
    q, a, b = random(3, 1, 2, 2, 8)
    ops.qk_norm(q, q, None, None, out=(a, b))
    with pytest.raises(InputError, match="the two tensors of out overlap"):
        ops.qk_norm(q, q, None, None, out=(a, a))


def test_values_and_copies_are_never_taken_from_an_earlier_call():
    x, table = random(1, 2, 8), random(1, 2, 8)
    ops.norm_modulate(x, table, index=torch.tensor([0, 1]))
    with pytest.raises(InputError, match="index runs from 0 to 2"):
        ops.norm_modulate(x, table, index=torch.tensor([0, 2]))
    for _ in range(2):
        q, (cos, sin) = random(1, 2, 2, 8), (table.half() for table in angles(2, 4))
        assert torch.equal(ops.rope(q, cos, sin), ops.rope(q, cos.float(), sin.float()))


def test_an_unaligned_tensor_is_not_given_to_a_kernel_planned_for_aligned_ones(monkeypatch):
    backend, _ = backends.select("cuda-emulated", monkeypatch)
    memory = random(257, dtype=torch.float16)
    aligned, unaligned = memory[:-1].view(1, 4, 1, 64), memory[1:].view(1, 4, 1, 64)
    ops.attention(aligned, aligned, aligned, backend=backend)
    with pytest.raises(BackendError, match="16-byte"):
        ops.attention(unaligned, aligned, aligned, backend=backend)


def test_autograd_is_heeded():
    x, weight = random(1, 2, 8), torch.nn.Parameter(random(8))
    with torch.no_grad():
        ops.norm_modulate(x, weight=weight)
    assert ops.norm_modulate(x, weight=weight).requires_grad
    ops.norm_modulate(x, out=x)
    loss = (x * weight).sum()
    ops.norm_modulate(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_profiler_sees_a_planned_op():
    x = random(1, 2, 8)
    ops.norm_modulate(x)
    with torch.autograd.profiler.profile() as profile:
        ops.norm_modulate(x)
    assert "ditfuse::norm_modulate" in {event.name for event in profile.function_events}


def test_a_torch_whose_guards_have_changed_only_loses_the_cache(checked, monkeypatch):
    monkeypatch.setattr(_launch_cache, "layout_guard", lambda tensor: lambda other: True)
    monkeypatch.setattr(_launch_cache, "_guards_work", _launch_cache._guards_work.__wrapped__)
    for dtype in (torch.float32, torch.float16):
        checks.norm_modulate(None, random(1, 2, 8, dtype=dtype))
    assert len(checked) == 2


def test_ever_new_lengths_do_not_grow_the_cache(monkeypatch):
    monkeypatch.setattr(_dispatch, "_MAX_KEYS", 4)
    for tokens in range(1, 12):
        ops.norm_modulate(random(1, tokens, 8))
    assert 0 < len(NORM._launches) <= 4
