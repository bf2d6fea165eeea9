"""ditfuse doctor: what is installed, which backend each op takes and why, and whether each is right."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .. import ops
from ..errors import BackendError, DitfuseWarning, FaultyBackendError
from ..ops import _native, _tables
from ..ops._dequantize import DEQUANTIZE
from ..ops._int8_attention import INT8_ATTENTION
from ..ops._int8_product import INT8_PRODUCT
from ..runtime.device import choose_device
from .machine import describe_device, versions

_EPSILON = torch.finfo(torch.bfloat16).eps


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
    print("For 8 bits, they are relative to the reference's result from the same rounding.")
    samples = _samples(chosen)
    verdicts = [_report_exact(name, arguments, chosen) for name, arguments in samples.items()]
    verdicts += _report_eight_bits(samples["norm_modulate"][0], samples["attention"], chosen)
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


def _report_exact(name: str, arguments: list[torch.Tensor], device: torch.device) -> bool:
    op = getattr(ops, name)
    exact = op(*(tensor.cpu().double() for tensor in arguments), backend="torch")
    return _report(name, ops.default_backend(name), functools.partial(op, *arguments), exact, _EPSILON / 2, device)


def _report_eight_bits(x: torch.Tensor, heads: list[torch.Tensor], device: torch.device) -> list[bool]:
    weight = ops.Int8.of(heads[0].reshape(-1, x.shape[2])[:16])
    fp8 = ops.Fp8.of(x[0])
    calls = {
        INT8_PRODUCT: functools.partial(ops.linear, x, weight),
        INT8_ATTENTION: functools.partial(ops.attention, *heads, precision="int8"),
        DEQUANTIZE: functools.partial(ops.dequantize, fp8.values.view(torch.uint8), "e4m3", fp8.scales),
    }
    verdicts = []
    for op, call in calls.items():
        with ops.use_backend("torch"):  # So the kernels that round its inputs are checked too.
            expected = call()
        verdicts.append(_report(op.name, op.scoped_backend(), call, expected, _EPSILON, device))
    return verdicts


def _report(name: str, named: str, call: Callable, expected: Any, limit: float, device: torch.device) -> bool:
    exact = _flat(expected)
    preferred = ops.backend_order(name, device) if named == "auto" else (named,)
    others = ("hip" if torch.version.hip else "cuda", "triton")
    taken = None
    lines = []
    right = True
    for backend in dict.fromkeys((*preferred, *ops.backend_order(name, device), *others)):
        if backend in ("cuda", "hip") and name in (INT8_PRODUCT.name, DEQUANTIZE.name):  # They have no such kernel.
            continue
        try:
            error = float((_flat(call(backend=backend)) - exact).norm() / exact.norm())
        except BackendError as refusal:
            faulty = isinstance(refusal, FaultyBackendError)
            lines.append(f"  {backend:7} {'WRONG' if faulty else 'not usable'}: {str(refusal).partition(': ')[2]}")
            right &= not faulty
            continue
        matches = error < limit
        lines.append(f"  {backend:7} {'ok' if matches else 'WRONG'}, error {error:.4f}")
        right &= matches
        taken = taken or (backend if backend in preferred else None)
    tuned = ", where the table has no entry" if _tables.tables_for(device) else ""
    why = f"first usable of {', '.join(preferred)}{tuned}" if named == "auto" else f"DITFUSE_BACKEND is {named}"
    print(f"\n{name}: {taken or 'none'} ({why})", *lines, sep="\n")
    return right
