"""Each example runs and checks its own result, and the README's code runs as written."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.filterwarnings("error::ditfuse.DitfuseWarning")
@pytest.mark.parametrize("name", sorted(file.name for file in EXAMPLES.glob("*.py")))
def test_example(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert "Largest" in capsys.readouterr().out


@pytest.mark.filterwarnings("error::ditfuse.DitfuseWarning")
def test_the_readmes_code(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for block in re.findall(r"```python\n(.*?)```", (EXAMPLES.parent / "README.md").read_text(), re.DOTALL):
        exec(block, {})
    assert "x WanTransformerBlock" in capsys.readouterr().out
    assert (tmp_path / "square.mp4").stat().st_size > 1000
