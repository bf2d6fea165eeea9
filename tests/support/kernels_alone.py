"""A folder with torch, numpy and nothing else, and the checks that ditfuse must pass beside it."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import ditfuse.triton_kernels
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import ditfuse

SCRIPT = Path(__file__).with_name("use_kernels_alone.py")


def link_torch_and_numpy(site, search_path):
    """With what they require themselves, each from the first folder of `search_path` that has it."""
    found = importlib.metadata.distributions(path=list(map(str, search_path)))
    installed = {canonicalize_name(distribution.name): distribution for distribution in reversed([*found])}
    waiting, seen = [Requirement("torch"), Requirement("numpy")], set()
    while waiting:
        wanted = waiting.pop()
        if str(wanted) in seen:
            continue
        seen.add(str(wanted))
        distribution = installed[canonicalize_name(wanted.name)]
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
        for needed in map(Requirement, distribution.requires or ()):
            if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras)):
                waiting.append(needed)


def installed_files():
    """The importable ditfuse, compiled modules included, by each file's place in a wheel."""
    packages = {"ditfuse": ditfuse, "ditfuse/triton_kernels": ditfuse.triton_kernels}
    files = {}
    for name, package in packages.items():
        folder = Path(package.__file__).parent
        files |= {f"{name}/{file.relative_to(folder)}": file for file in folder.rglob("*") if file.is_file()}
    return files


def repacked_wheel(folder):
    """The installed package as a wheel again, which spares compiling it. test_packaging.py builds real ones."""
    (distribution,) = (d for d in importlib.metadata.distributions(name="ditfuse") if d.read_text("WHEEL"))
    stem = f"ditfuse-{distribution.version}"
    with zipfile.ZipFile(wheel := folder / f"{stem}-py3-none-any.whl", "w") as archive:
        for name, file in installed_files().items():
            if "__pycache__" not in name:
                archive.write(file, name)
        for name in ("METADATA", "WHEEL", "entry_points.txt"):
            archive.writestr(f"{stem}.dist-info/{name}", distribution.read_text(name))
        archive.writestr(f"{stem}.dist-info/RECORD", "")
    return wheel


def run(folder, *command, status=0, **variables):
    """What it printed, to stdout and to stderr."""
    # Without bytecode, each process would compile torch's Python again.
    dropped = "PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "TRITON_INTERPRET"
    inherited = {name: value for name, value in os.environ.items() if name not in dropped}
    environment = {**inherited, "DITFUSE_CACHE_DIR": str(folder / "cache"), **variables}
    result = subprocess.run([*map(str, command)], cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == status, (result.stdout + result.stderr)[-4000:]
    return result.stdout, result.stderr


def check(folder, python=(sys.executable,), **variables):
    """Returns the version of the torch that was used."""
    printed, _ = run(folder, *python, shutil.copy(SCRIPT, folder), **variables)
    assert "norm_modulate: cpu" in printed and "All backends that ran match" in printed
    assert "diffusers not installed" in printed
    assert len(list(folder.glob("outputs/bench*.json"))) == len(list(folder.glob("cache/**/*.json"))) == 1
    return printed.splitlines()[-1]
