"""Puts SGLang Diffusion's options in ditfuse's words. Those with no counterpart are in `unsupported`."""

import importlib.util
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..errors import InputError, first_line, listed
from . import parsers
from .engine import attention
from .fields import label, parse_value
from .parsers import boolean, choice, nonblank, number, several, shown, words
from .problems import Problems
from .residency import KINDS, residency, residency_of
from .spellings import GROUPS, RENAMED, SHORTHANDS, respelled, set_once
from .unsupported import is_listed, remark_on

CACHE_VARIABLE = "SGLANG_CACHE_DIT_ENABLED"
PLATFORM_VARIABLE = "SGLANG_DIFFUSION_PLATFORM_OVERRIDE"
STEP_CACHE = 0.1
_DITS = ("dit", "transformer", "transformer_2", "video_dit", "video_dit_2")
# SGLang sets these for one network, and ditfuse for all of its kind.
_WIDENED = {
    "component_precisions.transformer": "dit_precision",
    "component_precisions.text_encoder": "text_encoder_precisions",
    "component_quantizations.transformer": "quantization",
    "component_quantizations.text_encoder": "text_encoder_quantization",
    "component_quantization_ignored_layers.transformer": "quantization_ignored_layers",
    "transformer_quantization": "quantization",
}
# SGLang brings these libraries along, and ditfuse does not: any of the modules will do.
_LIBRARIES = {
    **dict.fromkeys(("fa", "fa2", "fa3", "fa4"), ("flash", ("flash_attn", "flash_attn_interface"))),
    **dict.fromkeys(("sage_attn", "sage_attn_3"), ("sage", ("sageattention",))),
}
_SAME_ATTENTION = {"native": "sdpa", "dynamic_cudnn_sdpa": "cudnn"}
_OTHER_EXACT_ATTENTION = ("flashinfer_fa2", "xformers", "flash_hub", "_flash_3", "_flash_3_hub")
_SPARSE_ATTENTION = {
    "sliding_tile_attn": "tile",
    **dict.fromkeys(("video_sparse_attn", "vmoba_attn", "sparse_video_gen_2_attn", "sparge_attn"), "topk"),
}


class Translation:
    """`options` are in our words. `notes` are for the user, once there are no problems."""

    def __init__(self, given: Mapping[str, Any], own: Collection[str], problems: Problems) -> None:
        self.options: dict[str, Any] = {}
        self.notes: list[str] = []
        self.dit_backend: str | None = None
        ruled = {}
        for name, value in respelled(given, problems).items():
            with problems.gathering():
                if _rule_for(name):
                    ruled[name] = value
                elif name not in own and is_listed(name):
                    self.notes += remark_on(name, value)
                else:
                    self.options[name] = value
        self.names_dit_backend = any(ruled.get(f"component_attention_backends.{name}") for name in _DITS)
        # A rule may read the plain options, and those that earlier rules have made.
        for name in [*_RULES, *(name for name in ruled if name not in _RULES)]:
            with problems.gathering():
                if ruled.get(name) is not None and (rule := _rule_for(name)):
                    rule(self, name, ruled[name])

    def set(self, source: str, name: str, value: Any) -> None:
        set_once(self.options, source, name, value)


def is_known(name: str) -> bool:
    """Whether it is a name of SGLang's that is dealt with here."""
    return name in RENAMED or name in SHORTHANDS or name in GROUPS or bool(_rule_for(name)) or is_listed(name)


def from_environment(options: dict[str, Any]) -> list[str]:
    """Adds the device and the step cache to engine options that leave them open, and gives the notes."""
    if os.environ.get(PLATFORM_VARIABLE, "").lower() == "cpu" and options.get("device") is None:
        options["device"] = "cpu"
    if not parse_value(CACHE_VARIABLE, boolean, os.environ.get(CACHE_VARIABLE) or False):
        return []
    if options.get("step_cache") is not None or options.get("enable_teacache") is not None:
        return []
    options["step_cache"] = STEP_CACHE
    notes = [_cache_note(CACHE_VARIABLE, STEP_CACHE)]
    if others := [name for name in os.environ if name.startswith("SGLANG_CACHE_DIT_") and name != CACHE_VARIABLE]:
        notes.append(f"the step cache has one setting, --step-cache, so these have no effect: {listed(others, 20)}")
    return notes


def _cache_note(source: str, threshold: Any) -> str:
    return f"{source} selects ditfuse's own step cache, as --step-cache {threshold} does; it changes the result"


def _cache_dit(to: Translation, name: str, value: Any) -> None:
    is_on = parse_value(name, boolean, value)
    if to.options.get("step_cache") is None and (is_on or to.options.get("enable_teacache") is None):
        to.options["step_cache"] = STEP_CACHE if is_on else 0
    if is_on:
        to.notes.append(_cache_note(label(name), to.options["step_cache"]))


def _cache_dit_config(to: Translation, name: str, value: Any) -> None:
    import yaml

    file = parse_value(name, parsers.path, value)
    try:
        with file.open("rb") as opened:
            sections = yaml.safe_load(opened.read(2**16))
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"cannot read {file}, the {label(name)}: {first_line(error)}") from None
    if not isinstance(sections, dict):
        raise InputError(f"{file} must hold sections such as cache_config")
    for section, settings in sections.items():
        source = f"{section} in {file}"
        if section == "quantize_config":
            kind = settings.get("quant_type") if isinstance(settings, dict) else None
            ours = isinstance(kind, str) and {"float8": "fp8", "int8": "int8"}.get(kind.partition("_")[0])
            if not ours:
                raise InputError(f"{source} asks for {shown(kind)}; only its float8 and int8 types are supported")
            to.set(name, "quantization", ours)
            to.notes.append(f"{source} is taken as --quantization {ours}, and its other settings have no effect")
        elif section in ("parallelism_config", "attention_backend"):
            to.notes.append(f"{source} has no effect here: see --num-gpus and --attention-backend")
        elif section == "cache_config":
            to.options["step_cache"] = to.options.get("step_cache") or STEP_CACHE
            to.notes.append(_cache_note(source, to.options["step_cache"]))
        else:
            raise InputError(f"{source} is not supported")


def _quality(to: Translation, name: str, value: Any) -> None:
    tier = parse_value(name, choice("exact", "lossless", "high", **{"extra-high": "lossless"}), value)
    if tier == "exact":
        to.notes.append("--quality exact runs as lossless: the reference's maths, with ditfuse's rounding")
    if tier == "high":
        to.notes.append("--quality high runs as lossless; approximations such as --step-cache are asked for by name")


def _attention(to: Translation, name: str, value: Any) -> None:
    network = name.partition(".")[2]
    word = value.lower() if isinstance(value, str) else None
    ours = _SAME_ATTENTION.get(word or "", value)
    reaches_dit = network in _DITS if network else not to.names_dit_backend
    if word in _OTHER_EXACT_ATTENTION:
        ours = "auto"
        to.notes.append(f"ditfuse has no {word} backend, so it chooses another exact one")
    elif word in _SPARSE_ATTENTION and not network and not reaches_dit:
        ours = "auto"
    elif word in _SPARSE_ATTENTION and reaches_dit:
        ours = "auto"
        kind = to.options["sparse_attention"] = to.options.get("sparse_attention") or _SPARSE_ATTENTION[word]
        to.notes.append(f"{word} selects ditfuse's own --sparse-attention {kind}; it changes the result")
    elif word in _LIBRARIES:
        ours, modules = _LIBRARIES[word]
        if not any(map(importlib.util.find_spec, modules)):
            rounds = ours == "sage" and reaches_dit
            instead = "its own int8 attention, as --attention-precision int8 does" if rounds else "an exact backend"
            to.notes.append(f"{word} needs {modules[0]}, which is not installed, so ditfuse uses {instead}")
            ours = "auto"
            if rounds and to.options.get("attention_precision") is None:
                to.options["attention_precision"] = "int8"
    ours = parse_value(name, attention, ours)
    if not network:
        to.set(name, "attention_backend", ours)
    elif network in _DITS:
        _dit_attention(to, name, ours)
    elif network == "text_encoder":
        to.options["text_encoder_attention_backend"] = ours
        if ours not in ("auto", "sdpa"):
            to.notes.append(f"{label(name)} applies to Ming's thinker; other text encoders use PyTorch's SDPA")
    elif not network.startswith(("text_encoder", "image_encoder", "vae", "video_vae", "audio_")):
        raise InputError(f"{label(name)} names no network; give transformer, text_encoder, image_encoder or vae")
    elif ours not in ("auto", "sdpa"):
        to.notes.append(f"{label(name)} has no effect here: that network's backend is not chosen separately")


def _dit_attention(to: Translation, name: str, backend: str) -> None:
    """It replaces --attention-backend, which the text encoder keeps."""
    if to.dit_backend not in (None, backend):
        raise InputError(f"{label(name)} differs from another transformer's, and they all share one backend")
    to.options.setdefault("text_encoder_attention_backend", to.options.get("attention_backend") or "auto")
    to.options["attention_backend"] = to.dit_backend = backend


def _widened(to: Translation, name: str, value: Any) -> None:
    to.set(name, _WIDENED[name], value)
    to.notes.append(f"{label(name)} is taken as {label(_WIDENED[name])}, for every network of that kind")


def _offloaded(to: Translation, name: str, value: Any) -> None:
    networks = [word.lower().replace("-", "_") for word in parse_value(name, words, value)]
    if "default" in networks:
        networks += ["text_encoder", "image_encoder", "vae"]
    mode = "layerwise-offload" if name.startswith("layerwise") else "component-offload"
    chosen = {network: mode for network in networks if network not in ("default", "none")}
    if networks == ["none"] and mode == "component-offload":
        chosen = {"all": "resident"}
    if named := to.options.get("component_residency"):
        first = parse_value("component_residency", residency, named)
        chosen = {name: chosen[name] for name in chosen if not residency_of(first, name, _kind_of(name))} | first
    to.options["component_residency"] = chosen or None


def _kind_of(network: str) -> str:
    return "dit" if network in _DITS else next((kind for kind in KINDS if kind in network), network)


def _warmup_mode(to: Translation, name: str, value: Any) -> None:
    mode = parse_value(name, choice("off", "request", "server", false="off"), value)
    # As in SGLang, a shape to warm up counts before "off".
    if mode != "off" or not any(to.options.get(shape) for shape in ("warmup_resolutions", "warmup_num_frames")):
        to.options["warmup"] = mode != "off"


def _cfg_parallel(to: Translation, name: str, value: Any) -> None:
    ranks = parse_value(name, number(1, 4096, whole=True), value)
    if ranks > 1 or to.options.get("enable_cfg_parallel") is None:
        to.options["enable_cfg_parallel"] = ranks > 1
    if ranks > 2:
        to.notes.append(f"guidance has two branches, so {label(name)} {ranks} is taken as 2")


def _kv_gather(to: Translation, name: str, value: Any) -> None:
    if parse_value(name, number(1, 4096, whole=True), value) > 1:
        to.set(name, "sp_degree", value)
        to.notes.append(f"{label(name)} is taken as --sp-degree: the ranks trade heads, or pass keys round a ring")


def _base_gpu(to: Translation, name: str, value: Any) -> None:
    if index := parse_value(name, number(0, 4096, whole=True), value):
        to.set(name, "device", f"cuda:{index}")


def _inside(to: Translation, name: str, value: Any) -> None:
    """A name within the folder or the repository that another option gives."""
    outer = "lora_path" if name == "lora_weight_name" else "model_path"
    inner = parse_value(name, several(nonblank), value)
    folders = parse_value(outer, several(nonblank), to.options.get(outer) or ())
    if len(folders) != len(inner):
        raise InputError(f"{label(name)} needs a {label(outer)} for each name that it has")
    joined = [f"{folder.rstrip('/')}/{file}" for folder, file in zip(folders, inner, strict=True)]
    to.options[outer] = joined if len(joined) > 1 else joined[0]


def _chunks_per_shot(to: Translation, name: str, value: Any) -> None:
    blocks = parse_value(name, number(0, 10**6, whole=True), value)
    shots = parse_value("shot_prompts", several(nonblank), to.options.get("shot_prompts") or ())
    if blocks and not shots:
        raise InputError(f"{name} ({label(name)}) needs shot_prompts (--shot-prompts)")
    if blocks and to.options.get("shot_durations") is None:
        to.options["shot_durations"] = [blocks] * len(shots)


def _log_level(to: Translation, name: str, value: Any) -> None:
    nearest = {"debug": "info", "critical": "error"}.get(value.lower()) if isinstance(value, str) else None
    to.options[name] = nearest or value
    if nearest:
        to.notes.append(f"{label(name)} {value} is taken as {nearest}")


Rule = Callable[[Translation, str, Any], None]
_RULES: dict[str, Rule] = {
    "enable_cache_dit": _cache_dit,
    "cache_dit_config": _cache_dit_config,
    "quality": _quality,
    "attention_backend": _attention,
    # --component-residency counts first, and then these two in this order.
    "layerwise_offload_components": _offloaded,
    "cpu_offload_components": _offloaded,
    "warmup_mode": _warmup_mode,
    "cfg_parallel_size": _cfg_parallel,
    "kv_gather_degree": _kv_gather,
    "base_gpu_id": _base_gpu,
    "lora_weight_name": _inside,
    "model_subfolder": _inside,
    "chunks_per_shot": _chunks_per_shot,
    **dict.fromkeys(_WIDENED, _widened),
    "log_level": _log_level,
}


def _rule_for(name: str) -> Rule | None:
    return _attention if name.startswith("component_attention_backends.") else _RULES.get(name)
