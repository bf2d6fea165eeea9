"""Settles the options that trade exactness for speed, from a request's own and the pipeline's."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from ..errors import DitfuseWarning, InputError
from .options import ApproximateOptions, SamplingOptions, label

TEACACHE_THRESHOLD, SPARSITY = 0.1, 0.5


def inherited(engine: ApproximateOptions, given: Mapping[str, Any]) -> dict[str, Any]:
    """The request's options, with the pipeline's for whatever they leave open."""
    own = {name: value for name, value in given.items() if value is not None}
    names = ["quantization"]
    if not own.keys() & {"step_cache", "enable_teacache"}:
        names += ["step_cache", "enable_teacache"]
    if str(own.get("sparse_attention")).lower() not in ("off", "false"):
        names += ["sparse_attention", "sparsity", "dense_steps"]
    return {**given, **{name: getattr(engine, name) for name in names if name not in own}}


def settled(options: SamplingOptions) -> SamplingOptions:
    """With None for whatever is off, and a value for all that is on."""
    threshold = options.step_cache
    if options.enable_teacache:
        threshold = TEACACHE_THRESHOLD if threshold is None else threshold
        message = f"--enable-teacache selects ditfuse's own step cache, as --step-cache {threshold:g} does"
        warnings.warn(message, DitfuseWarning, 2)
    sparse: dict[str, Any] = {"sparsity": SPARSITY, "dense_steps": options.num_inference_steps // 5}
    chosen = {name: getattr(options, name) for name in sparse if getattr(options, name) is not None}
    if options.sparse_attention in (None, "off"):
        if chosen:
            raise InputError(f"{min(chosen)} ({label(min(chosen))}) needs sparse_attention (--sparse-attention)")
        sparse = dict.fromkeys((*sparse, "sparse_attention"))
    quantization = None if options.quantization == "off" else options.quantization
    changes = {"step_cache": threshold or None, "enable_teacache": None, "quantization": quantization}
    return dataclasses.replace(options, **{**sparse, **chosen, **changes})
