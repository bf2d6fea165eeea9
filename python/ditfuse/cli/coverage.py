"""ditfuse coverage: what `patch` fuses in a tiny build of each of diffusers' transformers, as a Markdown table."""

import re
import warnings
from collections.abc import Sequence

import diffusers

from ..errors import DitfuseWarning, InputError, suggestion
from ..patching import _zoo
from ..patching._coverage import FORMULAS, Coverage, coverage_of

# Kandinsky 5 rounds q and k to bf16 whatever its dtype, and comes nearest.
_TOLERANCE = 1e-3


def coverage(models: str | None = None) -> int:
    """Exits with 1 if a patched model's result is not its original's."""
    names = [name.strip() for name in models.split(",")] if models else _zoo.NAMES
    for name in names:
        if name not in _zoo.NAMES:
            raise InputError(f"--models has {name!r}, which has no tiny build{suggestion(name, _zoo.NAMES)}")
    verbosity = diffusers.logging.get_verbosity()
    diffusers.logging.set_verbosity_error()
    try:
        return _print_table(names, were_named=bool(models))
    finally:
        diffusers.logging.set_verbosity(verbosity)


def _print_table(names: Sequence[str], were_named: bool) -> int:
    print(f"| Model | {' | '.join(FORMULAS)} | Traced |\n|{'---|' * (len(FORMULAS) + 2)}")
    results = {}
    for name in names:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The models' own, about how tiny builds call them.
                warnings.simplefilter("default", DitfuseWarning)
                results[name] = coverage_of(name)
        except InputError as error:
            if were_named:
                raise
            warnings.warn(f"{error}.", DitfuseWarning, stacklevel=1)
        else:
            print(row(name, results[name]), flush=True)
    fused = sum(bool(result.fused) for result in results.values())
    wrong = [name for name, result in results.items() if not result.error <= _TOLERANCE]
    print(f"\n{fused} of {len(results)} are fused beyond their norms, with diffusers {diffusers.__version__}.")
    print(f"WRONG results: {', '.join(wrong)}." if wrong else "Each gives its original's result.")
    return int(bool(wrong))


def row(name: str, result: Coverage) -> str:
    marks = ("x" if formula in result.fused else "-" for formula in FORMULAS)
    return f"| {re.sub(r'Transformer([23]DModel)?$', '', name) or name} | {' | '.join(marks)} | {result.route} |"
