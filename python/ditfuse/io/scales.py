"""Joins a quantised weight to the tensors that describe it, by ComfyUI's conventions."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import InputError
from .stored import FP8, NVFP4, PLAIN, Stored

_WEIGHT_SCALES = (".scale_weight", ".weight_scale")
# Activations are quantised by their own values, so stored scales for them are not needed.
_NOTES = (".scale_input", ".input_scale", ".comfy_quant", "scaled_fp8")


def with_scales_attached(stored: dict[str, Stored], layers: Mapping[str, Any]) -> dict[str, Stored]:
    """`layers` are the descriptions that a file has in its metadata, in place of `comfy_quant` tensors."""
    kept = {name: tensor for name, tensor in stored.items() if not name.endswith(_NOTES)}
    for name in [name for name in kept if name.endswith(_WEIGHT_SCALES)]:
        layer = name.rpartition(".")[0]
        owner = f"{layer}.weight"
        if owner not in kept or not (kept[owner].readable or kept[owner].kind in ("I8", "U8")):
            continue
        if kept[owner].scale is not None:
            raise InputError(f"{owner} in {kept[owner].file} has two scales")
        try:
            kept[owner] = _scaled(layer, name, stored, layers)
        except InputError as error:  # It may belong to another network in the file, which nothing reads.
            kept[owner] = dataclasses.replace(kept[owner], fault=str(error))
        del kept[name]
        if stored[owner].kind == "U8":
            kept.pop(f"{layer}.weight_scale_2", None)
    return kept


def _scaled(layer: str, scale_name: str, stored: Mapping[str, Stored], layers: Mapping[str, Any]) -> Stored:
    name = f"{layer}.weight"
    weight = stored[name]
    if weight.kind == "I8":
        weight = _as_int8(name, weight, _description(stored, layers, layer))
    elif weight.kind == "U8":
        weight = _as_nvfp4(name, weight, stored[scale_name], _description(stored, layers, layer))
        scale_name = f"{layer}.weight_scale_2"
        if scale_name not in stored:
            raise InputError(f"{weight.file} is missing {scale_name}")
    scale = stored[scale_name]
    if scale.kind not in PLAIN or not (math.prod(scale.shape) == 1 or _one_a_row(scale, weight)):
        raise InputError(
            f"{scale_name} in {scale.file} is {scale.kind} {list(scale.shape)}; "
            "only one scale for a tensor, or one for each row, is supported"
        )
    return dataclasses.replace(weight, scale=scale.read().float().view(-1, 1))


def _one_a_row(scale: Stored, weight: Stored) -> bool:
    return scale.shape[0] == math.prod(scale.shape) == weight.shape[0]


def _description(stored: Mapping[str, Stored], layers: Mapping[str, Any], layer: str) -> dict[str, Any]:
    file = stored[f"{layer}.weight"].file
    if marker := stored.get(f"{layer}.comfy_quant"):
        raw = marker.read_bytes(torch.empty(marker.nbytes, dtype=torch.uint8, device="cpu"))
        try:
            found = json.loads(raw.numpy().tobytes())
        except ValueError:
            found = None
        if not isinstance(found, dict):
            raise InputError(f"{layer}.comfy_quant in {file} is damaged: it is not a JSON object")
    else:  # The metadata may leave out a prefix that the tensors have.
        parts = layer.split(".")
        found = next(filter(None, (layers.get(".".join(parts[start:])) for start in range(len(parts)))), None)
    if not isinstance(found, dict):
        raise InputError(f"{layer}.weight in {file} holds integers, and no comfy_quant says in what format")
    return {**found["params"], **found} if isinstance(found.get("params"), dict) else found


def _check_format(name: str, weight: Stored, description: Mapping[str, Any], expected: str) -> None:
    found = description.get("format")
    if found != expected or len(weight.shape) != 2:
        raise InputError(
            f"{name} in {weight.file} is {weight.kind} {list(weight.shape)} in the format {found!r}; "
            "of ComfyUI's formats, matrices in fp8, int8_tensorwise and nvfp4 are read"
        )


def _as_int8(name: str, weight: Stored, description: Mapping[str, Any]) -> Stored:
    _check_format(name, weight, description, "int8_tensorwise")
    group = description.get("convrot_groupsize", 256) if description.get("convrot") else 1
    if type(group) is not int or group not in (4**power for power in range(8)) or weight.shape[1] % group:
        raise InputError(
            f"{name} in {weight.file} has a convrot_groupsize of {group!r}; "
            f"it must be a power of 4 that divides its {weight.shape[1]} columns"
        )
    return dataclasses.replace(weight, group=group, is_weight_only=bool(description.get("full_precision_matrix_mult")))


def _as_nvfp4(name: str, weight: Stored, block_scales: Stored, description: Mapping[str, Any]) -> Stored:
    _check_format(name, weight, description, "nvfp4")
    rows, pairs = weight.shape
    padded = -(-rows // 128) * 128, -(-pairs // 32) * 4
    if pairs % 8 or block_scales.nbytes != math.prod(padded) or FP8.get(block_scales.kind) == torch.float8_e5m2:
        shown = f"{block_scales.kind} {list(block_scales.shape)}"
        raise InputError(f"the scales of {name} in {weight.file} are {shown}; NVFP4 needs F8_E4M3 {list(padded)}")
    tiled = dataclasses.replace(block_scales, shape=padded)
    return dataclasses.replace(weight, kind=NVFP4, shape=(rows, 2 * pairs), block_scales=tiled)
