"""Engine options that this model, or each other, rule out: refused, or dropped with a note if they only tune speed."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from .. import ops
from ..errors import InputError, note
from ..options import EngineOptions, SamplingOptions, label, parse_options
from ..options.residency import check_residency, residency_of
from . import cuda_graph
from .device import check_gpu_count
from .distributed import degrees as parallel
from .distributed import tensor
from .distributed.mesh import launched
from .distributed.sequence import WITHOUT_LSE
from .family import Family
from .request import inherit_approximations, resolve_approximations


def usual_options(family: Family) -> SamplingOptions:
    """The model's defaults with the pipeline's approximations."""
    given = inherit_approximations(family.engine, {}) | {"enable_teacache": None}  # Each request notes that one.
    return resolve_approximations(parse_options(family.defaults, given))


def check_engine(family: Family) -> parallel.Degrees:
    """Checks the engine options against this model, and chooses how the ranks share the work."""
    engine = family.engine
    model = family.model_id
    if engine.dit_precision == "fp16" and not family.fp16_works:
        raise InputError(f"{model}'s activations overflow fp16; use --dit-precision bf16 or fp32")
    for name in ("transformer_2_path", "tokenizer_path", "kv_cache_quant", "max_sequence_length"):
        if getattr(engine, name) != getattr(EngineOptions, name) and name not in family.own_engine_options:
            raise InputError(f"{name} ({label(name)}) is not supported by {model}, which has no use for it")
    for part in ("text_encoder", "text_encoder_2", "image_encoder"):
        name = f"{part}_path"
        if getattr(engine, name) and part not in [spec.name for spec in family.components]:
            raise InputError(f"{name} ({label(name)}) is not supported by {model}, which has no {part} folder")
    if len(engine.text_encoder_precisions or ()) > max(sum(c.role == "text_encoder" for c in family.components), 1):
        raise InputError(f"--text-encoder-precisions has more entries than {model} has text encoders")
    if engine.text_encoder_quantization not in (None, "off") and not family.quantizes_text_encoder:
        raise InputError(f"--text-encoder-quantization is not supported by {model}; its text encoder is streamed")
    for part in engine.quantization_ignored_layers or ():
        if not any(spec.layers_matching(part) for spec in family.components if spec.is_dit or spec.quantization):
            raise InputError(f"--quantization-ignored-layers has {part!r}, which is in the name of no linear layer")
    kinds = {spec.name: "dit" if spec.is_dit else spec.role for spec in family.components}
    check_residency(engine.component_residency, kinds)
    named = {residency_of(engine.component_residency, spec.name, "dit") for spec in family.components if spec.is_dit}
    streams = engine.dit_layerwise_offload or "layerwise-offload" in named
    offloads = streams or engine.dit_cpu_offload or "component-offload" in named
    alone = not parallel.asks_for_ranks(engine)
    _drop_if(family, "use_fsdp_inference", {"one rank": alone, "an offloaded DiT": offloads})
    engine = family.engine
    degrees = parallel.Degrees()
    if parallel.asks_for_ranks(engine):
        _check_tp_size(family)
        no_ring = "this model's cache is split by heads" if family.is_causal else ""
        if engine.attention_backend in WITHOUT_LSE:
            no_ring = f"a ring needs the log-sum-exp, which {engine.attention_backend} does not give"
        guided = family.is_guided(family.defaults)
        degrees = parallel.choose(engine, launched(), family.dit.model.heads, guided, no_ring)
        if not launched():
            check_gpu_count(engine.device, degrees.world)
    parallel.shard_layout(engine, degrees.world)
    graph_obstacles = {
        f"the device {family.device}": not cuda_graph.can_capture(family.device),
        "a model that makes its frames in blocks": family.is_causal,
        "several ranks": degrees.world > 1,
        "layerwise offload": streams,
    }
    _drop_if(family, "enable_breakable_cuda_graph", graph_obstacles)
    check_approximations(family, usual_options(family), degrees)
    return degrees


def _drop_if(family: Family, switch: str, obstacles: Mapping[str, object]) -> None:
    obstacle = next((obstacle for obstacle, is_present in obstacles.items() if is_present), None)
    if obstacle and getattr(family.engine, switch):
        note(f"{label(switch)} has no effect, since it cannot go with {obstacle}")
        off: dict[str, Any] = {switch: False}
        if switch == "use_fsdp_inference":
            off |= {"hsdp_replicate_dim": None, "hsdp_shard_dim": None}
        family.engine = dataclasses.replace(family.engine, **off)


def _check_tp_size(family: Family) -> None:
    size = family.engine.tp_size or 1
    for spec in family.components:
        heads = min(tensor.head_counts(spec.model), default=size) if spec.is_dit else size
        if heads < size:
            raise InputError(
                f"--tp-size is {size}, but {family.model_id}'s {spec.name} has only {heads} heads to share out; "
                f"give {heads} or less, and the other ranks will share tokens"
            )


def check_approximations(family: Family, options: SamplingOptions, degrees: parallel.Degrees) -> None:
    engine = family.engine
    if options.sparse_attention and family.is_causal:
        raise InputError(f"--sparse-attention is not supported by {family.model_id}; narrow its --local-attn-size")
    if options.sparse_attention and engine.attention_backend in ops.LIBRARY_BACKENDS:
        raise InputError(f"--sparse-attention needs ditfuse's kernels; {engine.attention_backend} skips no blocks")
    backend = engine.attention_backend or ("auto" if engine.kernel_backend else ops.default_backend("attention"))
    if options.attention_precision and backend in (*ops.LIBRARY_BACKENDS, "hopper", "hip"):
        raise InputError(f"--attention-precision cannot go with {backend}, which has no int8 kernel")
    graph_obstacles = {"--step-cache": options.step_cache, "--sparse-attention": options.sparse_attention}
    for obstacle, present in graph_obstacles.items():
        if present and engine.enable_breakable_cuda_graph:
            note(f"--enable-breakable-cuda-graph has no effect, since it cannot go with {obstacle}")
