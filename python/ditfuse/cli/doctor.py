"""ditfuse doctor: what is installed, which backend each op takes and why, and whether each is right."""

import warnings
from typing import Any

import torch

from .. import ops
from ..errors import BackendError, DitfuseWarning, FaultyBackendError
from ..ops import _native, _tables
from ..runtime.device import choose_device
from .machine import describe_device, versions


def doctor(device: str | None = None) -> int:
    """Exits with 1 if a backend that ran gave a wrong result."""
    warnings.simplefilter("ignore", DitfuseWarning)  # The report gives the same reasons.
    chosen = choose_device(device)
    print(", ".join(f"{name} {version}" for name, version in versions().items()))
    print(f"device: {chosen} ({describe_device(chosen)})")
    for kind, summary in _native.build_info().items():
        print(f"{kind} kernels: {summary}")
    if not isinstance(module := _native.cpu_module(), str):
        print(f"cpu instruction set in use: {_native.instruction_set(module)}")
    print(*_tuning(chosen), sep="\n")
    print("\nErrors are relative to float64, for bf16 inputs, where one rounding gives about 0.002.")
    verdicts = [_report(name, arguments, chosen) for name, arguments in _samples(chosen).items()]
    print("\nAll backends that ran match the reference." if all(verdicts) else "\nA backend is WRONG: see above.")
    return 0 if all(verdicts) else 1


def _tuning(device: torch.device) -> list[str]:
    _tables.forget()
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", DitfuseWarning)
        tables = _tables.tables_for(device)
    lines = [f"tuning table: {table.path} ({len(table.races)} races)" for table in tables]
    lines = lines or ["tuning table: none, so backends are tried in a fixed order; `ditfuse tune` makes one"]
    struck = {name for table in tables for race in table.races for name in race.struck}
    return (
        lines
        + [f"  struck out of some: {', '.join(sorted(struck))}"] * bool(struck)
        + [f"  {n.message}" for n in notes]
    )


def _samples(device: torch.device) -> dict[str, list[torch.Tensor]]:
    generator = torch.Generator("cpu").manual_seed(0)

    def draw(count: int, *shape: int, dtype: torch.dtype = torch.bfloat16) -> list[torch.Tensor]:
        return list(torch.randn(count, *shape, generator=generator).to(device, dtype))

    rows = draw(2, 2, 9, 1536)
    tables = draw(3, 2, 1536)
    heads = draw(3, 2, 9, 12, 128)
    weights = draw(2, 1536)
    angles = draw(2, 9, 64, dtype=torch.float32)
    return {
        "norm_modulate": rows[:1] + tables[:2],
        "gated_residual": rows + tables[:1],
        "residual_norm_modulate": rows + tables,
        "qk_norm": heads[:2] + weights,
        "rope": heads[:1] + angles,
        "qk_norm_rope": heads[:2] + weights + angles,
        "bias_gelu": rows[:1] + weights[:1],
        "swiglu": rows[:1] + weights[:1],
        "attention": heads,
    }


def _flat(results: Any) -> torch.Tensor:
    return torch.cat([t.flatten() for t in (results if isinstance(results, tuple) else [results])]).cpu().double()


def _report(name: str, arguments: list[torch.Tensor], device: torch.device) -> bool:
    op = getattr(ops, name)
    named = ops.default_backend(name)
    exact = _flat(op(*(tensor.cpu().double() for tensor in arguments), backend="torch"))
    preferred = ops.backend_order(name, device) if named == "auto" else (named,)
    others = ("hip" if torch.version.hip else "cuda", "triton")
    taken = None
    lines = []
    right = True
    for backend in dict.fromkeys((*preferred, *ops.backend_order(name, device), *others)):
        try:
            error = float((_flat(op(*arguments, backend=backend)) - exact).norm() / exact.norm())
        except BackendError as refusal:
            faulty = isinstance(refusal, FaultyBackendError)
            lines.append(f"  {backend:7} {'WRONG' if faulty else 'not usable'}: {str(refusal).partition(': ')[2]}")
            right &= not faulty
            continue
        matches = error < torch.finfo(torch.bfloat16).eps / 2
        lines.append(f"  {backend:7} {'ok' if matches else 'WRONG'}, error {error:.4f}")
        right &= matches
        taken = taken or (backend if backend in preferred else None)
    tuned = ", where the table has no entry" if _tables.tables_for(device) else ""
    why = f"first usable of {', '.join(preferred)}{tuned}" if named == "auto" else f"DITFUSE_BACKEND is {named}"
    print(f"\n{name}: {taken or 'none'} ({why})", *lines, sep="\n")
    return right
