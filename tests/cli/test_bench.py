import collections
import itertools
import json
import re
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from ditfuse.bench import cases, formulas, measure, timing
from ditfuse.cli import main
from ditfuse.ops._norm import NORM


@pytest.fixture
def bench(tmp_path, capsys):
    def run(*flags, sizes=("--tokens", "24")):
        quick = ["--device", "cpu", *sizes, "--rounds", "1", "--torch-compile", "false"]
        code = main(["bench", *quick, "--output-path", str(tmp_path), *flags])
        results = [json.loads(file.read_text())["results"] for file in tmp_path.glob("*.json")]
        return code, capsys.readouterr(), results[0] if results else None

    return run


def test_table_json_and_chart(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "installed_peers", list)
    code, printed, results = bench("--models", "wan-1.3b,z-image")
    assert (code, [result["op"] for result in results[::2]]) == (0, list(cases.CASES))
    rows = {result["op"]: {row["name"]: row for row in result["rows"]} for result in results[::2]}
    assert list(rows["norm_modulate"]) == ["ditfuse auto", "ditfuse cpu", "eager", "copy"]
    _, ours, eager, copy = rows["norm_modulate"].values()
    assert ours["rate"] == pytest.approx((2 * 24 * 1536 * 2 + 2 * 1536 * 4) / ours["seconds"] / 1e9)
    assert ours["share"] == pytest.approx(copy["seconds"] / ours["seconds"])
    assert ours["speedup"] == pytest.approx(eager["seconds"] / ours["seconds"])
    work = {"attention": 4 * 24 * 24 * 1536, "sparse_attention": 2 * 24 * 24 * 1536, "linear": 2 * 24 * 1536 * 8960}
    for op, flops in work.items():
        row = rows[op]["ditfuse auto"]
        assert (row["unit"], row["rate"]) == ("TFLOP/s", pytest.approx(flops / row["seconds"] / 1e12))
    assert all("seconds" in case["ditfuse auto"] for case in rows.values())
    assert printed.out.count("ditfuse auto") == len(results)
    chart = ElementTree.parse(next(tmp_path.glob("*.svg")))
    ratios = [f"{row['speedup']:.2f}x" for result in results for row in result["rows"] if row.get("speedup")]
    assert [text.text for text in chart.findall("{*}text") if re.fullmatch(r"[\d.]+x", text.text)] == ratios


def test_a_shape_and_dtype_of_the_users_own(bench, monkeypatch):
    seen, norm = [], NORM.backends["cpu"]
    monkeypatch.setitem(NORM.backends, "cpu", norm._replace(run=lambda call: seen.append(call.x) or norm.run(call)))
    code, _, results = bench("--shape", "2,10,3,20", "--dtype", "fp16", sizes=[])
    assert (code, {result["model"] for result in results}) == (0, {"2x10x3x20"})
    assert {(x.shape, x.dtype) for x in seen} == {((2, 10, 60), torch.float16)}


@pytest.mark.parametrize(
    "flags", [["1,2,3"], ["1,2,3,5"], ["a,b,c,d"], ["1,0,3,4"], ["1,2,3,4", "--tokens", "5"]], ids=str
)
def test_a_bad_shape_is_refused(bench, flags):
    code, printed, results = bench("--shape", *flags, sizes=[])
    assert (code, results) == (2, None) and "--shape" in printed.err


def test_no_contender_always_follows_the_same_one():
    order = []
    timing.in_turns(dict.fromkeys("abcd"), lambda contender: 1.0, 31, order.append)
    after_a = collections.Counter(second for first, second in itertools.pairwise(order) if first == "a")
    assert max(after_a.values()) < 31 / 2 and order.count("b") == 31


def test_noisy_times_get_a_warning(bench, monkeypatch):
    for times, noisy in (([1.0, 1.01, 0.99], False), ([1.0, 1.3, 0.8], True)):
        clock = itertools.cycle(times)
        monkeypatch.setattr(measure, "Stopwatch", lambda device, clock=clock: lambda contender: next(clock))
        printed = bench("--ops", "rope", "--models", "z-image", "--rounds", "9")[1]
        assert ("are noisy" in printed.out) == noisy


def test_a_wrong_result_is_never_timed(bench, monkeypatch):
    wrong = NORM.backends["cpu"]._replace(run=lambda call: call.out.fill_(torch.nan))
    monkeypatch.setitem(NORM.backends, "cpu", wrong)
    code, _, (result,) = bench("--ops", "norm_modulate", "--models", "z-image")
    assert code == 1
    assert {"name": "ditfuse cpu", "note": "WRONG: relative error nan"} in result["rows"]


def test_a_kernel_that_fails_its_trial_is_wrong_too(bench, monkeypatch):
    wrong = NORM.backends["cpu"]._replace(run=lambda call: call.out.zero_(), needs_self_check=True)
    monkeypatch.setitem(NORM.backends, "cpu", wrong)
    monkeypatch.setattr(NORM, "_verdicts", {})
    code, printed, _ = bench("--ops", "norm_modulate", "--models", "z-image")
    assert code == 1 and "WRONG: on a small input" in printed.out


def test_peers_are_timed_or_their_failure_is_noted(bench, monkeypatch):
    monkeypatch.setattr(measure, "installed_peers", lambda: ["comfy-kitchen", "liger"])
    rms_adaln = SimpleNamespace(rms_adaln=lambda x, scale, shift: formulas.norm_modulate(x, scale, shift, rms=True))
    monkeypatch.setitem(sys.modules, "comfy_kitchen", rms_adaln)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.functional", None)
    code, _, (result,) = bench("--ops", "norm_modulate", "--models", "z-image")
    rows = {row["name"]: row for row in result["rows"]}
    assert (code, "seconds" in rows["comfy-kitchen"], rows["liger"]["note"][:7]) == (0, True, "failed:")


def test_an_unknown_op_is_refused(bench):
    code, printed, results = bench("--ops", "rope,softmax")
    assert (code, results) == (2, None)
    assert "'softmax'; it must be one of norm_modulate" in printed.err
