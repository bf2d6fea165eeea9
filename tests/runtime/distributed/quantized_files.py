"""A tiny checkpoint's transformer as a quantised file of each kind."""

import importlib
import json

import gguf
import torch
from safetensors.torch import save_file

import ditfuse
from ditfuse import ops
from support.backends import unavailable
from support.inside import dit_of
from support.single_files import finish_gguf, respelled


def _marker(**description):
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)


def _fp8(weight):
    rounded = ops.Fp8.of(weight)
    return {"weight": rounded.values, "weight_scale": rounded.scales}


def _int8(weight, **description):
    rounded = ops.Int8.of(weight)
    marker = _marker(format="int8_tensorwise", convrot=True, convrot_groupsize=rounded.group, **description)
    return {"weight": rounded.values, "weight_scale": rounded.scales, "comfy_quant": marker}


def _nvfp4(weight):
    try:
        kitchen = importlib.import_module("comfy_kitchen.backends.eager.quantization")
    except ImportError:
        unavailable("comfy-kitchen is not installed")
    scale = weight.abs().max() / (6 * 448)
    pairs, blocks = kitchen.quantize_nvfp4(weight, scale)
    return {"weight": pairs, "weight_scale": blocks, "weight_scale_2": scale, "comfy_quant": _marker(format="nvfp4")}


_LAYERS = {
    "fp8": _fp8,
    "int8": _int8,
    "widened int8": lambda weight: _int8(weight, full_precision_matrix_mult=True),
    "nvfp4": _nvfp4,
}
KINDS = [*_LAYERS, "gguf"]


def save_quantized(folder, kind, file):
    stored = respelled(dit_of(ditfuse.load(folder, dit_precision="fp32", device="cpu")).load())
    matrices = {key: tensor for key, tensor in stored.items() if "blocks" in key and tensor.ndim == 2}
    if kind != "gguf":
        for key, weight in matrices.items():
            stored |= {key.removesuffix("weight") + name: t for name, t in _LAYERS[kind](weight).items()}
        save_file(stored, file := file.with_suffix(".safetensors"))
        return file
    writer = gguf.GGUFWriter(file := file.with_suffix(".gguf"), "dit")
    for key, tensor in stored.items():
        if key in matrices and tensor.shape[1] % 32 == 0:
            blocks = gguf.GGMLQuantizationType.Q4_0
            writer.add_tensor(key, gguf.quantize(tensor.numpy(), blocks), raw_dtype=blocks)
        else:
            writer.add_tensor(key, tensor.numpy())
    finish_gguf(writer)
    return file
