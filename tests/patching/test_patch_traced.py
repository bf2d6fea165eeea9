"""A model that `patch` has never met keeps all that a known one does."""

import copy
import gc
import io
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
import unknown_model
from accelerate import cpu_offload
from diffusers import hooks
from tiny_models import check_fused, distance, originals_run
from torch import nn
from unknown_model import EVERYTHING, Attention, Block, Model, add_lora, details, pair, run

import ditfuse
from ditfuse import ops
from support.checkpoints import randomized

both_orders = pytest.mark.parametrize("patch_first", [True, False], ids=["patched before", "patched after"])


def test_one_trace_serves_every_block_length_and_model(traces):
    for patched, plain in (pair(), pair()):
        assert details(patched)["blocks.2"] == "to be traced when it is first called"
        for tokens in (9, 16, 5, 300):
            check_fused(run, patched, run(plain, tokens), tokens=tokens)
        assert details(patched)["blocks.2"] == EVERYTHING
    assert len(traces) == 1


def test_settings_that_differ_between_blocks_or_change():
    patched, plain = pair()
    run(patched)
    for model in (patched, plain):
        model.blocks[1].norm.eps = 2.0
        model.blocks[2].mlp[1] = nn.Tanh()
        model.blocks[0].tables.weight.mul_(2)
    check_fused(run, patched, run(plain))


def test_unpatch_is_exact_and_random_numbers_are_untouched(traces):
    patched, plain = pair()
    state = torch.get_rng_state()
    run(patched)
    assert traces and torch.equal(torch.get_rng_state(), state)
    ditfuse.unpatch(patched)
    assert torch.equal(run(patched), run(plain))
    assert [vars(module).keys() for module in patched.modules()] == [vars(module).keys() for module in plain.modules()]


def offload_groups(level, folder):
    def offload(model):
        cpu, path = torch.device("cpu"), str(folder / str(id(model)))
        hooks.apply_group_offloading(model, cpu, cpu, level, num_blocks_per_group=1, offload_to_disk_path=path)

    return offload


@both_orders
@pytest.mark.parametrize("feature", ["lora", "sequential offload", "block_level", "leaf_level", "int8"])
def test_other_features(feature, patch_first, tmp_path):
    changes = {"lora": add_lora, "sequential offload": lambda model: cpu_offload(model, "cpu")}
    changes["int8"] = lambda model: ditfuse.quantize(model, "int8")
    patched, plain = pair(changes.get(feature) or offload_groups(feature, tmp_path), patch_first)
    expected = run(plain)
    for _ in range(2):
        # A last bit can move a value to the next of int8's steps.
        assert distance(run(patched), expected) < (2e-3 if feature == "int8" else 5e-6)
    assert all(word in details(patched)["blocks.0"] for word in ("gated residual", "RoPE", "attention", "activation"))
    ditfuse.unpatch(patched)
    assert torch.equal(run(patched), expected)


@pytest.mark.parametrize("path", ["", ".norm", ".attn", ".attn.qkv", ".attn.q_norm", ".mlp.0", ".mlp.1"])
def test_a_hook_fires_once_and_what_it_keeps_is_not_overwritten(path):
    patched, plain = pair()
    run(patched)
    kept = [], []
    for model, own in zip((patched, plain), kept, strict=True):
        layer = model.get_submodule(f"blocks.1{path}")
        layer.register_forward_hook(lambda _, x, y, own=own: own.append((x, y)) or 2 * y)
        own.append(run(model))
    torch.testing.assert_close(*kept, rtol=1e-4, atol=1e-4)
    assert "gated residual" in details(patched)["blocks.1"]


def test_a_hook_that_changes_a_layers_dtype():
    class InPlace(Block):
        def forward(self, x, time, cos, sin):
            x *= 2
            return x + self.mlp(self.norm(x))

    patched, plain = pair(lambda m: m.blocks[0].mlp[2].register_forward_hook(lambda _, x, y: y.half()), kind=InPlace)
    assert distance(run(patched), run(plain)) < 1e-4
    assert "gives an unusual shape, dtype or device" in details(patched)["blocks.0"]


def test_a_global_hook_sees_every_call():
    patched, plain = pair()
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module))):
        assert distance(run(patched), run(plain)) < 5e-6
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


@pytest.mark.parametrize("replaced", ["torch's function", "a global", "a method", "a forward", "an instance's method"])
def test_code_that_is_replaced_after_the_trace(replaced, monkeypatch):
    patched, plain = pair()
    before = run(patched)
    places = {
        "torch's function": [(F, "scaled_dot_product_attention")],
        "a global": [(unknown_model, "rotated")],
        "a method": [(Attention, "attend")],
        "a forward": [(nn.GELU, "forward")],
        "an instance's method": [(model.blocks[1].attn, "attend") for model in (patched, plain)],
    }
    for owner, name in places[replaced]:
        monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    assert distance(run(plain), before) > 1e-2
    check_fused(run, patched, run(plain))


def doubled(function):
    return lambda *args: 2 * function(*args)


@pytest.mark.parametrize("trained", ["everything", "lora"])
def test_gradients_equal_the_originals(trained):
    def gradients(model):
        with torch.enable_grad():
            return torch.autograd.grad(run(model).square().sum(), [p for p in model.parameters() if p.requires_grad])

    patched, plain = pair(add_lora if trained == "lora" else lambda model: None)
    run(patched)
    torch.testing.assert_close(gradients(patched), gradients(plain), rtol=0, atol=0)


def test_other_dtypes_and_modes():
    patched, plain = pair()
    exact = run(plain)
    with torch.inference_mode():
        check_fused(run, patched, exact)
    with torch.enable_grad():
        check_fused(run, patched.requires_grad_(False), exact)
    with torch.autocast("cpu", torch.bfloat16), originals_run() as names:
        ours, theirs = run(patched), run(plain)
    assert not names and ours.dtype == theirs.dtype and distance(ours, exact) < 1.25 * distance(theirs, exact)
    assert torch.equal(*(run(model.double(), dtype=torch.float64) for model in (patched, plain)))


def test_int8_attention(monkeypatch):
    patched, plain = pair()
    used, attention = [], ops.attention
    run(patched)
    monkeypatch.setattr(ops, "attention", lambda *a, **k: used.append(k["precision"]) or attention(*a, **k))
    assert "int8 attention" in ditfuse.patch(patched, attention_precision="int8").fused[0].detail
    assert 0 < distance(run(patched), run(plain)) < 2e-2
    ditfuse.patch(patched, attention_precision="off")
    check_fused(run, patched, run(plain))
    assert used == ["int8"] * 3 + [None] * 3


def test_int8_attention_from_before_the_trace(traces):
    patched, plain = pair()
    ditfuse.patch(patched, attention_precision="int8")
    assert 1e-4 < distance(run(patched), run(plain)) < 2e-2
    assert traces and details(patched)["blocks.0"] == EVERYTHING.replace("attention", "int8 attention")


def test_int8_attention_that_cannot_be_had_is_warned_of(monkeypatch):
    monkeypatch.setattr(Attention, "attend", lambda self, q, k, v: (q @ k.mT).softmax(-1) @ v)
    patched, _ = pair()
    ditfuse.patch(patched, attention_precision="int8")
    with pytest.warns(ditfuse.DitfuseWarning, match="attention_precision has no effect here: Block"):
        run(patched)


def test_copies_and_pickles():
    patched, plain = pair()
    run(patched)
    twin = randomized(copy.deepcopy(patched))
    plain.load_state_dict(twin.state_dict())
    check_fused(run, twin, run(plain))
    file = io.BytesIO()
    torch.save(twin, file)
    assert b"ditfuse.patching" not in file.getvalue()
    assert torch.equal(run(torch.load(io.BytesIO(file.getvalue()), weights_only=False)), run(plain))


def test_torch_compile_on_top():
    patched, plain = pair()
    run(patched)
    assert distance(run(torch.compile(patched, fullgraph=True, backend="eager")), run(plain)) < 5e-6


def test_a_deleted_model_is_freed(traces):
    patched, _ = pair()
    run(patched)
    weights = [weakref.ref(block.tables.weight) for block in patched.blocks]
    del patched, _
    traces.clear()
    gc.collect()
    assert [weight() for weight in weights] == [None] * 3


def test_threads():
    patched, plain = pair(add_lora)
    errors = {}

    @torch.no_grad()
    def work(tokens):
        errors[tokens] = max(distance(run(patched, tokens), run(plain, tokens)) for _ in range(10))

    threads = [threading.Thread(target=work, args=(tokens,)) for tokens in (5, 9, 40)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(errors) == 3 and max(errors.values()) < 5e-6


def test_a_pipelines_encoders_are_not_traced():
    class Pipeline:
        def __init__(self):
            self.transformer, self.text_encoder = Model(), Model()

    traced = [entry.path for entry in ditfuse.patch(Pipeline()).fused if entry.kind == "Block"]
    assert traced == [f"transformer.blocks.{number}" for number in range(3)]
