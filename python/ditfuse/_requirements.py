"""What each part of ditfuse needs, for an installation that was made without its dependencies."""

import importlib.util
from collections.abc import Iterable

from .errors import MissingPackageError

KERNELS = ("torch", "numpy")
RUNNER = (
    *KERNELS,
    "accelerate",
    "av",
    "diffusers",
    "ftfy",
    "huggingface_hub",
    "pillow",
    "psutil",
    "pyyaml",
    "safetensors",
    "tokenizers",
    "tqdm",
    "transformers",
)
SERVER = ("fastapi", "filelock", "prometheus-client", "pydantic", "python-multipart", "starlette", "uvicorn")
_MODULES = {"pillow": "PIL", "pyyaml": "yaml"}


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(_MODULES.get(package, package.replace("-", "_"))) is not None
    except ImportError:
        return False


def require(what: str, packages: Iterable[str]) -> None:
    """Names all that are missing at once, and imports none."""
    if missing := [package for package in packages if not _is_installed(package)]:
        extra = ", or install ditfuse with its extra, as 'ditfuse[serve]'" if {*missing} & {*SERVER} else ""
        raise MissingPackageError(f"{what} needs more than is installed; run `pip install {' '.join(missing)}`{extra}")
