"""Other ways to write an option: SGLang Diffusion's names for it, shorthands, and mappings of dotted flags."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import InputError
from .fields import label, parse_value
from .files import SIZES
from .parsers import assignments, boolean
from .problems import Problems

_NETWORKS = ("transformer", "transformer_2", "vae", "text_encoder", "text_encoder_2", "image_encoder", "tokenizer")

# --help shows these beside our own names.
SYNONYMS = {
    "prompt_path": "prompt_file_path",
    "num_outputs": "num_outputs_per_prompt",
    "image_paths": "image_path",
    "dp": "dp_size",
    "data_parallel_size": "dp_size",
    "tp": "tp_size",
    "sp_size": "sp_degree",
    "mode": "performance_mode",
    "transformer_weights_path": "transformer_path",
}
RENAMED = {
    **SYNONYMS,
    **{f"{name}_weights_path": f"{name}_path" for name in _NETWORKS},
    **{f"component_{kind}.{name}": f"{name}_path" for name in _NETWORKS for kind in ("paths", "weights_paths")},
    "video_dit_path": "transformer_path",
    "video_dit_2_path": "transformer_2_path",
    "video_vae_path": "vae_path",
    "precision": "dit_precision",
    "cfg_parallel_degree": "cfg_parallel_size",
    "layerwise_offload_modules": "layerwise_offload_components",
    "diffusers_attention_backend": "attention_backend",
    "vae_config.use_tiling": "vae_tiling",
    "component_precisions.vae": "vae_precision",
    "component_precisions.image_encoder": "image_encoder_precision",
}
SHORTHANDS: dict[str, dict[str, Any]] = {
    **{name: {"height": height, "width": width} for name, (width, height) in SIZES.items()},
    "no_save_output": {"save_output": False},
}
# A config or a keyword gives as one mapping what the command line gives as --group.name flags.
GROUPS = (
    "vae_config",
    "dit_config",
    "component_paths",
    "component_weights_paths",
    "component_precisions",
    "component_quantizations",
    "component_quantization_ignored_layers",
    "component_direct_gpu_weight_loading",
    "component_attention_backends",
)


def respelled(given: Mapping[str, Any], problems: Problems) -> dict[str, Any]:
    """With one name for each option, so that flags can override a config."""
    options: dict[str, Any] = {}
    for name, value in sorted(
        _flattened(given, problems), key=lambda pair: pair[0] in RENAMED or pair[0] in SHORTHANDS
    ):
        with problems.gathering():
            if name not in SHORTHANDS:
                set_once(options, name, RENAMED.get(name, name), value)
            elif value is not None and parse_value(name, boolean, value):
                for meant, its_value in SHORTHANDS[name].items():
                    set_once(options, name, meant, its_value)
    return options


def set_once(options: dict[str, Any], source: str, name: str, value: Any) -> None:
    if options.get(name) is None:
        options[name] = value
    elif value is not None and value != options[name]:
        raise InputError(f"{label(source)} sets {label(name)}, which is already set")


def _flattened(given: Mapping[str, Any], problems: Problems) -> Iterator[tuple[str, Any]]:
    for name, value in given.items():
        if name not in GROUPS:
            yield name, value
        elif value is not None:
            with problems.gathering():
                members = value if isinstance(value, dict) else parse_value(name, assignments, value)
                yield from ((f"{name}.{key}".replace("-", "_"), member) for key, member in members.items())
