"""Turns a request into a call of a diffusers pipeline, or refuses it, before any weights are needed."""

import dataclasses
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ...errors import InputError, listed, note
from ...options import label
from ...runtime.checks import adjusted_frames, check_generator, checked_noise, checked_prompts
from ...runtime.request import Request, inherit_approximations, nearest_valid, parse_request, resolve_approximations
from . import sizes, step_cache
from .arguments import GUIDER_OPTIONS, Call, argument_for, check_extra, extra_arguments, shift_changes, values_of
from .blueprints import Task
from .model import DiffusersModel

# The adapter gives these their effect, whatever the pipeline's arguments are.
_OURS = {"seed", "num_outputs_per_prompt", "generator_device", "adjust_frames", "num_frames_round_down"}
_OURS |= {"quantization", "attention_precision", "step_cache", "diffusers_kwargs"}
_NUMBERS = (*sizes.NAMES, "fps", "num_inference_steps", "guidance_scale")


def check_request(model: DiffusersModel, prompts: Iterable[str], given: Mapping[str, Any]) -> Request:
    texts = checked_prompts(prompts)
    given = {name: value for name, value in inherit_approximations(model.engine, given).items() if value is not None}
    noise = given.pop("latents", None)
    rule = model.size_rules["num_frames"]
    given |= adjusted_frames(model.defaults, given, rule, lambda frames: nearest_valid(frames, rule, sys.maxsize))
    request = _parsed(model, given)._replace(prompts=texts)
    if noise is not None:
        request = request._replace(noise=checked_noise(noise))
        each = request.options.num_outputs_per_prompt
        if noise.shape[:1] not in ((each,), (each * len(texts),)):
            raise InputError(f"the latents are {list(noise.shape)}; they need a row for each output, so {each}")
    named = {name for name in given if getattr(request.options, name) is not None}
    if not request.options.cfg_normalization and "cfg_normalization" not in model.own_options:
        named.discard("cfg_normalization")
    call = _call(model, request, named)
    findings = model.rehearsal.run(call.task, {**call.arguments, "prompt": texts[0] if texts else ""})
    sizes.check_chosen(model.model_id, request.options, named, findings.sizes)
    if len(request.images) == 1 and model.max_images == 1 and not named & {"width", "height"}:
        sizes.note_other_shape(model.model_id, request.images[0].size, findings.sizes)
    known: dict[str, Any] = _left_to_the_pipeline(model, call) | findings.sizes
    options = dataclasses.replace(request.options, **known)
    if options.step_cache and not step_cache.is_possible(model.empty, call.task):
        note(f"diffusers has no step cache for {model.model_id}, so every step is run in full")
        options = dataclasses.replace(options, step_cache=None)
    if "negative_prompt" in named and options.negative_prompt and not findings.is_guided:
        note("the negative prompt has no effect while classifier-free guidance is off")
    if model.blueprint.makes_video and not ("fps" in {*named, *known} or model.fixed_fps):
        note(f"{model.model_id} does not say its frame rate; the video plays at {options.fps} unless --fps is given")
    needed = sizes.NAMES if model.blueprint.makes_video else ("width", "height")
    return request._replace(options=options, call=call, is_size_open=not {*needed} <= {*named, *known})


def _parsed(model: DiffusersModel, given: Mapping[str, Any]) -> Request:
    defaults = model.defaults
    if "sigmas" in given and not shift_changes(model.scheduler(defaults), None):
        raise InputError(f"sigmas (--sigmas) are for flow models; give {model.model_id}'s own in --diffusers-kwargs")
    rules = {name: rule for name, rule in model.size_rules.items() if name in given}
    # So that they do not follow a picture's shape, which each pipeline does in its own way.
    sides = {"width": defaults.width, "height": defaults.height}
    request = parse_request(defaults, {**sides, **given}, model.model_id, model.own_options, rules, model.max_images)
    options = resolve_approximations(request.options)
    if (options.quantization or "off") != (model.engine.quantization or "off"):
        raise InputError("with --backend diffusers, quantization (--quantization) is chosen once, when loading")
    check_generator(options, model.device)
    if options.mask_path and not options.image_path:
        raise InputError("mask_path (--mask-path) needs image_path (--image-path)")
    if model.fixed_fps and options.fps != model.fixed_fps:
        raise InputError(f"fps (--fps) is {options.fps}; {model.model_id} makes only {model.fixed_fps}")
    return request._replace(options=options)


def _call(model: DiffusersModel, request: Request, named: Collection[str]) -> Call:
    options = request.options
    values = values_of(request, named)
    if length := model.engine.given_sequence_length:
        values["max_sequence_length"] = length
    if request.noise is not None:
        values["latents"] = request.noise[:1]
    extra = extra_arguments(options)
    likely = {argument_for(name, model.arguments) or name: value for name, value in values.items()}
    try:
        task = model.blueprint.task({"prompt": "", **likely, **extra})
    except ValueError as error:  # From modular blocks that rule a combination out.
        raise InputError(f"{model.model_id} refuses this request: {error}") from None
    ours = {argument: name for name in values if (argument := argument_for(name, task.defaults))}
    check_extra(extra, ours, task)
    changes: dict[str, dict[str, Any]] = {}
    for name in sorted({*named, *values} - {*ours.values(), *_OURS}):
        if name in GUIDER_OPTIONS and name in getattr(getattr(model.empty, "guider", None), "config", ()):
            changes.setdefault("guider", {})[name] = getattr(options, name)
        elif name == "flow_shift" and (shift := shift_changes(model.scheduler(options), options.flow_shift)):
            changes["scheduler"] = shift
        elif name != "fps" and (name != "num_frames" or model.blueprint.makes_video):
            raise _refusal(model, task, name)
    arguments = {argument: values[name] for argument, name in ours.items()} | extra
    if absent := {*task.required} - {*arguments, "prompt"}:
        way = f"{listed(absent)} in diffusers_kwargs (--diffusers-kwargs)"
        if task.needs_image and "image" not in arguments:
            way = "image_path (--image-path)"
        elif "mask_image" in absent:
            way = "mask_path (--mask-path)"
        raise InputError(f"{task.kind.__name__} needs {way}")
    return Call(task, arguments, changes, frozenset(named))


def _refusal(model: DiffusersModel, task: Task, name: str) -> InputError:
    reason = "which has no such argument"
    if name == "guidance_scale" and "true_cfg_scale" in task.defaults:
        reason = "whose guidance is --true-cfg-scale"
    elif argument_for(name, model.arguments):
        reason = "given these pictures" if "image" in task.defaults else "without image_path (--image-path)"
    return InputError(f"{name} ({label(name)}) is not supported by diffusers' {task.kind.__name__}, {reason}")


def _left_to_the_pipeline(model: DiffusersModel, call: Call) -> dict[str, Any]:
    """The values of options that were not given, where its defaults or diffusers_kwargs tell them."""
    values = model.own_values(call.task)
    for name in _NUMBERS:
        if isinstance(value := call.arguments.get(argument_for(name, call.arguments) or ""), int | float):
            values[name] = value if name == "guidance_scale" else round(value)
    if "sigmas" in call.named:
        values.pop("num_inference_steps", None)
    return {name: value for name, value in values.items() if name not in call.named}
