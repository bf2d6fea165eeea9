"""Refuses a request that would be refused later, from a family's configs alone."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, note
from ..io import media
from ..options import SamplingOptions, parse_options, parse_value
from ..options.parsers import nonblank
from . import costs
from .distributed import degrees as parallel
from .engine_checks import check_approximations
from .family import Family
from .request import Request, Saved, inherit_approximations, parse_request, resolve_approximations
from .schedulers import first_step


def check_request(
    family: Family, degrees: parallel.Degrees, prompts: Iterable[str], given: Mapping[str, Any]
) -> Request:
    model = family.model_id
    texts = checked_prompts(prompts)
    given = inherit_approximations(family.engine, given)
    if (noise := given.pop("latents", None)) is not None:
        noise = checked_noise(noise)
        _check_layout(family, noise, any_count=True)
        given |= {name: size for name, size in _size_of(family, noise).items() if given.get(name) is None}
    given |= adjusted_frames(family.defaults, given, family.size_rules["num_frames"], family.adjusted_frames)
    request = parse_request(family.defaults, given, model, family.own_options, family.size_rules, family.max_images)
    request = family.resolve(request._replace(prompts=texts), [name for name in given if given[name] is not None])
    options = resolve_approximations(request.options)
    check_approximations(family, options, degrees)
    if options.num_frames > family.max_frames:
        raise InputError(f"num_frames (--num-frames) is {options.num_frames}; the limit is {family.max_frames}")
    solver = family.scheduler(options)
    if (last := solver.config.get("shift_terminal")) and options.sigmas:
        note(f"{model} stretches --sigmas to end at {last:g}; with a --flow-shift it does not")
    if family.shift_note and options.flow_shift == family.defaults.flow_shift and given.get("flow_shift") is None:
        note(family.shift_note)
    if options.strength is not None:
        _check_strength(family, solver, options)
    check_generator(options, family.device)
    if noise is not None:
        _check_noise_fits(family, noise, options, len(request.prompts))
    for name, words in (("negative_prompt", "the negative prompt"), ("guidance_rescale", "--guidance-rescale")):
        if given.get(name) and getattr(options, name) and not family.is_guided(options):
            note(f"{words} has no effect while classifier-free guidance is off")
    sage = family.engine.attention_backend == "sage"
    tokens = family.token_count(options) + family.extra_tokens(request)
    costs.warn_of_slow_approximations(options, sage, family.dit.model.width, tokens, family.dit.dtype, family.device)
    return request._replace(options=options, noise=noise)


def checked_prompts(prompts: Iterable[str]) -> list[str]:
    return [parse_value("prompt", nonblank, prompt) for prompt in ([prompts] if isinstance(prompts, str) else prompts)]


def check_generator(options: SamplingOptions, device: torch.device) -> None:
    if options.generator_device == "cuda" and device.type != "cuda":
        raise InputError(f"--generator-device cuda needs a GPU, and the device is {device}")


def adjusted_frames(
    defaults: SamplingOptions, given: Mapping[str, Any], rule: tuple[int, int], rounded: Callable[[int], int]
) -> dict[str, int]:
    names = "num_frames", "adjust_frames", "num_frames_round_down"
    options = parse_options(defaults, {name: given.get(name) for name in names})
    if given.get("num_frames") is None or not (options.adjust_frames or options.num_frames_round_down):
        return {}
    frames = rounded(options.num_frames)
    first, step = rule
    if options.num_frames_round_down and frames > options.num_frames:
        frames = max(options.num_frames - (options.num_frames - first) % step, first)
    if frames != options.num_frames:
        note(f"--num-frames is adjusted from {options.num_frames} to {frames}")
    return {"num_frames": frames}


def _check_strength(family: Family, solver: Any, options: SamplingOptions) -> None:
    timesteps = solver.timesteps[first_step(solver, options) :]
    if not any(family.stage(float(timestep), options).components for timestep in timesteps):
        steps = options.num_inference_steps
        raise InputError(
            f"strength (--strength) is {options.strength:g}, which leaves none of the {steps} steps to run"
        )


def checked_noise(noise: Any) -> Tensor:
    """A copy, since the caller may change the tensor before the request runs."""
    if not isinstance(noise, Tensor) or not noise.is_floating_point() or noise.is_meta:
        raise InputError("latents must be a floating-point tensor of starting noise")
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
