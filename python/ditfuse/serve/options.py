"""The server's flags. The command line's --help reads this, so it must not import torch."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..options import MAX_SEED, MAX_SIDE, SamplingOptions, option
from ..options.fields import parsers_of
from ..options.parsers import MAX_TEXT, boolean, byte_count, choice, nonblank, number, path, several

KEY_VARIABLE = "DITFUSE_API_KEY"


def _key(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch("[!-~]+", value):
        raise ValueError("ASCII text with no spaces, so that it fits in a header")
    return value


def _host_name(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w-]+(\.[\w-]+)*\.?", value, re.ASCII):
        raise ValueError("a host name with no scheme or port, such as gpu.lan")
    return value.lower().removesuffix(".")


def _up_to(highest: int, help: str, default: int | None = None) -> Any:
    return option(number(1, highest, whole=True), help + f" (default {default})" * bool(default), default)


@dataclass(frozen=True)
class AccessOptions:
    """Server"""

    host: str = option(nonblank, "default 127.0.0.1; beyond loopback, it needs --api-key", "127.0.0.1")
    port: int = option(number(0, 65535, whole=True), "default 30000; 0 takes a free one", 30000)
    api_key: str | None = option(_key, f"clients must send it as a bearer token (default: ${KEY_VARIABLE})")
    allow_unauthenticated: bool = option(boolean, "serve beyond loopback, or under any name, with no key", False)
    allowed_hosts: tuple[str, ...] = option(several(_host_name), "more names that it answers to with no key", ())
    webui: bool = option(boolean, "serve a page at /", False)
    webui_port: int | None = option(number(0, 65535, whole=True), "serve the page and the API on this port too")
    served_model_name: str | None = option(nonblank, "the name that clients see (default: the model's id)")
    default_seed: int = option(number(-1, MAX_SEED, whole=True), "for requests with none: 42, or -1 to draw one", 42)
    lora_dir: Path | None = option(path, "the folder of LoRA files that clients may choose from")
    output_path: Path = option(path, "where jobs are kept (default: outputs/server)", Path("outputs/server"))
    log_level: str = option(choice("info", "warning", "error"), "info (default) logs each job", "info")


@dataclass(frozen=True)
class Limits:
    """Limits"""

    max_queue_size: int = _up_to(10_000, "jobs that may wait, beside the one that runs", 16)
    max_disk: int = option(byte_count, "for stored jobs; the oldest make way (default 10GiB)", 10 * 2**30)
    max_stored_jobs: int = _up_to(10**6, "the same, as a count", 1000)
    max_body_mib: int = _up_to(64, "of a request with an upload", 20)
    max_image_pixels: int = _up_to(80_000_000, "of each upload; four times that in one request", 25_000_000)
    max_prompt_chars: int = _up_to(MAX_TEXT, "of each prompt", 16_000)
    max_pixels: int | None = _up_to(MAX_SIDE**2, "width x height (default 2048 x 2048, or the model's own if more)")
    max_frames: int | None = _up_to(10**7, "of a video (default 241, or the model's own if more)")
    max_steps: int = _up_to(1000, "denoising steps", 100)
    max_outputs: int = _up_to(1000, "pictures in one request", 10)


def _default_for(name: str, help: str) -> Any:
    return option(parsers_of(SamplingOptions)[name], help)


@dataclass(frozen=True)
class RequestDefaults:
    """Sampling, for requests that do not choose their own"""

    flow_shift: float | None = _default_for("flow_shift", "overrides the shift in the checkpoint's scheduler")
    embedded_cfg_scale: float | None = _default_for("embedded_cfg_scale", "FLUX dev: the guidance scale")
    dmd_denoising_steps: tuple[float, ...] | None = _default_for("dmd_denoising_steps", "Wan: as in 1000,757,522")


@dataclass(frozen=True)
class ServeOptions(RequestDefaults, Limits, AccessOptions):
    """All that is not the pipeline's."""
