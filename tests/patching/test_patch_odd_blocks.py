"""Blocks that do more than maths give their own results, however much of them can be traced."""

import dataclasses

import pytest
import torch
from tiny_models import check_fused, distance
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from unknown_model import EVERYTHING, HEADS, WIDTH, Attention, Block, add_lora, details, pair, run

import ditfuse
from ditfuse import ops
from ditfuse.patching import _capture
from support.checkpoints import randomized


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


class Forgetting(Block):
    def forward(self, x, *others):
        if not hasattr(self, "previous"):
            self.previous = x
            return super().forward(x, *others)
        x = x + self.previous
        del self.previous
        return super().forward(x, *others)


class Switching(Block):
    def forward(self, x, time, *others):
        self.mlp[0].scaling["default"] = 0
        x = x + self.mlp(x)
        self.mlp[0].scaling["default"] = 1
        return super().forward(x, time, *others)


class Listening(Block):
    heard = 0

    def forward(self, x, *others):
        return super().forward(x, *others) + self.heard


CACHE = {}


class Caching(Block):
    def forward(self, x, *others):
        return super().forward(x + CACHE.setdefault(id(self), 2 * x), *others)


class CachingIndirectly(Block):
    def forward(self, x, *others, key=id):
        return super().forward(x + CACHE.setdefault(key(self), 2 * x), *others)


def tell_the_block(model):
    for block in model.blocks:
        block.mlp[2].register_forward_hook(lambda _, x, y, block=block: setattr(block, "heard", y))


@pytest.mark.parametrize("kind", [Forgetting, Switching, Listening, Caching, CachingIndirectly])
def test_state_that_is_shared_with_layers_or_callers(kind):
    patched, plain = pair(tell_the_block if kind is Listening else add_lora, kind=kind)
    CACHE.clear()
    for call in range(3):
        x = torch.randn(2, 9, WIDTH), torch.randn(2, WIDTH), *torch.randn(2, 9, WIDTH // HEADS)
        assert distance(patched(*x), plain(*x)) < 5e-6, call
    assert len(CACHE) == 6 * (kind in (Caching, CachingIndirectly))


def test_a_trainer_that_keeps_its_adapters_outside_the_model():
    scale = torch.ones(48, requires_grad=True)

    def wrap(model):
        for layer in (block.mlp[0] for block in model.requires_grad_(False).blocks):
            layer.forward = lambda x, original=layer.forward: original(x) * scale

    with torch.enable_grad():
        ours, theirs = (torch.autograd.grad(run(model).square().sum(), scale)[0] for model in pair(wrap))
    assert torch.equal(ours, theirs)


def test_a_block_that_updates_its_input_in_place_is_traced_once(traces):
    class InPlace(Block):
        def forward(self, x, time, cos, sin):
            x += time[:, None] * self.attn(self.norm(x), cos, sin)
            x += time[:, None] * self.mlp(self.norm(x))
            return x

    patched, plain = pair(kind=InPlace)
    check_fused(run, patched, run(plain))
    assert len(traces) == 1 and details(patched)["blocks.2"] == EVERYTHING.replace("norm + modulate", "norm")


def test_arguments_in_a_dataclass():
    @dataclasses.dataclass
    class Streams:
        x: torch.Tensor

    class Packed(Block):
        def forward(self, streams):
            return streams.x + self.mlp(self.norm(streams.x))

    block, streams = randomized(Packed()), Streams(torch.randn(2, 9, WIDTH))
    expected = block(streams)
    ditfuse.patch(block)
    check_fused(lambda block: block(streams), block, expected)
    assert details(block)[""] == "norm, residual, activation"


def test_a_value_that_keeps_changing_costs_only_its_own_calls():
    class Numbered(Block):
        def forward(self, x, time, cos, sin):
            return self.norm(x) * (1 + time[:, None]) + (1.0, 2.0, 3.0)[self.number]

    patched, plain = pair(lambda m: [setattr(b, "number", n) for n, b in enumerate(m.blocks)], kind=Numbered)
    with torch._dynamo.config.patch(recompile_limit=2):
        for _ in range(2):
            check_fused(run, patched, run(plain))
    assert details(patched)["blocks.1"] == "norm + modulate"
    assert details(patched)["blocks.2"].endswith("a Python value that differs between blocks or calls")


def test_a_failure_leaves_torchs_switches_as_they_were(monkeypatch):
    class Choosing(Block):
        def forward(self, x, time, cos, sin):
            with sdpa_kernel(SDPBackend.MATH), torch.autocast("cpu", torch.bfloat16):
                return self.mlp(x)

    patched, _ = pair(kind=Choosing)
    run(patched)
    monkeypatch.setattr(ops, "bias_gelu", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(patched)
    assert torch.backends.cuda.flash_sdp_enabled() and not torch.is_autocast_enabled("cpu")


def test_the_report_says_why_a_block_has_not_been_traced():
    patched, _ = pair()
    with torch.enable_grad():
        run(patched)
    assert details(patched)["blocks.0"] == "in its latest call, a gradient may have been needed"
    run(patched)
    assert details(patched)["blocks.0"] == EVERYTHING
