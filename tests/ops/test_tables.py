"""How dispatch reads the tables that `tune` writes."""

import json
import time
import warnings

import pytest
import torch

from ditfuse import ops
from ditfuse.errors import DitfuseWarning
from ditfuse.ops import _linear, _tables
from ditfuse.ops._attention import ATTENTION
from ditfuse.ops._tables import Race
from support import checks, libraries
from support.tuning import write_table

FORM = "attention q:float32 k:float32 v:float32 16"
# As format version 1 was first written. Every later release must read it.
VERSION_1 = """{"format_version": 1, "key": {"device": "NVIDIA H100 80GB HBM3, sm_90", "kernel source": "0"},
 "races": [{"form": "attention q:bfloat16 k:bfloat16 v:bfloat16 128", "lengths": [393120, 32760],
            "seconds": {"cudnn": 2.0, "hopper": 1.0}, "winner": "hopper", "struck": {"triton": "it hung"}}],
 "costs": [{"form": "cost of fp8 bfloat16 1536", "lengths": [32760], "seconds": {"exact": 2.0, "approximate": 1.0}}]}"""


def race(winner, tokens=40, struck=(), form=FORM):
    return Race(form, [2 * tokens, max(tokens, 128)], {winner: 1.0}, winner, dict.fromkeys(struck, "it hung"))


@pytest.fixture(autouse=True)
def taken(tuning_folder, monkeypatch):
    """tokens -> the backend that ran such a call"""
    seen = []
    for name in ("cpu", "sdpa"):
        backend = ATTENTION.backends[name]

        def run(call, name=name, run=backend.run):
            seen.append(name)
            run(call)

        monkeypatch.setitem(ATTENTION.backends, name, backend._replace(run=run, outpaced=lambda call: False))

    def attend(tokens=40, **options):
        seen.clear()
        ATTENTION.forget_launches()
        ops.attention(*torch.randn(3, 1, tokens, 2, 16), **options)
        return seen[-1] if seen else "torch"

    return attend


def test_the_nearest_measurement_within_reach_decides(taken, monkeypatch):
    assert taken() == "cpu"
    write_table(race("sdpa", 40), race("cpu", 100))
    monkeypatch.setattr(time, "perf_counter", None)  # Nothing is timed during a request.
    assert [taken(tokens) for tokens in (9, 10, 40, 63, 64, 400)] == ["cpu", "sdpa", "sdpa", "sdpa", "cpu", "cpu"]
    assert taken(causal=True) == "cpu"
    with ops.use_backend("cpu"):
        assert taken() == "cpu"


def test_what_was_struck_out_is_left_out(taken):
    write_table(race("torch", struck=["cpu"]))
    assert taken() == "sdpa"
    write_table(race("torch", struck=["cpu", "sdpa"]))
    assert taken() == "torch"


@pytest.mark.parametrize("winner", ["flash", "hopper", "from a later release"])
def test_a_winner_that_cannot_run_here_is_passed_over(taken, winner):
    write_table(race(winner))
    assert taken() == "cpu"


def test_a_table_cannot_choose_the_lossy_backend(monkeypatch):
    used = libraries.install(monkeypatch, "sm_89", ["sage 2"])
    write_table(race("sage", form="attention q:float16 k:float16 v:float16 64"))
    ops.attention(*torch.randn(3, 1, 40, 2, 64).half())
    assert set(used) == {"flash"}


def test_the_users_table_comes_before_the_shipped_one(taken, tmp_path, monkeypatch):
    monkeypatch.setattr(_tables, "SHIPPED", tmp_path / "shipped")
    write_table(race("sdpa"), race("sdpa", 1000), folder=_tables.SHIPPED, torch="another version")
    assert taken() == "sdpa"
    write_table(race("cpu"))
    assert (taken(), taken(500)) == ("cpu", "sdpa")
    write_table(race("sdpa", 1000), folder=_tables.SHIPPED, **{"kernel source": "older"})
    assert taken(500) == "cpu"


@pytest.mark.parametrize("changed", ["torch", "kernel source", "instruction set"])
def test_a_stale_table_costs_one_note(taken, changed):
    write_table(race("sdpa"), **{changed: "older"})
    with pytest.warns(DitfuseWarning, match=f"is not used: it was made with another {changed};") as caught:
        assert (taken(), taken(41)) == ("cpu", "cpu")
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        write_table(race("sdpa"))
        assert taken() == "sdpa"


def _with(**fields):
    return lambda stored: json.dumps({**stored, "races": [{**stored["races"][0], **fields}]}).encode()


DAMAGE = {
    "empty": lambda stored: b"",
    "cut off": lambda stored: json.dumps(stored).encode()[:150],
    "not text": lambda stored: b"\xff\xfe\x00\x80\x81",
    "a list": lambda stored: b"[]",
    "nested": lambda stored: b"[" * 100_000,
    "newer": lambda stored: json.dumps({**stored, "format_version": 2}).encode(),
    "races that are words": lambda stored: json.dumps({**stored, "races": ["sdpa"]}).encode(),
    "a length of 0": _with(lengths=[0, 40]),
    "lengths as text": _with(lengths="80"),
    "a length that is NaN": _with(lengths=[80, float("nan")]),
    "times as a list": _with(seconds=[1]),
    "no struck": _with(struck=None),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_table_costs_one_note(taken, damage):
    path = write_table(race("sdpa"))
    path.write_bytes(DAMAGE[damage](json.loads(path.read_text())))
    with pytest.warns(DitfuseWarning, match="cannot be read, and is not used") as caught:
        assert (taken(), taken(41)) == ("cpu", "cpu")
    assert len(caught) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_that_an_editor_saved(taken, encoding):
    path = write_table(race("sdpa"))
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert taken() == "sdpa"


def test_format_version_1(tmp_path):
    (tmp_path / "old.json").write_text(VERSION_1)
    table = _tables.Table.read(tmp_path / "old.json")
    assert json.loads(table.as_json()) == json.loads(VERSION_1)
    assert _tables.nearest(table.races, table.races[0].form, (393120, 30000)).winner == "hopper"


@torch.no_grad()
def test_products_follow_the_table_where_they_can(monkeypatch):
    x, weight, bias, blas = checks.random(1, 9, 8), checks.random(6, 8), checks.random(6), []
    real = _linear._blas
    monkeypatch.setattr(_linear, "_blas", lambda *arguments: blas.append(arguments) or real(*arguments))
    write_table(Race("linear float32 8-to-6 bias gelu", [9], {}, "onednn/gelu", {}))
    exact = torch.nn.functional.gelu(x @ weight.T + bias, approximate="tanh")
    torch.testing.assert_close(ops.linear(x, weight, bias, gelu=True), exact)
    assert not blas
    torch.testing.assert_close(ops.linear(x, weight.T.contiguous().T, bias, gelu=True), exact)
    assert blas
