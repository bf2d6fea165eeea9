"""Refuses whatever would be refused later, from a family's configs alone."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..errors import InputError, note
from ..io import media
from ..options import EngineOptions, SamplingOptions, label, parse_options, parse_value
from ..options.parsers import nonblank
from . import costs, cuda_graph
from .device import check_gpu_count
from .distributed import degrees as parallel
from .distributed.mesh import launched
from .distributed.sequence import WITHOUT_LSE
from .family import Family
from .request import Request, Saved, inherit_approximations, parse_request, resolve_approximations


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
    degrees = parallel.Degrees()
    if parallel.asks_for_ranks(engine):
        no_ring = "this model's cache is split by heads" if family.is_causal else ""
        if engine.attention_backend in WITHOUT_LSE:
            no_ring = f"a ring needs the log-sum-exp, which {engine.attention_backend} does not give"
        guided = family.is_guided(family.defaults)
        degrees = parallel.choose(engine, launched(), family.dit.model.heads, guided, no_ring)
        if not launched():
            check_gpu_count(engine.device, degrees.world)
    parallel.shard_layout(engine, degrees.world)
    if engine.enable_breakable_cuda_graph and not cuda_graph.can_capture(family.device):
        raise InputError(f"--enable-breakable-cuda-graph needs a GPU, and the device is {family.device}")
    _check_approximations(family, usual_options(family), degrees)
    return degrees


def _check_approximations(family: Family, options: SamplingOptions, degrees: parallel.Degrees) -> None:
    engine = family.engine
    if options.sparse_attention and family.is_causal:
        raise InputError(f"--sparse-attention is not supported by {family.model_id}; narrow its --local-attn-size")
    if options.sparse_attention and engine.attention_backend in ops.LIBRARY_BACKENDS:
        raise InputError(f"--sparse-attention needs ditfuse's kernels; {engine.attention_backend} skips no blocks")
    backend = engine.attention_backend or ("auto" if engine.kernel_backend else ops.default_backend("attention"))
    if options.attention_precision and backend in (*ops.LIBRARY_BACKENDS, "hopper", "hip"):
        raise InputError(f"--attention-precision cannot go with {backend}, which has no int8 kernel")
    graph_obstacles = {
        "a model that makes its frames in blocks": family.is_causal,
        "several ranks": degrees.world > 1,
        "layerwise offload": engine.dit_layerwise_offload,
        "--step-cache": options.step_cache,
        "--sparse-attention": options.sparse_attention,
    }
    for obstacle, present in graph_obstacles.items():
        if present and engine.enable_breakable_cuda_graph:
            raise InputError(f"--enable-breakable-cuda-graph cannot go with {obstacle}")


def check_request(
    family: Family, degrees: parallel.Degrees, prompts: Iterable[str], given: Mapping[str, Any]
) -> Request:
    model = family.model_id
    texts = [parse_value("prompt", nonblank, prompt) for prompt in ([prompts] if isinstance(prompts, str) else prompts)]
    given = inherit_approximations(family.engine, given)
    if (noise := given.pop("latents", None)) is not None:
        noise = _checked_noise(family, noise)
        given |= {name: size for name, size in _size_of(family, noise).items() if given.get(name) is None}
    options, images = parse_request(family.defaults, given, model, family.own_options, family.size_rules)
    if (count := len(images) - bool(options.last_image_path)) > family.max_images:
        raise InputError(f"image_path (--image-path) names {count} images; {model} takes {family.max_images}")
    request = family.resolve(Request(texts, options, images), [name for name in given if given[name] is not None])
    options = resolve_approximations(request.options)
    _check_approximations(family, options, degrees)
    if options.num_frames > family.max_frames:
        raise InputError(f"num_frames (--num-frames) is {options.num_frames}; the limit is {family.max_frames}")
    if (last := family.scheduler(options).config.get("shift_terminal")) and options.sigmas:
        note(f"{model} stretches --sigmas to end at {last:g}; with a --flow-shift it does not")
    if family.shift_note and options.flow_shift == family.defaults.flow_shift and given.get("flow_shift") is None:
        note(family.shift_note)
    if noise is not None:
        _check_noise_fits(family, noise, options, len(request.prompts))
    if given.get("negative_prompt") and not family.is_guided(options):
        note("the negative prompt has no effect while classifier-free guidance is off")
    sage = family.engine.attention_backend == "sage"
    tokens = family.token_count(options)
    costs.warn_of_slow_approximations(options, sage, family.dit.model.width, tokens, family.dit.dtype, family.device)
    return request._replace(options=options, noise=noise)


def _checked_noise(family: Family, noise: Any) -> Tensor:
    """A copy, since the caller may change the tensor before the request runs."""
    if not isinstance(noise, Tensor) or not noise.is_floating_point() or noise.is_meta:
        raise InputError("latents must be a floating-point tensor of starting noise")
    _check_layout(family, noise, any_count=True)
    copy = noise.detach().to("cpu", torch.float32, copy=True).contiguous()
    if not copy.isfinite().all():
        raise InputError("latents has values that are not finite")
    return copy


def _check_noise_fits(family: Family, noise: Tensor, options: SamplingOptions, prompts: int) -> None:
    each = options.num_outputs_per_prompt
    needed = family.latent_shapes(options)["visual"][1:]
    if noise.shape[1:] != needed or len(noise) not in (each, each * prompts):
        raise InputError(f"the latents are {list(noise.shape)}, and this request needs {[each, *needed]}")


def _check_layout(family: Family, latents: Tensor, any_count: bool = False) -> None:
    shape = latents.shape
    usual = family.latent_shapes(family.defaults)["visual"]
    if len(shape) != len(usual) or shape[any_count:2] != usual[any_count:2] or 0 in shape:
        raise InputError(f"the latents are {list(shape)}, and {family.model_id}'s are like {list(usual)}")


def _size_of(family: Family, latents: Tensor) -> dict[str, int]:
    vae = family.vae.model
    frames = vae.frame_count(latents.shape[2:-2].numel())
    return {"height": latents.shape[-2] * vae.stride, "width": latents.shape[-1] * vae.stride, "num_frames": frames}


def check_latents(family: Family, latents: Tensor | str | os.PathLike[str]) -> Request:
    if isinstance(latents, Tensor):
        saved = Saved(latents, None, {})
    else:
        saved = Saved(*media.read_latents(Path(os.path.expanduser(latents))))
    _check_layout(family, saved.latents)
    options = parse_options(family.defaults, {**_size_of(family, saved.latents), "fps": saved.settings.get("fps")})
    settings = {**saved.settings, "vae_precision": family.engine.vae_precision}
    saved = Saved(saved.latents.detach().float().cpu().contiguous(), saved.audio, settings)
    return Request([str(settings.get("prompt", "latents"))], options, saved=saved)
