import json
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from ditfuse.bench import cases, measure
from ditfuse.cli import main
from ditfuse.ops._norm import NORM


@pytest.fixture
def bench(tmp_path, capsys):
    def run(*flags):
        quick = ["--device", "cpu", "--tokens", "24", "--rounds", "1", "--torch-compile", "false"]
        code = main(["bench", *quick, "--output-path", str(tmp_path), *flags])
        results = [json.loads(file.read_text())["results"] for file in tmp_path.glob("*.json")]
        return code, capsys.readouterr(), results[0] if results else None

    return run


def test_table_json_and_chart(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "installed_peers", list)
    code, printed, results = bench("--models", "wan-1.3b,z-image")
    assert (code, [result["op"] for result in results[::2]]) == (0, list(cases.FORMULAS))
    ours, eager, copy = results[0]["rows"]
    assert [row["name"] for row in (ours, eager, copy)] == ["ditfuse cpu", "eager", "copy"]
    assert ours["rate"] == pytest.approx((2 * 24 * 1536 * 2 + 2 * 1536 * 4) / ours["seconds"] / 1e9)
    assert ours["share"] == pytest.approx(copy["seconds"] / ours["seconds"])
    attention = results[-2]["rows"][0]
    assert (attention["unit"], attention["rate"]) == (
        "TFLOP/s",
        pytest.approx(4 * 24 * 24 * 1536 / attention["seconds"] / 1e12),
    )
    assert printed.out.count("ditfuse cpu") == 18
    assert (
        len(ElementTree.parse(next(tmp_path.glob("*.svg"))).findall("{*}rect")) == 1 + 18 * 3 + 2
    )  # Attention has SDPA as a backend too.


def test_a_wrong_result_is_never_timed(bench, monkeypatch):
    wrong = NORM.backends["cpu"]._replace(run=lambda call: call.out.fill_(torch.nan))
    monkeypatch.setitem(NORM.backends, "cpu", wrong)
    code, _, (result,) = bench("--ops", "norm_modulate", "--models", "z-image")
    assert code == 1
    assert {"name": "ditfuse cpu", "note": "WRONG: relative error nan"} in result["rows"]


def test_peers_are_timed_or_their_failure_is_noted(bench, monkeypatch):
    monkeypatch.setattr(measure, "installed_peers", lambda: ["comfy-kitchen", "liger"])
    rms_adaln = SimpleNamespace(rms_adaln=lambda x, scale, shift: cases.norm_modulate(x, scale, shift, rms=True))
    monkeypatch.setitem(sys.modules, "comfy_kitchen", rms_adaln)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.functional", None)
    code, _, (result,) = bench("--ops", "norm_modulate", "--models", "z-image")
    rows = {row["name"]: row for row in result["rows"]}
    assert (code, "seconds" in rows["comfy-kitchen"], rows["liger"]["note"][:7]) == (0, True, "failed:")


def test_an_unknown_op_is_refused(bench):
    code, printed, results = bench("--ops", "rope,softmax")
    assert (code, results) == (2, None)
    assert "'softmax'; it must be one of norm_modulate" in printed.err
