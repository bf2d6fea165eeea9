"""torch.compile(backend="ditfuse"): memory that others can see, what it leaves alone, and patterns of one's own."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from rewriting_checks import BATCH, HEAD, HEADS, WIDTH, check_same, drawn, fused_in, traced

import ditfuse
from ditfuse import ops, rewriting
from ditfuse.patching import _zoo
from ditfuse.rewriting import _backend

X, TABLE, MATRIX = (BATCH, "S", WIDTH), (BATCH, 1, WIDTH), (WIDTH, WIDTH)


def layer(x):
    return F.layer_norm(x, x.shape[-1:])


def read_later(x, w, a):
    y = F.linear(x, w)
    return layer(y) * (1 + a), F.gelu(y), y.sum()


def read_later_through_a_view(x, w):
    y = F.linear(x, w)
    first = y[:, :2]
    return F.gelu(y), first * 2


def returned_on_the_way(x, a):
    y = layer(x)
    return y, y * (1 + a)


def table_changed_on_the_way(x, a):
    y = layer(x) * (1 + a)
    a.mul_(2)
    return y + a


def input_changed_on_the_way(x, a):
    y = layer(x)
    x.zero_()
    return y * (1 + a)


def written_through_a_view(x, w, a):
    y = layer(F.linear(x, w))
    y[:, :1].neg_()
    return y * (1 + a)


def expanded(x, w, a):
    return layer(F.linear(x[:1], w).expand_as(x)) * (1 + a)


def viewed_as_torch_lays_it_out(x, w):
    q = F.linear(x, w).view(BATCH, -1, HEADS, HEAD).transpose(1, 2).contiguous()
    return F.scaled_dot_product_attention(q, q, q).view(BATCH * HEADS, -1, HEAD)


def joined_and_kept(x, y, a):
    first = layer(x) * (1 + a)
    joint = torch.cat([first, layer(y)], 1)
    joint.mul_(2)
    return first, joint


def with_a_part_as_the_table(x, w):
    y = F.linear(x, w)
    return layer(y) * (1 + y[:, :1])


def parallel(x, w, out, keep=lambda k, v: ()):
    q, k, v, hidden = F.linear(x, torch.cat([w, w.T, -w, w.flip(0)])).unflatten(2, (4, HEADS, HEAD)).unbind(2)
    k = layer(k)
    attended = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v))).transpose(1, 2)
    return F.linear(torch.cat([attended.flatten(2), F.gelu(hidden.flatten(2))], 2), out), keep(k, v)


def parallel_and_cached(x, w, out):
    return parallel(x, w, out, lambda k, v: (2 * k, 2 * v))


HAZARDS = [
    (parallel, X, MATRIX, (WIDTH, 2 * WIDTH)),
    (parallel_and_cached, X, MATRIX, (WIDTH, 2 * WIDTH)),
    (read_later, X, MATRIX, TABLE),
    (read_later_through_a_view, X, MATRIX),
    (returned_on_the_way, X, TABLE),
    (table_changed_on_the_way, X, TABLE),
    (input_changed_on_the_way, X, TABLE),
    (written_through_a_view, X, MATRIX, TABLE),
    (expanded, X, MATRIX, TABLE),
    (viewed_as_torch_lays_it_out, X, MATRIX),
    (joined_and_kept, X, X, TABLE),
    (with_a_part_as_the_table, X, MATRIX),
]


@pytest.mark.parametrize("case", HAZARDS, ids=lambda case: case[0].__name__)
def test_memory_that_is_still_in_use(case, monkeypatch):
    # A large graph is not compared whole, so this must be right without that.
    monkeypatch.setattr(_backend, "graph_fault", lambda *arguments: None)
    assert fused_in(*case)


def test_parallel_branches_are_joined_where_they_were_made():
    compiled, _ = traced(parallel)
    inputs = drawn((X, MATRIX, (WIDTH, 2 * WIDTH)), 5)
    compiled(*inputs)
    with torch.profiler.profile() as profile:
        compiled(*inputs)
    assert [event.name for event in profile.events()].count("aten::cat") == 1  # Of the weights.


def test_inputs_that_come_to_share_memory():
    def block(x, y, a):
        normed = layer(y)
        x.add_(1)
        return normed * (1 + a)

    compiled, _ = traced(block)
    x, y, a = drawn((X, X, TABLE), 5)
    check_same(compiled, block, [x, y, a])
    copy = x.clone()
    torch.testing.assert_close(compiled(x, x[:], a), block(copy, copy[:], a))


def test_what_is_done_to_tokens_beyond_the_comparisons_few(monkeypatch):
    def block(x, a):
        y = layer(x)
        y[:, 50:100].neg_()
        return y * (1 + a)

    monkeypatch.setattr(_backend, "graph_fault", lambda *arguments: None)
    for dynamic in (False, True):
        check_same(torch.compile(block, backend="ditfuse", dynamic=dynamic), block, drawn((X, TABLE), 300))


def by_frame(x, a):
    frames = x.unflatten(1, (a.shape[1], -1))
    return (layer(frames) * (1 + a[:, :, None])).flatten(1, 2)


def after_the_text(x, a):
    return layer(x[:, 226:]) * (1 + a[:, :1])


def on_a_fixed_grid(x, a):
    return layer(x.view(BATCH, 21, 20, 20, WIDTH).flatten(1, 3)) * (1 + a[:, :1])


@pytest.mark.parametrize("first", [by_frame, after_the_text, on_a_fixed_grid])
def test_a_length_that_is_tied_down_is_still_compared_with_few_tokens(first, monkeypatch):
    def block(x, a):
        q = first(x, a)[:, None]
        return F.scaled_dot_product_attention(q, q, q)

    lengths = []
    monkeypatch.setattr(
        ops, "attention", lambda q, k, v, f=ops.attention, **o: lengths.append(q.shape[1]) or f(q, k, v, **o)
    )
    compiled, outcomes = traced(block)
    check_same(compiled, block, [torch.randn(BATCH, 8400, WIDTH), torch.randn(BATCH, 21, WIDTH)])
    assert outcomes[0].fused == ("norm + modulate", "attention"), outcomes[0].left
    assert max(lengths[:-1]) < 500


def test_a_widened_copy_that_is_changed_in_place():
    def block(x, a):
        return layer(x.float().mul_(a)).to(x.dtype) + x

    assert fused_in(block, X, TABLE, dtype=torch.bfloat16)


def test_a_whole_model_by_the_backends_name(monkeypatch):
    model, inputs = _zoo.build("PixArtTransformer2DModel")
    calls, fused = [], ops.residual_norm_modulate
    monkeypatch.setattr(ops, "residual_norm_modulate", lambda *a, **k: calls.append(1) or fused(*a, **k))
    compiled = torch.compile(model, backend="ditfuse")
    compiled(**inputs(0))
    calls.clear()
    torch.testing.assert_close(compiled(**inputs(0)), model(**inputs(0)), rtol=1e-4, atol=1e-5)
    assert len(calls) >= 2


def test_a_symbolic_eps():
    """As torch.compile makes it with dynamic=True."""

    def norm(x, eps):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)

    compiled, x = torch.compile(norm, backend="ditfuse", dynamic=True), torch.randn(2, 5, 8)
    for eps in (0.1, 3.0):
        torch.testing.assert_close(compiled(x, eps), norm(x, eps))


def test_gradients_are_torchs():
    x, w, a = (t.requires_grad_() for t in drawn((X, MATRIX, TABLE), 5))
    with torch.enable_grad():
        both = (torch.compile(read_later, backend="ditfuse"), read_later)
        ours, theirs = (torch.autograd.grad(f(x, w, a)[0].square().sum(), (x, w, a)) for f in both)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_float64_is_torchs():
    inputs = drawn((X, TABLE), 5, torch.float64)
    check_same(torch.compile(returned_on_the_way, backend="ditfuse"), returned_on_the_way, inputs, tolerance=0)


@pytest.fixture
def no_patterns_left(monkeypatch):
    monkeypatch.setattr(_backend, "_own_patterns", [])


def test_the_pattern_in_the_docs(no_patterns_left):
    docs = (Path(__file__).parents[2] / "docs" / "tracing.md").read_text()
    names = {}
    exec(next(code for code in re.findall(r"```python\n(.*?)```", docs, re.S) if "add_pattern" in code), names)

    def block(x, w):
        y = F.linear(x, w)
        return torch.sigmoid(y * 1.702) * y

    assert fused_in(block, X, MATRIX) == ["quick GELU"]
    rewriting.remove_pattern(names["find_quick_gelu"])
    assert fused_in(block, X, MATRIX) == []


def test_a_wrong_pattern_is_caught(no_patterns_left):
    @rewriting.add_pattern
    def wrong(node):
        is_tanh = rewriting.nodes.operation(node) == "tanh"
        return rewriting.Rewrite("tanh", torch.erf, node.args) if is_tanh else None

    def block(x):
        return layer(x.tanh())

    with pytest.warns(ditfuse.DitfuseWarning, match="tanh: its maths"):
        check_same(torch.compile(block, backend="ditfuse"), block, drawn([X], 5))


def test_a_pattern_that_fails_costs_only_speed(no_patterns_left):
    rewriting.add_pattern(lambda node: node.nothing)
    with pytest.warns(ditfuse.DitfuseWarning, match="could not be rewritten.*nothing"):
        check_same(torch.compile(layer, backend="ditfuse"), layer, drawn([X], 5), tolerance=0)
    with pytest.raises(ditfuse.InputError, match="a pattern is a function"):
        rewriting.add_pattern("gelu")
