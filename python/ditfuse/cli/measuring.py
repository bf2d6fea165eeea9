"""The flags of `bench` and `tune`."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..options import option, parse_value
from ..options.parsers import boolean, choice, nonblank, number, path


def _shape(value: Any) -> tuple[int, ...]:
    sizes = tuple(map(number(1, 2**20, whole=True), str(value).replace("x", ",").split(",")))
    if len(sizes) != 4 or sizes[3] % 2:
        raise ValueError("batch,tokens,heads,head size, such as 1,4096,24,128, with an even head size")
    return sizes


@dataclass(frozen=True)
class MeasuringOptions:
    device: str | None = option(nonblank, "cpu, cuda or cuda:N (default: a GPU if present)")
    ops: str | None = option(nonblank, "such as attention,linear,norm_modulate (default: all)")
    models: str | None = option(nonblank, "such as flux.1,wan-5b (default: wan-1.3b,wan-14b,z-image,qwen-image)")
    tokens: int | None = option(number(1, 2**20, whole=True), "instead of each model's own count")
    dtype: str = option(choice("bf16", "fp16", "fp32"), "bf16 (default), fp16 or fp32", "bf16")


@dataclass(frozen=True)
class TuneOptions(MeasuringOptions):
    time_limit: float = option(number(1, 10**6), "seconds for a kernel to compile and run once (default 120)", 120)


@dataclass(frozen=True)
class BenchOptions(MeasuringOptions):
    shape: tuple[int, ...] | None = option(_shape, "your own, in place of the models': batch,tokens,heads,head size")
    rounds: int | None = option(
        number(1, 1000, whole=True), "timed calls of each (default 15; 3 for products on a CPU)"
    )
    torch_compile: bool = option(boolean, "also time torch.compile (default true)", True)
    hopper: bool = option(boolean, "also time the Hopper attention kernel, which has yet to pass on a card", False)
    output_path: Path = option(path, "the folder for the JSON file and the chart (default: outputs)", Path("outputs"))


def chosen_names(name: str, listed: str | None, known: Collection[str], default: Iterable[str]) -> list[str]:
    return [parse_value(name, choice(*known), item.strip()) for item in listed.split(",")] if listed else list(default)
