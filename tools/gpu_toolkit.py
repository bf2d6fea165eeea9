"""For setup.py: finds a GPU toolkit, chooses architectures, and turns the CUDA sources into HIP."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

SWITCH = "DITFUSE_GPU"
USUAL_CUDA_HOME = Path("/usr/local/cuda")
DEFAULT_CUDA = "8.0 8.9 9.0+PTX"
DEFAULT_HIP = "gfx90a gfx942"
_CUDA_NAMES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


class Plan(NamedTuple):
    platform: str  # "cuda" or "hip"
    compiler: Path
    architectures: list[str]  # as CMake spells them
    reason: str

    def __str__(self) -> str:
        names = [re.sub(r"(\w+)-real", r"sm_\1", re.sub(r"(\w+)-virtual", r"PTX \1", a)) for a in self.architectures]
        return f"{self.platform.upper()} for {', '.join(names)} ({self.reason})"


def _printed(*command: str | Path) -> str:
    """What a tool prints, or nothing if it is absent or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _first_program(*candidates: str | Path | None) -> Path | None:
    return next((Path(found) for name in candidates if name and (found := shutil.which(name))), None)


def rocm_root() -> Path:
    return Path(os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or "/opt/rocm")


def find_nvcc() -> Path | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return _first_program(os.environ.get("CUDACXX"), home and f"{home}/bin/nvcc", "nvcc", USUAL_CUDA_HOME / "bin/nvcc")


def find_hip_compiler() -> Path | None:
    return _first_program(os.environ.get("HIPCXX"), rocm_root() / "llvm/bin/clang++")


def cuda_architectures(listed: str) -> list[str]:
    """From TORCH_CUDA_ARCH_LIST's spelling to CMake's."""
    architectures = []
    for entry in re.split(r"[;,\s]+", listed.strip("; ,")):
        if entry in _CUDA_NAMES:
            architectures += cuda_architectures(_CUDA_NAMES[entry])
        elif parts := re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry):
            architectures += [f"{parts[1]}{parts[2]}-{kind}" for kind in ("real", "virtual")[: 2 if parts[3] else 1]]
        else:
            raise SystemExit(f"ditfuse: TORCH_CUDA_ARCH_LIST has {entry!r}; write entries such as 8.0 or 9.0+PTX")
    return list(dict.fromkeys(architectures))


def _cuda_plan(nvcc: Path) -> Plan | str:
    plan = _listed_or_installed(nvcc)
    release = re.search(r"release (\d+)", _printed(nvcc, "--version"))
    if isinstance(plan, str) or (release and int(release[1]) < 12):
        return plan
    # sm_90a runs on the same GPUs as sm_90, and has the Hopper kernel's instructions too.
    architectures = ["90a-real" if name == "90-real" else name for name in plan.architectures]
    return plan._replace(architectures=list(dict.fromkeys(architectures)))


def _listed_or_installed(nvcc: Path) -> Plan | str:
    if listed := os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip():
        return Plan("cuda", nvcc, cuda_architectures(listed), "from TORCH_CUDA_ARCH_LIST")
    capabilities = _printed("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    installed = sorted({int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", capabilities)})
    if not installed:
        return Plan("cuda", nvcc, cuda_architectures(DEFAULT_CUDA), "the default list, as no GPU was found")
    known = set(map(int, re.findall(r"compute_(\d+)", _printed(nvcc, "--list-gpu-arch"))))
    architectures = []
    for gpu in installed:
        # For a GPU newer than the toolkit, the driver compiles the newest PTX.
        if older := [arch for arch in known if arch <= gpu]:
            architectures.append(f"{gpu}-real" if gpu in known else f"{max(older)}-virtual")
    if not architectures:
        return f"this nvcc cannot build for the installed sm_{installed[0]}"
    return Plan("cuda", nvcc, list(dict.fromkeys(architectures)), "the installed GPUs")


def _hip_plan(compiler: Path) -> Plan:
    if listed := os.environ.get("PYTORCH_ROCM_ARCH", "").strip("; ,"):
        return Plan("hip", compiler, re.split(r"[;,\s]+", listed), "from PYTORCH_ROCM_ARCH")
    agents = _printed(rocm_root() / "bin/rocm_agent_enumerator") or _printed(compiler.with_name("amdgpu-arch"))
    if installed := sorted(set(re.findall(r"gfx[1-9]\w+", agents))):
        return Plan("hip", compiler, installed, "the installed GPUs")
    return Plan("hip", compiler, DEFAULT_HIP.split(), "the default list, as no GPU was found")


def choose() -> Plan | str:
    """What to build, or why nothing."""
    wanted = os.environ.get(SWITCH) or "auto"
    if wanted not in ("auto", "cuda", "hip", "none"):
        raise SystemExit(f"ditfuse: {SWITCH} is {wanted!r}; it must be auto, cuda, hip or none")
    if wanted == "none":
        return f"{SWITCH} is none"
    nvcc, hip_compiler = find_nvcc(), find_hip_compiler()
    plans = [_cuda_plan(nvcc)] if nvcc and wanted != "hip" else []
    plans += [_hip_plan(hip_compiler)] if hip_compiler and wanted != "cuda" else []
    if not plans and wanted != "auto":
        raise SystemExit(f"ditfuse: {SWITCH} is {wanted}, but that toolkit was not found")
    # With both toolkits, the one that has a GPU or a list of its own wins.
    plans.sort(key=lambda plan: isinstance(plan, str) or plan.reason.startswith("the default"))
    return plans[0] if plans else "neither nvcc nor ROCm was found"


def hipify(sources: Path, folder: Path) -> list[Path]:
    """Copy `sources` to `folder` as HIP, and return the files to compile."""
    shutil.copytree(sources, folder)
    files = sorted([*folder.glob("gpu/*.cu"), *folder.glob("*/*.cuh")])
    if perl := _first_program("hipify-perl", rocm_root() / "bin/hipify-perl"):
        for file in files:
            file.write_bytes(subprocess.run([perl, file], stdout=subprocess.PIPE, check=True).stdout)
        return [file for file in files if file.suffix == ".cu"]
    try:
        from torch.utils.hipify import hipify_python
    except ImportError:
        advice = f"put ROCm's hipify-perl on PATH, install with --no-build-isolation, or set {SWITCH}=none"
        raise SystemExit(f"ditfuse: ROCm was found but no hipify; {advice}") from None
    where = str(folder)
    results = hipify_python.hipify(
        project_directory=where,
        output_directory=where,
        header_include_dirs=[where],
        includes=[f"{where}/*"],
        extra_files=list(map(str, files)),
        is_pytorch_extension=True,
        hipify_extra_files_only=True,
        show_progress=False,
    )
    return [Path(results[str(file)].hipified_path or file) for file in files if file.suffix == ".cu"]
