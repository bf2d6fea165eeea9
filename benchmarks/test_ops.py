"""Each op at real shapes in bf16, against eager PyTorch, torch.compile of the same formula, and a copy."""

import pytest

from ditfuse.bench.cases import CASES, Case
from ditfuse.bench.shapes import MODELS, USUAL_MODELS

# Times faster than torch.compile that we must be at Wan 1.3B's shape. Elsewhere the goal is 1, for all but attention.
CPU_GOALS = {"norm_modulate": 1.5, "residual_norm_modulate": 1.5, "qk_norm_rope": 3.0}


@pytest.mark.parametrize("model", USUAL_MODELS)
@pytest.mark.parametrize("op", [name for name, kind in CASES.items() if name == kind.op != "linear"])
def test_op(race, device, op, model):
    case = Case(op, MODELS[model], device)
    rivals = {"eager": case.bind(case.kind.formula), "compile": case.compiled(), "copy": case.copy()}
    results, ratios = race(case.ours(), rivals, rounds=3 if op == "attention" else 21)
    assert case.error(results) < 2**-8
    goals = CPU_GOALS if (device.type, model) == ("cpu", "wan-1.3b") else {}
    assert ratios["compile"] >= goals.get(op, op != "attention")
