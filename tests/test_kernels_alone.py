"""Installed with --no-deps beside torch and numpy, the kernels and their commands work. The rest says what it lacks."""

import importlib.metadata
import os
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from ditfuse import _requirements
from support import kernels_alone
from support.backends import unavailable

DECLARED = [*map(Requirement, importlib.metadata.requires("ditfuse"))]


def test_the_advice_names_what_pip_would_install():
    assert {*_requirements.RUNNER} == {needed.name for needed in DECLARED if not needed.marker}
    extra = {needed.name for needed in DECLARED if needed.marker and needed.marker.evaluate({"extra": "serve"})}
    assert {*_requirements.SERVER} == extra


def test_with_every_other_distribution_hidden(tmp_path):
    site = tmp_path / "site"
    for name, file in kernels_alone.installed_files().items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).symlink_to(file)
    kernels_alone.link_torch_and_numpy(site, sys.path)
    # -S leaves site-packages out.
    assert kernels_alone.check(tmp_path, (sys.executable, "-S"), PYTHONPATH=str(site)) == torch.__version__


@pytest.mark.slow
@pytest.mark.parametrize("which", ["installed", "oldest"])
def test_in_a_new_environment(tmp_path, which):
    search_path, version = sys.path, torch.__version__
    if which == "oldest":
        if not (folder := os.environ.get("DITFUSE_TEST_OLDEST_TORCH")):
            unavailable("DITFUSE_TEST_OLDEST_TORCH names no folder with the oldest torch")
        ((floor,),) = (needed.specifier for needed in DECLARED if needed.name == "torch")
        search_path, version = [folder, *sys.path], f"{floor.version}."
    venv.create(home := tmp_path / "venv", symlinks=True)
    python, command = home / "bin/python", home / "bin/ditfuse"
    kernels_alone.link_torch_and_numpy(Path(sysconfig.get_path("purelib", vars={"base": home})), search_path)
    wheel = kernels_alone.repacked_wheel(tmp_path)
    kernels_alone.run(tmp_path, sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)

    assert kernels_alone.check(tmp_path, (python,)).startswith(version)
    printed, said = kernels_alone.run(tmp_path, command, "generate", "--model-path", "demo", status=2)
    assert not printed and said.startswith("ditfuse: error: ditfuse generate needs") and len(said.splitlines()) == 1
