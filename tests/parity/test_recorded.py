"""Every family against what ditfuse itself once computed; see support/recorded.py."""

import pytest
from safetensors.torch import load_file

from support import recorded

TOLERANCES = {"latents": 1e-4, "frames": 1, "audio": 1e-5}


@pytest.mark.parametrize("case", recorded.CASES)
def test_the_recorded_result(case, tmp_path):
    stored = {key.split("/")[1]: t for key, t in load_file(recorded.FILE).items() if key.startswith(f"{case}/")}
    results = recorded.results(case, tmp_path)
    assert results.keys() == stored.keys()
    for part, expected in stored.items():
        assert expected.float().std() > 10 * TOLERANCES[part], "it must not be flat"
        assert (results[part].float() - expected).abs().max() <= TOLERANCES[part], part
