"""The oldest diffusers that pyproject.toml allows is patched as fully as the newest."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.slow
def test_every_family_on_the_oldest_diffusers(tmp_path):
    version = re.search(r'"diffusers>=([\d.]+)"', (HERE.parents[1] / "pyproject.toml").read_text())[1]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", tmp_path]
    subprocess.run([*install, "--no-deps", f"diffusers=={version}"], check=True)
    subprocess.run([*install, "httpx<1"], check=True)  # The one package that it needs and the newest does not.
    chosen = (
        "then_unpatch or projections or masks or padded_text or custom_attention or test_lora or sequential_offload"
    )
    code = f"""
import sys, diffusers, pytest
assert diffusers.__file__.startswith({str(tmp_path)!r})
sys.exit(pytest.main([{str(HERE)!r}, "-q", "-p", "no:cacheprovider", "-k", {chosen!r}]))
"""
    path = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    subprocess.run([sys.executable, "-c", code], check=True, env={**os.environ, "PYTHONPATH": path})
