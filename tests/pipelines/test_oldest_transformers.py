"""The oldest transformers that pyproject.toml allows reads and encodes prompts as the newest does."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support import recorded
from support.backends import unavailable

HERE = Path(__file__).parent
# Between them they have every network that comes from transformers.
CASES = ["wan2.1-i2v", "qwen-image", "z-image", "flux.1-dev", "flux.2-dev", "flux.2-klein-base", "ming"]
CASES += ["qwen-image-edit-2511"]
PROGRAM = """
import sys
from pathlib import Path

sys.modules["kernels"] = None  # transformers imports it if it is installed, and old releases cannot use new ones.
import pytest

version, root, *cases = sys.argv[1:]
tests = ["test_tokenizing.py", "test_released_prompts.py::test_each_family"]
failed = pytest.main([*tests, "-qs", "-m", "", "-p", "no:cacheprovider", f"--basetemp={root}/pytest"])

import torch, transformers
from support import recorded

assert transformers.__version__.startswith(version + "."), transformers.__version__
torch.save({case: recorded.generated(case, Path(root, case))["latents"] for case in cases}, Path(root, "latents.pt"))
sys.exit(failed)
"""


@pytest.mark.slow
def test_prompts_on_the_oldest_transformers(tmp_path):
    variable = "DITFUSE_TEST_OLDEST_TRANSFORMERS"
    folder = os.environ.get(variable) or unavailable(f"{variable} is not set")
    version = re.search(r'"transformers>=(\d+\.\d+)', (HERE.parents[1] / "pyproject.toml").read_text())[1]
    # Made here, since their values are drawn from their tensors' names, and each release has its own.
    for case in CASES:
        recorded.checkpoint(case, tmp_path / case)
    path = os.pathsep.join(filter(None, (os.path.abspath(folder), str(HERE.parent), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, "-c", PROGRAM, version, tmp_path, *CASES]
    # The newest huggingface_hub registers a plugin that the one in that folder lacks.
    environment = {**os.environ, "PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run(command, check=True, cwd=HERE, env=environment)
    stored = load_file(recorded.FILE)
    expected = {case: stored[f"{case}/latents"] for case in CASES}
    torch.testing.assert_close(torch.load(tmp_path / "latents.pt"), expected, rtol=0, atol=1e-4)
