"""A block that is not what its recipe expects is traced as any other is, and one warning says so."""

import functools

import pytest
import torch
import wan_stand_ins
from diffusers.models import activations
from diffusers.models.transformers import transformer_flux, transformer_wan, transformer_z_image
from tiny_models import MOSTLY_SLOW, build, check_fused, flux, wan, z_image

import ditfuse
from ditfuse.patching import _trial
from ditfuse.patching._instance import fused_forward

BLOCK = transformer_wan.WanTransformerBlock
FORWARD = BLOCK.forward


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
    with pytest.warns(ditfuse.DitfuseWarning, match=f"{kind} does not fit its recipe, .*{reason}") as caught:
        report = ditfuse.patch(model)
    assert len(caught) == 1
    assert {entry.kind for entry in traced_instead(report)} == {kind}
    check_fused(run, model, expected)
    return [fused_forward(model.get_submodule(entry.path)).fused() for entry in traced_instead(report)]


@pytest.mark.parametrize("make", [*MOSTLY_SLOW, wan_stand_ins.original_21, wan_stand_ins.mova])
def test_a_block_that_is_a_thousandth_off(make, monkeypatch):
    block = next(type(module) for module in make()[0].modules() if "Block" in type(module).__name__)

    def change(forward, *args, **kwargs):
        result = forward(*args, **kwargs)
        return (result[0], result[1] * 1.001) if isinstance(result, tuple) else result * 1.001

    alter(monkeypatch, block, "forward", change)
    for fused in check_traced(make, block.__name__, "its maths"):
        assert "gated residual" in fused and "activation" in fused


def alter_arguments(monkeypatch, change):
    def forward(self, hidden_states, encoder_hidden_states, temb, rotary_emb):
        return FORWARD(self, hidden_states, *change(encoder_hidden_states, temb, rotary_emb))

    monkeypatch.setattr(BLOCK, "forward", forward)


def test_another_order_of_modulation_rows(monkeypatch):
    alter_arguments(monkeypatch, lambda text, temb, rope: (text, temb.flip(-2), rope))
    check_traced(wan, "WanTransformerBlock", "its maths")


def test_a_change_in_a_branch_that_this_input_does_not_take(monkeypatch):
    alter(monkeypatch, transformer_z_image, "select_per_token", lambda f, noisy, clean, *rest: f(clean, noisy, *rest))
    check_traced(z_image, "ZImageTransformerBlock", "its maths")


def test_another_argument_passed_to_attention(monkeypatch):
    alter_arguments(monkeypatch, lambda text, temb, rope: (text, temb, None))
    check_traced(wan, "WanTransformerBlock", "passes or returns other values")


def test_a_new_argument(monkeypatch):
    def forward(self, hidden_states, encoder_hidden_states, temb, rotary_emb, attention_mask=None):
        return FORWARD(self, hidden_states, encoder_hidden_states, temb, rotary_emb)

    monkeypatch.setattr(BLOCK, "forward", forward)
    check_traced(wan, "WanTransformerBlock", r"its arguments .*attention_mask=None")


def test_an_argument_of_a_new_form(monkeypatch):
    alter_arguments(monkeypatch, lambda text, temb, rope: (text[:, :3], temb, rope))
    check_traced(wan, "WanTransformerBlock", "could not be compared")


def test_another_rotation(monkeypatch):
    alter(monkeypatch, transformer_flux, "apply_rotary_emb", lambda f, *a, **k: f(*a, **k, use_real_unbind_dim=-2))
    assert all("QK-norm + RoPE" in fused for fused in check_traced(flux, "FluxAttention", "its maths"))


def test_another_activation(monkeypatch):
    monkeypatch.setattr(activations.GELU, "gelu", lambda self, x: x * torch.sigmoid(1.702 * x))
    check_traced(wan, "FeedForward", "its maths")


def test_eps_outside_the_root(monkeypatch):
    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps) * self.weight

    monkeypatch.setattr(wan_stand_ins.Rms, "forward", forward)
    with pytest.warns(ditfuse.DitfuseWarning, match="its maths"):
        report = ditfuse.patch(build(wan_stand_ins.mova)[0])
    assert [entry.path for entry in traced_instead(report)] == ["self_attn", "cross_attn"]


def test_a_subclass_that_overrides_forward(monkeypatch):
    class Counting(BLOCK):
        def forward(self, hidden_states, encoder_hidden_states, temb, rotary_emb):
            self.calls = getattr(self, "calls", 0) + 1
            return super().forward(hidden_states, encoder_hidden_states, temb, rotary_emb)

    monkeypatch.setattr(transformer_wan, "WanTransformerBlock", Counting)
    check_traced(wan, "Counting", "overrides forward")


def test_one_odd_block_among_good_ones():
    model, run = build(wan)
    model.blocks[1].norm3 = torch.nn.Sequential(model.blocks[1].norm3, torch.nn.Tanh())
    expected = run(model)
    with pytest.warns(ditfuse.DitfuseWarning):
        assert [entry.path for entry in traced_instead(ditfuse.patch(model))] == ["blocks.1"]
    check_fused(run, model, expected)


def test_changes_after_patching(monkeypatch):
    model, run = build(wan)
    ditfuse.patch(model)
    model.blocks[0].norm1 = torch.nn.Tanh()
    model.blocks[1].attn1.norm_q = torch.nn.Tanh()
    alter(monkeypatch, type(model.blocks[0].ffn), "forward", lambda forward, ff, x: -forward(ff, x))
    result = run(model)
    ditfuse.unpatch(model)
    torch.testing.assert_close(result, run(model), rtol=1e-4, atol=1e-5)


def test_one_trial_serves_blocks_that_are_alike(monkeypatch):
    tried = []
    alter(monkeypatch, _trial, "_compare", lambda f, module, *rest: tried.append(type(module)) or f(module, *rest))
    ditfuse.patch(build(z_image)[0])
    assert tried.count(transformer_z_image.ZImageTransformerBlock) == 2  # With modulation and without.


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
        with pytest.warns(ditfuse.DitfuseWarning, match="its maths"):
            assert len(traced_instead(ditfuse.patch(model))) == 2
