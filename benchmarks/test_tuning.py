"""What `ditfuse tune` chose against the fixed order, timed afresh wherever the two differ."""

import os
import subprocess
import sys

import pytest
import torch

from ditfuse import ops
from ditfuse.bench.problems import problems_of
from ditfuse.bench.shapes import MODELS
from ditfuse.bench.timing import Stopwatch, in_turns
from ditfuse.ops import _tables
from ditfuse.runtime.device import DTYPES


@pytest.mark.parametrize("tokens", [12, 200, None])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@torch.no_grad()
def test_the_tuned_choice_is_never_slower(device, tmp_path, report, dtype, tokens):
    model = MODELS["wan-1.3b"]
    tokens = tokens or model.tokens_on(device)
    command = [
        sys.executable,
        "-m",
        "ditfuse",
        "tune",
        "--models",
        "wan-1.3b",
        "--dtype",
        dtype,
        "--tokens",
        str(tokens),
    ]
    subprocess.run(command, env={**os.environ, "DITFUSE_CACHE_DIR": str(tmp_path)}, check=True)
    races = {(race.form, tuple(race.lengths)): race for race in _tables.Table.read(next(tmp_path.iterdir())).races}
    ratios = []
    for problem in dict.fromkeys(problems_of(model, tokens, DTYPES[dtype], device)):
        race = races.get((problem.form, problem.lengths))
        if race and race.winner != (fixed := next(iter(race.seconds))):
            contenders = problem.contest(device).contenders
            with ops.reusing_buffers():
                timings = in_turns({name: contenders[name] for name in (fixed, race.winner)}, Stopwatch(device), 31)
            ratios.append(timings[fixed].median / timings[race.winner].median)
            report(f"{problem.form}: {race.winner} in place of {fixed}, {ratios[-1]:.2f}x")
    report(f"{len(races) - len(ratios)} of {len(races)} kept the fixed choice")
    assert races and min(ratios, default=1) >= 1
