"""Every option, once: its type, limits and help serve Python keywords, flags and config files alike.

The command line's --help reads this, so it must not import torch.
"""

import dataclasses
import numbers
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from ..errors import InputError, suggestion
from .unsupported import UNSUPPORTED

MAX_TEXT = 100_000
MAX_SEED = 2**63 - 1
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}

# Turns a Python value or a flag's text into the option's value, or raises ValueError with what would be accepted.
Parser = Callable[[Any], Any]


def boolean(value: Any) -> bool:
    if str(value).lower() not in _TRUTH:
        raise ValueError("true or false")
    return _TRUTH[str(value).lower()]


def text(value: Any) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or len(value) > MAX_TEXT:
        raise ValueError(f"text of at most {MAX_TEXT:,} characters")
    if any("\ud800" <= character <= "\udfff" or character == "\0" for character in value):
        raise ValueError("valid UTF-8 text")
    return value


def nonblank(value: Any) -> str:
    if not text(value).strip():
        raise ValueError("text that is not blank")
    return text(value)


def number(low: float, high: float, whole: bool = False) -> Parser:
    accepted = f"a {'whole ' * whole}number from {low} to {high}"

    def parse(value: Any) -> float:
        try:
            if isinstance(value, bool) or not isinstance(value, (str, numbers.Real)):
                raise ValueError
            parsed = int(value) if whole else float(value)  # type: ignore[arg-type]
            if parsed != parsed or (not isinstance(value, str) and parsed != value):
                raise ValueError
        except (ValueError, OverflowError):
            raise ValueError(accepted) from None
        if not low <= parsed <= high:
            raise ValueError(f"{accepted} (nearest: {min(max(parsed, low), high)})")
        return parsed

    return parse


def choice(*names: str, **synonyms: str) -> Parser:
    def parse(value: Any) -> str:
        name = synonyms.get(str(value).lower(), str(value).lower())
        if name not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return name

    return parse


def option(parse: Parser, help: str, default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "help": help})


_precision = choice("bf16", "fp16", "fp32", bfloat16="bf16", float16="fp16", float32="fp32")


def _one_precision(value: Any) -> str:
    """SGLang takes a list, with an entry for each text encoder."""
    return _precision(value[0] if isinstance(value, (list, tuple)) and len(value) == 1 else value)


@dataclass(frozen=True)
class EngineOptions:
    """Model and engine"""

    revision: str | None = option(nonblank, "branch, tag or commit of a Hub model")
    model_id: str | None = option(nonblank, "whose defaults to use (default: told from the checkpoint)")
    device: str | None = option(lambda value: nonblank(str(value)), "cpu, cuda or cuda:N (default: a GPU if present)")
    dit_precision: str = option(_precision, "bf16 (default), fp16, or fp32, which the other parts then follow", "bf16")
    vae_precision: str = option(_precision, "fp32 (default), bf16 or fp16", "fp32")
    text_encoder_precisions: str | None = option(_one_precision, "bf16 (default), fp16 or fp32")
    text_encoder_cpu_offload: bool | None = option(
        boolean, "keep the text encoder off the device while sampling (default: if it is over 1 GiB)"
    )
    vae_tiling: bool = option(boolean, "decode in tiles: less memory, slightly different pixels", False)
    kernel_backend: str | None = option(
        choice("auto", "cuda", "hip", "triton", "cpu", "torch"), "auto (default), cuda, hip, triton, cpu or torch"
    )
    attention_backend: str | None = option(
        choice(
            "auto",
            "cuda",
            "hip",
            "triton",
            "cpu",
            "torch",
            "sdpa",
            "cudnn",
            "flash",
            "aiter",
            "sage",
            torch_sdpa="sdpa",
            torch_cudnn_sdpa="cudnn",
            fa="flash",
            sage_attn="sage",
        ),
        "for attention alone: those, or sdpa, cudnn, flash, aiter, or sage (lossy)",
    )


@dataclass(frozen=True)
class SamplingOptions:
    """Sampling (defaults depend on the model)"""

    negative_prompt: str = option(text, "what guidance steers away from")
    height: int = option(number(1, 8192, whole=True), "in pixels; for Wan a multiple of 16")
    width: int = option(number(1, 8192, whole=True), "in pixels; for Wan a multiple of 16")
    num_frames: int = option(number(1, 4093, whole=True), "for Wan 1, 5, 9, ...")
    fps: int = option(number(1, 240, whole=True), "playback rate")
    num_inference_steps: int = option(number(1, 1000, whole=True), "denoising steps")
    guidance_scale: float = option(number(0, 100), "classifier-free guidance; 1 or less turns it off")
    flow_shift: float | None = option(number(0.01, 100), "overrides the shift in the checkpoint's scheduler")
    seed: int = option(number(0, MAX_SEED, whole=True), "default 42; further outputs of a prompt count up from it", 42)
    num_outputs_per_prompt: int = option(number(1, 1000, whole=True), "default 1", 1)


Options = TypeVar("Options")


def label(name: str) -> str:
    return "--" + name.replace("_", "-")


def option_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def parse_value(name: str, parse: Parser, value: Any) -> Any:
    try:
        return parse(value)
    except ValueError as accepted:
        shown = repr(value) if len(repr(value)) <= 60 else repr(value)[:57] + "..."
        raise InputError(f"{name} ({label(name)}) is {shown}; it must be {accepted}") from None


def updated(options: Options, given: Mapping[str, Any]) -> Options:
    """`options` with the given values, each checked. None leaves an option as it is."""
    parsers = {field.name: field.metadata["parse"] for field in dataclasses.fields(options)}  # type: ignore[arg-type]
    for name in given:
        if name not in parsers:
            refuse(name, given[name], list(parsers))
    changes = {n: parse_value(n, parsers[n], v) for n, v in given.items() if n in parsers and v is not None}
    return dataclasses.replace(options, **changes)  # type: ignore[type-var]


def refuse(name: str, value: Any, known: list[str]) -> None:
    """Raise for an option that has no effect here, unless its value asks for what ditfuse does anyway."""
    if name in UNSUPPORTED:
        harmless, reason = UNSUPPORTED[name]
        spelled = str(value).lower().removesuffix(".0")
        if value is None or spelled in harmless or ("false" in harmless and _TRUTH.get(spelled) is False):
            return
        accepted = f" (only {' or '.join(harmless)} is accepted)" if harmless else ""
        raise InputError(f"{name} ({label(name)}) is not supported: {reason}{accepted}")
    for kind, home in ((EngineOptions, "ditfuse.load"), (SamplingOptions, "generate")):
        if name in option_names(kind):
            raise InputError(f"{name} is an option of {home}(...)")
    raise InputError(f"there is no option {name}{suggestion(name, known)}")
