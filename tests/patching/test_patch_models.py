"""Every known model gives its own results when patched, and is its old self when unpatched."""

import copy
import gc
import sys
import weakref

import pytest
import torch
import wan_stand_ins
from diffusers.models import normalization
from tiny_models import EVERY, MOSTLY_SLOW, build, check_fused, distance, flux, flux2, originals_run, wan, wan_image
from torch import nn

import ditfuse
from support.checkpoints import randomized

# What torch's tracer adds to the Python module of a block that it traces in parts.
TRACERS = ("__builtins_dict_", "__compiled_fn_", "__import_", "__resume_at_")


def globals_of(kind):
    return {name: value for name, value in vars(sys.modules[kind.__module__]).items() if not name.startswith(TRACERS)}


def attributes(model):
    return [
        (type(module), dict(vars(module)), dict(vars(type(module))), globals_of(type(module)))
        for module in model.modules()
    ]


def are_the_same(before, after):
    """By identity, since some attributes are tensors."""
    return all(
        a[0] is b[0]
        and all(x.keys() == y.keys() and all(x[k] is y[k] for k in x) for x, y in zip(a[1:], b[1:], strict=True))
        for a, b in zip(before, after, strict=True)
    )


@pytest.mark.parametrize("make", EVERY)
def test_patch_then_unpatch(make):
    model, run = build(make)
    other = copy.deepcopy(model)
    expected, before, random_state = run(model), attributes(model), torch.get_rng_state()
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    run(other)
    others_before = attributes(other)

    report = ditfuse.patch(model)
    assert {entry.detail for entry in report.skipped} <= {"not recognised"}
    patched = attributes(model)
    assert ditfuse.patch(model) == report and are_the_same(patched, attributes(model))
    check_fused(run, model, expected)
    assert any("gated residual" in entry.detail for entry in ditfuse.patch(model).fused)
    assert torch.equal(torch.get_rng_state(), random_state)
    with torch.inference_mode():
        check_fused(run, model, expected)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == list(state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert are_the_same(others_before, attributes(other)) and torch.equal(run(other), expected)

    ditfuse.unpatch(model)
    assert torch.equal(run(model), expected)
    assert [a[1].keys() for a in attributes(model)] == [a[1].keys() for a in before]


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("make", [*MOSTLY_SLOW, wan_stand_ins.mova])
def test_16_bit_error_is_no_larger_than_the_originals(make, dtype):
    ours = theirs = 0
    for _ in range(8):  # One tiny model's error is too much a matter of luck.
        model, run = build(make, dtype)
        exact, original = run(copy.deepcopy(model).float(), torch.float32), run(model)
        ditfuse.patch(model)
        with originals_run() as names:
            result = run(model)
        assert (result.dtype, names) == (original.dtype, set())
        ours, theirs = ours + distance(result, exact), theirs + distance(original, exact)
    assert ours < 1.1 * theirs


@pytest.mark.parametrize("make", [*MOSTLY_SLOW, *wan_stand_ins.MODELS])
def test_autocast(make):
    model, run = build(make)
    exact = run(model)
    with torch.autocast("cpu", torch.bfloat16):
        original = run(model)
        ditfuse.patch(model)
        with originals_run() as names:
            result = run(model)
    assert result.dtype == original.dtype and all("Norm" in name for name in names)
    assert distance(result, exact) < 1.25 * distance(original, exact)


def test_the_original_wan_block_widens_a_16_bit_stream():
    block, inputs = wan_stand_ins.original_21()
    inputs["x"] = inputs["x"].bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        expected = randomized(block)(**inputs)
        ditfuse.patch(block)
        result = block(**inputs)
    assert result.dtype == expected.dtype == torch.float32 and distance(result, expected) < 2e-2


@pytest.mark.parametrize("make", [flux, flux2])
def test_fp16_streams_are_clipped_as_in_the_original(make):
    model, _ = build(make, torch.float16)
    block, width = model.transformer_blocks[0], 32
    list(block.ff_context.parameters())[-1].mul_(300)
    tables = [torch.randn(1, width)] if make is flux else [torch.randn(1, 6 * width)] * 2
    inputs = [t.half() for t in (torch.randn(1, 3, width), torch.randn(1, 3, width).sign() * 65504, *tables)]
    expected = block(*inputs)[0]
    ditfuse.patch(model)
    assert distance(block(*inputs)[0], expected) < 1e-3


@pytest.mark.parametrize("make", [wan_image, *(pytest.param(make, marks=pytest.mark.slow) for make in (flux, flux2))])
def test_fused_projections(make):
    model, run = build(make)
    expected = run(model)
    ditfuse.patch(model)
    model.fuse_qkv_projections()
    for name, layer in model.named_modules():
        if name.endswith((".to_v", ".add_v_proj")):
            layer.weight.zero_()
    check_fused(run, model, expected)


def test_a_windowed_wan_attention_is_traced():
    model, run = build(wan_stand_ins.original_21)
    model.self_attn.window_size, expected = (2, 2), run(model)
    assert ditfuse.patch(model).fused[1].detail.endswith("no recipe applies, since it attends within a window")
    check_fused(run, model, expected)


def test_a_wan_fork_that_attends_to_its_padding(monkeypatch):
    attend = wan_stand_ins.attend
    monkeypatch.setattr(wan_stand_ins, "attend", lambda q, k, v, lengths=None: attend(q, k, v))
    model, run = build(wan_stand_ins.original_22)
    expected = run(model)
    assert not ditfuse.patch(model).skipped
    check_fused(run, model, expected)


NORMS = {
    "LayerNorm": lambda: nn.LayerNorm(12, eps=0.1),
    "LayerNorm without weights": lambda: nn.LayerNorm(12, elementwise_affine=False),
    "RMSNorm": lambda: nn.RMSNorm(12),
    "diffusers' RMSNorm": lambda: normalization.RMSNorm(12, 0.1, bias=True),
    "FP32LayerNorm": lambda: normalization.FP32LayerNorm(12, bias=False),
}


@pytest.mark.parametrize("name", NORMS)
def test_plain_norms_in_any_model(name):
    norm = randomized(NORMS[name]())
    original = copy.deepcopy(norm)
    assert len(ditfuse.patch(nn.Sequential(norm)).fused) == 1
    for shape in ((12,), (0, 12), (2, 5, 12), (2, 3, 2, 12)):
        x = torch.randn(shape) * 1e-3
        with originals_run() as names:
            torch.testing.assert_close(norm(x), original(x))
        assert not names
    x = torch.randn(12, 5).T
    torch.testing.assert_close(norm(x), original(x), check_stride=True)
    assert torch.equal(norm.double()(x.double()), original.double()(x.double()))


def test_a_norm_that_would_change_dtype_runs_as_it_is():
    norm, x = randomized(normalization.RMSNorm(12, 1e-6)), torch.randn(1, 2, 12).bfloat16()
    expected = norm(x)
    ditfuse.patch(norm)
    torch.testing.assert_close(norm(x), expected, rtol=0, atol=0)


def test_the_report_says_what_was_left_and_why():
    class GemmaNorm(nn.RMSNorm):
        def forward(self, x):
            return super().forward(x) + 1

    dit, run = build(wan)
    model = nn.ModuleDict({"dit": dit, "own": GemmaNorm(4), "planes": nn.LayerNorm((2, 4))})
    assert ditfuse.patch(model).fused[0] == (
        "dit.blocks.0",
        "WanTransformerBlock",
        "to be traced when it is first called",
    )
    run(dit)
    assert [" ".join(line.split()) for line in str(ditfuse.patch(model)).splitlines()] == [
        "Fused:",
        "2 x WanTransformerBlock dit.blocks.* norm, norm + modulate, residual, gated residual, QK-norm + RoPE, "
        "attention, activation",
        "7 x FP32LayerNorm dit.blocks.*.norm1, ... norm",
        "8 x RMSNorm dit.blocks.*.attn1.norm_q, ... norm",
        "Skipped:",
        "1 x GemmaNorm own not recognised",
        "1 x LayerNorm planes it normalises over more than one axis",
    ]
    assert "forward" not in vars(model["own"])
    assert str(ditfuse.patch(nn.Linear(2, 2))) == "Nothing was fused."


@pytest.mark.parametrize("function", [ditfuse.patch, ditfuse.unpatch])
def test_what_holds_no_model_is_refused(function):
    with pytest.raises(ditfuse.InputError, match=r"expected a torch\.nn\.Module.*this str has none"):
        function("Wan-AI/Wan2.1-T2V-1.3B-Diffusers")


def test_a_deleted_model_is_freed_at_once():
    model, _ = build(wan)
    ditfuse.patch(model)
    gc.disable()
    try:
        block = weakref.ref(model.blocks[0])
        del model
        assert block() is None
    finally:
        gc.enable()
