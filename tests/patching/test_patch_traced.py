"""A model that `patch` has never met keeps all that a known one does."""

import copy
import gc
import io
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from accelerate import cpu_offload
from diffusers import hooks
from peft import LoraConfig, inject_adapter_in_model
from tiny_models import check_fused, distance, originals_run
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import ditfuse
from ditfuse import ops
from ditfuse.patching import _capture
from support.checkpoints import randomized

WIDTH, HEADS = 32, 2
EVERYTHING = "norm + modulate, gated residual, QK-norm + RoPE, attention, activation"


def rotated(x, cos, sin):
    return x * cos + x.roll(x.shape[-1] // 2, -1) * sin


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.q_norm, self.k_norm = nn.RMSNorm(WIDTH // HEADS), nn.RMSNorm(WIDTH // HEADS)

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    def forward(self, x, cos, sin):
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k = (rotated(t, cos, sin) for t in (self.q_norm(q), self.k_norm(k)))
        return self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.Linear(WIDTH, 3 * WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.attn = Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))

    def forward(self, x, time, cos, sin):
        shift, scale, gate = self.tables(time)[:, None].chunk(3, -1)
        x = x + gate * self.attn(self.norm(x) * (1 + scale) + shift, cos, sin)
        return x + gate * self.mlp(self.norm(x) * (1 + scale))


class Model(nn.Module):
    def __init__(self, kind=Block):
        super().__init__()
        self.blocks = nn.ModuleList(kind() for _ in range(3))

    def forward(self, x, *others):
        for block in self.blocks:
            x = block(x, *others)
        return x


def run(model, tokens=9, dtype=torch.float32):
    generator = torch.Generator().manual_seed(tokens)
    shapes = (2, tokens, WIDTH), (2, WIDTH), *[(tokens, WIDTH // HEADS)] * 2
    return model(*(torch.randn(shape, generator=generator).to(dtype) for shape in shapes))


def pair(change=lambda model: None, patch_first=True, kind=Block):
    """A patched model and a plain one that have had the same change."""
    plain = randomized(Model(kind))
    patched = copy.deepcopy(plain)
    if patch_first:
        ditfuse.patch(patched)
    for model in (plain, patched):
        torch.manual_seed(1)
        change(model)
    ditfuse.patch(patched)
    return patched, plain


def details(model):
    report = ditfuse.patch(model)
    return {entry.path: entry.detail for entry in (*report.fused, *report.skipped)}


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


def add_lora(model):
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["qkv", "tables", "mlp.0"], init_lora_weights=False), model)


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
        "a global": [(sys.modules[__name__], "rotated")],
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
    # A frozen norm that no gradient reaches is still fused, which moves the last bits.
    assert max(map(distance, gradients(patched), gradients(plain))) <= (1e-5 if trained == "lora" else 0)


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


def test_int8_attention_that_cannot_be_had_is_warned_of(monkeypatch):
    monkeypatch.setattr(Attention, "attend", lambda self, q, k, v: (q @ k.mT).softmax(-1) @ v)
    patched, _ = pair()
    ditfuse.patch(patched, attention_precision="int8")
    with pytest.warns(ditfuse.DitfuseWarning, match="attention_precision has no effect in Block"):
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


class Remembering(Block):
    def forward(self, x, *others):
        self.previous, x = x, super().forward(x + getattr(self, "previous", 0), *others)
        return x


class Branching(Block):
    def forward(self, x, *others):
        return super().forward(x if x.sum() > 0 else -x, *others)


@pytest.mark.parametrize("change", [lambda model: None, add_lora], ids=["plain", "lora"])
def test_a_block_that_keeps_state(change):
    patched, plain = pair(change, kind=Remembering)
    for _ in range(3):
        check_fused(run, patched, run(plain))
    torch.testing.assert_close(patched.blocks[2].previous, plain.blocks[2].previous, rtol=1e-4, atol=1e-4)


def test_a_block_that_branches_on_values_is_traced_in_parts(capfd):
    patched, plain = pair(kind=Branching)
    for tokens in range(5, 9):
        check_fused(run, patched, run(plain, tokens), tokens=tokens)
    found = details(patched)
    assert found["blocks.0"].endswith(
        "gated residual; traced in parts, since its course depends on its tensors' values"
    )
    assert found["blocks.0.attn"] == "QK-norm + RoPE, attention"
    assert capfd.readouterr() == ("", "")
    ditfuse.unpatch(patched)
    assert not any("forward" in vars(module) for module in patched.modules())


def test_flex_attention_keeps_its_own_compiler(monkeypatch):
    calls = []
    flex = torch.compile(flex_attention, backend=lambda graph, _: lambda *inputs: calls.append(1) or graph(*inputs))
    monkeypatch.setattr(Attention, "attend", lambda self, q, k, v: flex(q, k, v))
    patched, plain = pair()
    assert distance(run(patched), run(plain)) < 5e-6
    assert len(calls) == 6
    assert details(patched)["blocks.0"].endswith("traced in parts, since it calls FlexAttention")


def test_a_long_loop_is_traced_only_once(monkeypatch, traces):
    monkeypatch.setattr(_capture, "_MOST_NODES", 10)
    patched, plain = pair()
    check_fused(run, patched, run(plain), {"Block", "RMSNorm"})
    assert not traces and details(patched)["blocks.0"].startswith("it has a long loop")


def test_the_models_own_error_is_what_is_raised():
    patched, plain = pair()
    run(patched)
    with pytest.raises(RuntimeError, match="must match the size"):
        patched(torch.randn(2, 9, WIDTH), torch.randn(2, WIDTH), *torch.randn(2, 8, WIDTH // HEADS))
    check_fused(run, patched, run(plain))
    assert details(patched)["blocks.0"] == EVERYTHING


def test_a_pipelines_encoders_are_not_traced():
    class Pipeline:
        def __init__(self):
            self.transformer, self.text_encoder = Model(), Model()

    traced = [entry.path for entry in ditfuse.patch(Pipeline()).fused if entry.kind == "Block"]
    assert traced == [f"transformer.blocks.{number}" for number in range(3)]
