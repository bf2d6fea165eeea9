"""The alpha of layers that have no tensor for it: from PEFT's config, diffusers' header, or a plain header entry."""

import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ...errors import InputError, note
from ..tensors import read_metadata
from ..text import read_mapping
from .factors import METHODS
from .names import Layer

_PLAIN_ENTRIES = ("lora_alpha", "network_alpha", "alpha")
_NETWORKS = ("transformer", "transformer_2", "text_encoder", "text_encoder_2")
# These initialisations take the adapter's starting values out of the checkpoint's weights.
_CHANGES_THE_BASE = re.compile("pissa|olora|corda|loftq|lora_ga", re.IGNORECASE)


class Config:
    """The fields of PEFT's LoraConfig, LoKrConfig or LoHaConfig."""

    def __init__(self, values: Mapping[str, Any], file: Path) -> None:
        self._values = values
        self._file = file
        self._patterns: dict[str, list[tuple[re.Pattern[str], Any]]] = {}
        if _CHANGES_THE_BASE.match(start := str(values.get("init_lora_weights"))):
            note(f"{file} began with {start}, and so is right only on the weights that PEFT changed for it")

    def strength(self, layer: Layer, rank: int | None, alpha: float | None) -> float | None:
        """`alpha` overrules the config's. A LoKr of two whole factors has no rank of its own. None if one lacks."""
        try:
            if alpha is None:
                alpha = self._own("alpha_pattern", layer, _alpha_of(self._values))
            rank = rank or self._own("rank_pattern", layer, self._values.get("r"))
            if alpha is None or rank is None:
                return None
            return float(alpha) / (math.sqrt(rank) if self._values.get("use_rslora") else rank)
        except (AttributeError, TypeError, ValueError, ArithmeticError, re.error):
            raise InputError(f"the alpha or rank stored for {layer.name} in {self._file} is not usable") from None

    def _own(self, field: str, layer: Layer, usual: Any) -> Any:
        """The first pattern that matches the end of the layer's name."""
        if field not in self._patterns:
            given = self._values.get(field) or {}
            self._patterns[field] = [(re.compile(rf"(.*\.)?({key})"), value) for key, value in given.items()]
        patterns = self._patterns[field]
        return next((v for p, v in patterns if p.fullmatch(layer.path) or p.fullmatch(layer.name)), usual)


def read_configs(file: Path, ranks: Collection[int], layers: Collection[Layer]) -> dict[str, Config]:
    """By a layer's owner. The one under "" serves every other."""
    header = read_metadata(file)
    beside = file.with_name("adapter_config.json")
    if file.stem == "adapter_model" and beside.exists():
        return {"": Config(read_mapping(beside), file)}
    # With these, a trainer's alpha in the header is only a record, and the file is not PEFT's.
    has_alpha_tensors = any("alpha" in layer.keys for layer in layers)
    alpha = None if has_alpha_tensors else _plain_alpha(header, file)
    if "lora_adapter_metadata" in header:
        return _from_diffusers(header["lora_adapter_metadata"], file, alpha)
    config = _borrowed(beside, file, ranks, alpha, layers) if beside.exists() and not has_alpha_tensors else {}
    return {"": Config({"lora_alpha": alpha, **config}, file)}


def _alpha_of(config: Mapping[str, Any]) -> Any:
    return config.get("alpha") if config.get("lora_alpha") is None else config["lora_alpha"]


def _from_diffusers(text: str, file: Path, plain_alpha: float | None) -> dict[str, Config]:
    """A pipeline puts a network's name before each field, and a lone model does not."""
    fields: dict[str, dict[str, Any]] = {network: {} for network in ("", *_NETWORKS)}
    try:
        for key, value in json.loads(text).items():
            network, _, field = key.rpartition(".")
            fields.get(network, {})[field] = value
    except (ValueError, AttributeError, RecursionError):
        raise InputError(f"the lora_adapter_metadata of {file} is not a JSON object") from None
    first, second = fields.pop("transformer"), fields.pop("transformer_2")
    own = {**fields, "": first or second, "transformer_2": second or first}
    return {owner: Config({"alpha": plain_alpha} | fields[""] | values, file) for owner, values in own.items()}


def _plain_alpha(header: Mapping[str, str], file: Path) -> float | None:
    found = None
    for entry in (entry for entry in _PLAIN_ENTRIES if entry in header):
        try:
            alpha = float(header[entry])
        except ValueError:
            alpha = math.nan
        if not 0 < alpha < math.inf:
            note(f"{entry} in the header of {file} is {header[entry][:40]!r}, not a positive number, and is ignored")
        elif found not in (None, alpha):
            note(f"the header of {file} has two alphas; {found:g} is used, and not its {entry} of {alpha:g}")
        else:
            found = alpha
    return found


def _borrowed(
    beside: Path, file: Path, ranks: Collection[int], alpha: float | None, layers: Collection[Layer]
) -> dict[str, Any]:
    """Weights are often renamed, but in a folder of many adapters the config may be another's."""
    try:
        config = read_mapping(beside)
    except InputError as error:
        note(f"{error}; it is ignored")
        return {}
    patterns = config.get("rank_pattern")
    its_ranks = [config.get("r"), *(patterns.values() if isinstance(patterns, dict) else ())]
    if ("r" in config and any(rank not in its_ranks for rank in ranks)) or alpha not in (None, _alpha_of(config)):
        note(f"{beside} is ignored, since its rank or alpha is not that of {file.name}")
        return {}
    if not _describes(config, layers):
        note(f"{beside} is ignored, since its method or its layers are not those of {file.name}")
        return {}
    if any(file.parent.glob("adapter_model.*")):
        note(f"{file.name} takes its alpha from {beside}; if that is only adapter_model's, give --lora-alpha")
    return config


def _describes(config: Mapping[str, Any], layers: Collection[Layer]) -> bool:
    method = config.get("peft_type")
    roles = METHODS.get(str(method).lower(), ())
    if method and not any(role in layer.keys for layer in layers for role in roles):
        return False
    targets = config.get("target_modules")
    return not isinstance(targets, list) or any(layer.path.endswith(str(end)) for layer in layers for end in targets)
