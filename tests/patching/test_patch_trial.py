"""A block that is not what its recipe expects is traced as any other is, and the report says why."""

import functools
import re

import pytest
import torch
import wan_stand_ins
from tiny_models import build, check_fused
from wan_stand_ins import mova, original_21

import ditfuse
from ditfuse.patching import _trial
from ditfuse.patching._instance import fused_forward


def alter(monkeypatch, owner, name, change):
    """`change` takes the original and then its arguments. The signature stays."""
    original = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, functools.wraps(original)(lambda *args, **kwargs: change(original, *args, **kwargs))
    )


def traced_instead(report):
    return [entry for entry in report.fused if "no recipe applies" in entry.detail]


def check_traced(make, kind, reason):
    model, run = build(make)
    expected = run(model)
    report = ditfuse.patch(model)
    assert {entry.kind for entry in traced_instead(report)} == {kind}
    assert all(re.search(reason, entry.detail) for entry in traced_instead(report))
    check_fused(run, model, expected)
    return [fused_forward(model.get_submodule(entry.path)).fused() for entry in traced_instead(report)]


@pytest.mark.parametrize("make", [original_21, mova])
def test_a_block_that_is_a_thousandth_off(make, monkeypatch):
    block = type(make()[0])
    alter(monkeypatch, block, "forward", lambda forward, *args, **kwargs: forward(*args, **kwargs) * 1.001)
    (fused,) = check_traced(make, block.__name__, "its maths")
    assert {"norm + modulate", "gated residual"} <= {*fused}


def alter_arguments(monkeypatch, change):
    def forward(self, x, context, t_mod, freqs):
        return original(self, x, *change(context, t_mod, freqs))

    original = wan_stand_ins.MovaBlock.forward
    monkeypatch.setattr(wan_stand_ins.MovaBlock, "forward", forward)


def test_another_order_of_modulation_rows(monkeypatch):
    alter_arguments(monkeypatch, lambda text, time, rope: (text, time.flip(-2), rope))
    check_traced(mova, "MovaBlock", "its maths")


def test_a_change_in_a_branch_that_this_input_does_not_take(monkeypatch):
    alter_arguments(monkeypatch, lambda text, time, rope: (text, -time if time.ndim == 4 else time, rope))
    check_traced(mova, "MovaBlock", "its maths")


def test_another_argument_passed_to_attention(monkeypatch):
    alter_arguments(monkeypatch, lambda text, time, rope: (text[None][0], time, rope[None]))
    check_traced(mova, "MovaBlock", "other shapes")


def test_a_new_argument(monkeypatch):
    def forward(self, x, context, t_mod, freqs, attention_mask=None):
        return original(self, x, context, t_mod, freqs)

    original = wan_stand_ins.MovaBlock.forward
    monkeypatch.setattr(wan_stand_ins.MovaBlock, "forward", forward)
    check_traced(mova, "MovaBlock", r"its arguments .*attention_mask=None")


def test_an_argument_of_a_new_form(monkeypatch):
    alter_arguments(monkeypatch, lambda text, time, rope: (text[:, :3], time, rope))
    check_traced(mova, "MovaBlock", "could not be compared")


def test_another_rotation(monkeypatch):
    alter(monkeypatch, wan_stand_ins, "turned", lambda turned, x, turns: turned(x, turns.conj()))
    (fused,) = check_traced(mova, "MovaSelf", "its maths")
    assert {"QK-norm + RoPE", "attention"} <= {*fused}


def test_another_activation(monkeypatch):
    monkeypatch.setattr(torch.nn.GELU, "forward", lambda self, x: 1.01 * torch.nn.functional.gelu(x))
    assert check_traced(original_21, "Sequential", "its maths") == [["activation"]]


def test_eps_outside_the_root(monkeypatch):
    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps) * self.weight

    monkeypatch.setattr(wan_stand_ins.Rms, "forward", forward)
    report = ditfuse.patch(build(wan_stand_ins.mova)[0])
    assert [entry.path for entry in traced_instead(report)] == ["self_attn", "cross_attn"]


def test_a_subclass_that_overrides_forward(monkeypatch):
    class Counting(wan_stand_ins.MovaBlock):
        def forward(self, x, context, t_mod, freqs):
            self.called = True
            return super().forward(x, context, t_mod, freqs)

    monkeypatch.setattr(wan_stand_ins, "MovaBlock", Counting)
    check_traced(mova, "Counting", "overrides forward")


def test_one_odd_block_among_good_ones():
    (good, _), (odd, run) = build(mova), build(mova)
    odd.norm2 = torch.nn.Sequential(odd.norm2, torch.nn.Tanh())
    expected = run(odd)
    assert [entry.path for entry in traced_instead(ditfuse.patch(torch.nn.ModuleList([good, odd])))] == ["1"]
    check_fused(run, odd, expected)


def test_changes_after_patching(monkeypatch):
    model, run = build(mova)
    ditfuse.patch(model)
    model.norm1 = torch.nn.Tanh()
    model.self_attn.norm_q = torch.nn.Tanh()
    alter(monkeypatch, wan_stand_ins.MovaCross, "forward", lambda forward, *args: -forward(*args))
    result = run(model)
    assert "gated residual" in fused_forward(model).fused()
    ditfuse.unpatch(model)
    torch.testing.assert_close(result, run(model), rtol=1e-4, atol=1e-5)


def test_one_trial_serves_blocks_that_are_alike(monkeypatch):
    tried = []
    alter(monkeypatch, _trial, "_compare", lambda f, module, *rest: tried.append(type(module)) or f(module, *rest))
    ditfuse.patch(torch.nn.ModuleList(build(mova)[0] for _ in range(3)))
    assert tried.count(wan_stand_ins.MovaBlock) == 1


@pytest.mark.parametrize("factor", [1.0, 1.2])
def test_attention_that_takes_only_16_bits_is_tried_in_bf16(monkeypatch, factor):
    def flash(attend, q, *rest):
        assert q.dtype == torch.bfloat16
        return attend(q, *rest).float() * factor

    alter(monkeypatch, wan_stand_ins, "attend", flash)
    settings = [(torch.device("cpu"), dtype) for dtype in (torch.float32, torch.bfloat16)]
    monkeypatch.setattr(_trial, "settings_to_try", lambda: settings)
    model, _ = build(wan_stand_ins.original_21)
    if factor == 1:
        assert not traced_instead(ditfuse.patch(model))
    else:
        assert ["its maths" in entry.detail for entry in traced_instead(ditfuse.patch(model))] == [True] * 2
