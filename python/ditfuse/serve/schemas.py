"""The request bodies, as pydantic models. A sampling field takes its type, parser and help from the option table."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError, create_model

from ..options import MAX_SEED, QUALITIES, ApproximateOptions, SamplingOptions, from_client, option_names
from ..options.parsers import Parser, boolean, choice, means, nonblank, number, several, shown, text
from ..options.suggestions import suggestion
from .errors import ApiError, invalid, over_limit, reworded
from .uploads import NO_PATHS, file_bytes

MAX_LORAS = 8
# All that is passed on to the pipeline. Other sampling options can name files, or ask for work that no limit counts,
# so a new one stays out until it is listed.
_COMMON = ("negative_prompt", "width", "height", "num_inference_steps", "guidance_scale", "flow_shift", "seed")
_SOLVER = ("scheduler", "sigmas", "guidance_rescale", "generator_device")
_TIMING = ("num_frames", "fps", "adjust_frames", "num_frames_round_down")
_FOR_SOME_MODELS = (
    "strength",
    "reference_area",
    "guidance_scale_2",
    "boundary_ratio",
    "dmd_denoising_steps",
    "true_cfg_scale",
    "embedded_cfg_scale",
    "cfg_normalization",
)
SHOTS = ("shot_durations", "shot_prompts", "block_prompts")
APPROXIMATE = tuple(option_names(ApproximateOptions))
_FOR_ALL = (*_COMMON, *_SOLVER, *_FOR_SOME_MODELS, *APPROXIMATE)
_FOR_VIDEOS = (*_TIMING, *SHOTS)
SETTINGS = {"image": _FOR_ALL, "video": (*_FOR_ALL, *_FOR_VIDEOS)}
# OpenAI's fields that choose nothing here. A value other than those listed gets a note.
NO_EFFECT = {
    "quality": ("auto", "standard", "lossless"),
    "style": (),
    "moderation": (),
    "input_fidelity": (),
    "complexity": (),
}
# SGLang's options that no request chooses here, and the values that ask for nothing.
_IDLE = {
    "tp_size": ("1",),
    "cfg_parallel_size": ("1",),
    "performance_mode": ("auto", "manual"),
    "warmup": ("false",),
    "warmup_mode": ("off",),
    "backend": ("auto",),
    "enhance_prompt": ("false",),
    "profile": ("false",),
}
_OTHER_NAMES = {"images": "image", "num_outputs_per_prompt": "n"}  # OpenAI's in JSON, and SGLang's
# Where a flag's help leans on the line above it.
_HELP = {
    "width": "in pixels; for most models a multiple of 16",
    "sparsity": "the share of blocks that sparse_attention masks (default 0.5)",
    "dense_steps": "steps before sparse_attention starts (default: a fifth)",
    "num_frames_round_down": "as adjust_frames, but never up",
    "shot_durations": "each shot's length, in blocks",
}
_LIMITED = {"num_inference_steps": "steps", "num_frames": "frames", "reference_area": "pixels"}
_TABLE = {option.name: option for option in dataclasses.fields(SamplingOptions)}


class JobBodies(NamedTuple):
    video: type[BaseModel]
    image: type[BaseModel]
    edit: type[BaseModel]


def _field(kind: Any, parse: Parser, help: str, required: bool = False, **schema: Any) -> Any:
    """`kind` is for the schema. The parser decides, since in a form every value is text."""
    described = Field(description=help, json_schema_extra=getattr(parse, "json_schema", {}) | schema)
    annotation = Annotated[Any, PlainValidator(parse, json_schema_input_type=kind), described]
    return annotation, ... if required else Field(default_factory=lambda: None)


def _model(title: str, fields: Mapping[str, Any]) -> type[BaseModel]:
    return create_model(title, __config__=ConfigDict(extra="forbid"), **fields)


def _limited(name: str, parse: Parser, most_chars: int) -> Parser:
    def parse_within(value: Any) -> Any:
        for prompt in value if isinstance(value, list) else [value]:
            if isinstance(prompt, str) and len(prompt) > most_chars:
                raise over_limit(name, f"{name} has {len(prompt):,} characters", most_chars)
        return parse(value)

    return parse_within


def _sampling_field(name: str, limits: Mapping[str, int]) -> Any:
    option = _TABLE[name]
    parse = option.metadata["parse"]
    help, _ = reworded(_HELP.get(name, option.metadata["help"]))
    if name in _LIMITED:
        highest = min(limits[_LIMITED[name]], parse.json_schema["maximum"])
        return _field(option.type, parse, help, maximum=highest)
    return _field(option.type, _limited(name, parse, limits["prompt_chars"]) if "prompt" in name else parse, help)


def _size(value: Any) -> dict[str, int]:
    if value == "auto":
        return {}
    if not isinstance(value, str) or not (sides := re.fullmatch("([0-9]{1,9})x([0-9]{1,9})", value)):
        raise ValueError("WIDTHxHEIGHT, such as 832x480, or auto")
    return {"width": int(sides[1]), "height": int(sides[2])}


def _upload(name: str, help: str) -> Any:
    return _field(bytes, functools.partial(file_bytes, name), f"{help}: a PNG, JPEG or WebP file, or a data: URI")


def _false(value: Any) -> bool:
    if boolean(value):
        raise ValueError("false, since results are sent whole")
    return False


def _lora_items(value: Any) -> list[Any]:
    items = value if isinstance(value, list) else [value]
    if len(items) > MAX_LORAS or not all(isinstance(item, (str, dict)) for item in items):
        raise ValueError(f'a name, or a list of up to {MAX_LORAS} names or of {{"name", "strength"}}')
    return [{"name": item} if isinstance(item, str) else item for item in items]


_STRENGTH = number(-100, 100)
_ONLY_ALL = _field(str, choice("all"), "only all; to keep some LoRAs, name them to /v1/set_lora")
Lora: Any = _model(
    "Lora",
    {
        "name": _field(str, nonblank, "a file in the server's folder, with or without its ending"),
        "strength": _field(float, _STRENGTH, "default 1"),
        "target": _field(str, nonblank, "all (default), or one network, such as transformer_2"),
        "path": _field(str, nonblank, "SGLang's word for that file's name; name is then only a label"),
        "scale": _field(float, _STRENGTH, "SGLang's word for strength"),
    },
)
SetLora = _model(
    "SetLoraRequest",
    {
        "lora_path": _field(str | list[str], several(nonblank), "names of files in the server's folder"),
        "lora_nickname": _field(str | list[str], several(nonblank), "labels; with no lora_path, the files' names"),
        "strength": _field(float | list[float], several(_STRENGTH), "default 1; one for all, or one for each"),
        "target": _field(str | list[str], several(nonblank), "all (default), or one network, such as transformer_2"),
        "lora_alpha": _field(float | list[float], several(number(0, 1e6)), "in place of a file's metadata"),
        "merge_mode": _field(str, choice("auto", "merge", "dynamic"), "no effect: LoRAs are always merged"),
    },
)
MergeLora = _model("MergeLoraRequest", {"target": _ONLY_ALL, "strength": _field(float, _STRENGTH, "default 1")})
UnmergeLora = _model("UnmergeLoraRequest", {"target": _ONLY_ALL})


def job_bodies(limits: Mapping[str, int]) -> JobBodies:
    chars = limits["prompt_chars"]
    loras = BeforeValidator(_lora_items, json_schema_input_type=str | Lora | list[str | Lora])
    shared = {
        "prompt": _field(str, _limited("prompt", nonblank, chars), f"at most {chars:,} characters", required=True),
        "model": _field(str, text, "if given, it must be this server's"),
        "size": _field(str, _size, "WIDTHxHEIGHT or auto, in place of width and height"),
        **{name: _sampling_field(name, limits) for name in _FOR_ALL},
        "seed": _field(int, number(-1, MAX_SEED, whole=True), "-1 draws one; further outputs count up from it"),
        "lora": (Annotated[list[Lora], loras], Field(default_factory=list, description="in place of the server's")),
        "output_quality": _field(str, choice(*QUALITIES), "for MP4, JPEG and WebP"),
        "output_compression": _field(int, number(0, 100, whole=True), "output_quality as a number; 100 is best"),
        **{name: _field(str, text, "no effect") for name in (*NO_EFFECT, "user", "safety_identifier")},
        "background": _field(str, choice("auto", "opaque"), "results are opaque"),
        "stream": _field(bool, _false, "only false"),
        "partial_images": _field(int, number(0, 0, whole=True), "only 0"),
    }
    first_frame = {"input_reference": _upload("input_reference", "the first frame, or an image to start from")}
    video = {
        **{name: _sampling_field(name, limits) for name in _FOR_VIDEOS},
        "seconds": _field(float | str, number(0.001, 3600), "in place of num_frames; becomes the nearest valid count"),
        "n": _field(int, number(1, 1, whole=True), "only 1"),
        "last_frame": _upload("last_frame", "the last frame"),
    }
    pictures = {
        "n": _field(int, number(1, limits["outputs"], whole=True), "how many pictures (default 1)"),
        "output_format": _field(str, choice("png", "jpeg", "webp", jpg="jpeg"), "default png"),
        "response_format": _field(str, choice("url", "b64_json"), "default url; for edits, b64_json"),
    }
    files = several(functools.partial(file_bytes, "image"))
    edit = {
        "image": _field(bytes | list[bytes], files, "what to edit: files or data: URIs; also image[] or images", True),
        "mask": _upload("mask", "redraw where this is transparent, or with no alpha where it is white"),
    }
    return JobBodies(
        _model("VideoRequest", shared | first_frame | video),
        _model("ImageRequest", shared | first_frame | pictures),
        _model("ImageEditRequest", shared | edit | pictures),
    )


def respelled(body: type[BaseModel], fields: Mapping[str, Any]) -> dict[str, Any]:
    """A job's fields as its model has them, from the other ways in which clients write them."""
    fields = {name: value for name, value in fields.items() if not _is_idle(name, value)}
    for theirs, ours in _OTHER_NAMES.items():
        if theirs in fields and ours not in fields and ours in body.model_fields:
            fields[ours] = fields.pop(theirs)
    for name in (*SHOTS, "lora"):
        # A form's way to carry a list. Text that only begins like one, as a prompt may, stays text.
        if isinstance(value := fields.get(name), str) and value.lstrip().startswith(("[", "{")):
            with contextlib.suppress(ValueError, RecursionError):
                fields[name] = json.loads(value)
    return from_client(fields, [*body.model_fields, *filter(_locates, fields)])


def validated(body: type[BaseModel], fields: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the fields that were given."""
    for name in fields:
        if name not in body.model_fields:  # Before pydantic, which would report a missing field first.
            raise invalid(name[:60], f"this route has no field {name[:60]}{_hint(name, body)}", "unknown_parameter")
    try:
        parsed = body.model_validate(fields)
    except ValidationError as errors:
        raise _refusal(errors.errors()[0]) from None
    return {name: getattr(parsed, name) for name in parsed.model_fields_set}


def _is_idle(name: str, value: Any) -> bool:
    return any(means(value, word) for word in _IDLE.get(name, ()))


def _locates(name: str) -> bool:
    return name.endswith(("_path", "url", "file_id"))


def _hint(name: str, body: type[BaseModel]) -> str:
    if _locates(name):
        return f": {NO_PATHS}"
    if name in ("image", "images", "mask") and "input_reference" in body.model_fields:
        return "; /v1/images/edits has, and a video starts from its input_reference"
    return suggestion(name, body.model_fields)


def _refusal(error: Mapping[str, Any]) -> ApiError:
    param, *inside = error["loc"]
    place = param + "".join(f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in inside)
    if error["type"] == "missing":
        return invalid(param, f"{place} is required", "missing_required_parameter")
    if error["type"] == "extra_forbidden":
        return invalid(param, f"this route has no field {place}", "unknown_parameter")
    if error["type"] == "value_error":
        return invalid(param, f"{place} is {shown(error['input'])}; it must be {error['ctx']['error']}")
    return invalid(param, f"{place}: {error['msg']}")
