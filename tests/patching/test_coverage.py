"""diffusers' transformers are fused as the docs say, give their own results, and need no trace for a new length."""

from pathlib import Path

import pytest
import torch
from tiny_models import distance
from torch.utils._pytree import tree_leaves, tree_map_only

import ditfuse
from ditfuse.cli import main
from ditfuse.cli.coverage import row
from ditfuse.patching import _coverage, _zoo

TABLE = (Path(__file__).parents[2] / "docs" / "tracing.md").read_text().partition("## Coverage")[2].splitlines()
MAIN = ["MiniMaxH3", "LTX2Video", "HunyuanVideo15", "CogVideoX", "Cosmos"]
MAIN = [f"{name}Transformer3DModel" for name in MAIN]
MAIN += [f"{name}Transformer2DModel" for name in ("QwenImage21", "Krea2", "Flux3", "SD3", "Chroma", "Sana")]
# Their own code depends on the length: to pad it for FlexAttention, and to loop over it.
BRANCHING = {"Kandinsky6SRTransformer3DModel", "SanaWMTransformer3DModel"}
# The first rounds q and k to bf16. In the second, a change of 1e-7 in the input moves the result by 1e-5.
TOLERANCES = {"Kandinsky5Transformer3DModel": 1e-3, "SanaWMTransformer3DModel": 3e-4}


def flat(results):
    return torch.cat([t.flatten() for t in tree_leaves(results) if isinstance(t, torch.Tensor)])


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::UserWarning:diffusers", "ignore::FutureWarning")
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in MAIN)) for n in _zoo.NAMES])
def test_each_model(name, traces):
    result = _coverage.coverage_of(name)
    assert row(name, result) in TABLE
    assert result.error < TOLERANCES.get(name, 2e-6)
    assert name not in MAIN or (result.route == "whole" and {"modulate", "residual"} <= {*result.fused})

    model, inputs = _zoo.build(name)
    expected, count = flat(model(**inputs(1))), len(traces)
    ditfuse.patch(model)
    assert distance(flat(model(**inputs(1))), expected) < TOLERANCES.get(name, 2e-6)
    assert len(traces) == count or name in BRANCHING
    ditfuse.unpatch(model)
    assert torch.equal(flat(model(**inputs(1))), expected)


def test_at_least_35_are_fused_beyond_their_norms():
    assert sum("| x |" in line for line in TABLE) >= 35
    assert sum(line.startswith("| ") for line in TABLE) == 1 + len(_zoo.NAMES)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::FutureWarning")
@pytest.mark.parametrize("name", MAIN)
def test_16_bit_error_is_no_larger_than_the_originals(name):
    def run(dtype):
        given = (tree_map_only(torch.Tensor, lambda t: cast(t, dtype), inputs(extra)) for extra in range(4))
        return flat([model(**arguments) for arguments in given])

    def cast(tensor, dtype):
        return tensor.bfloat16().to(dtype) if tensor.is_floating_point() else tensor

    model, inputs = _zoo.build(name)
    torch.nn.Module.to(model, torch.bfloat16)
    original = run(torch.bfloat16)
    ditfuse.patch(model)
    result = run(torch.bfloat16)
    ditfuse.unpatch(model)
    torch.nn.Module.to(model, torch.float32)
    exact = run(torch.float32)
    assert result.dtype == original.dtype
    assert distance(result, exact) < 1.1 * distance(original, exact)


def test_the_command(capsys, monkeypatch):
    assert main(["coverage", "--models", "DiTTransformer2DModel,WanTransformer3DModel"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 7 and all(line in TABLE for line in lines[:4])
    assert lines[5].startswith("2 of 2 are fused beyond their norms")

    assert main(["coverage", "--models", "SD3Transformer"]) == 2
    assert "SD3Transformer2DModel" in capsys.readouterr().err

    monkeypatch.setattr(_coverage, "patch", lambda model: model.proj_out.bias.add_(1))
    assert main(["coverage", "--models", "WanTransformer3DModel"]) == 1
    assert "WRONG results: WanTransformer3DModel" in capsys.readouterr().out
