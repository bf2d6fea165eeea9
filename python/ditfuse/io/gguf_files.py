"""GGUF, through the optional `gguf` package."""

import math
from pathlib import Path

import torch
from torch import Tensor

from ..errors import InputError, first_line

PREFIX = "GGUF "


def read_header(file: Path) -> dict[str, tuple[tuple[int, ...], str, int, int]]:
    """Each tensor's shape, kind, offset and size."""
    try:
        import gguf
    except ImportError:
        raise InputError(f"{file} is a GGUF file, which needs the gguf package: pip install gguf") from None
    try:
        reader = gguf.GGUFReader(file)
    except Exception as error:  # A damaged header fails wherever it happens to.
        raise InputError(f"{file} is cut off or damaged ({first_line(error)}); download it again") from None
    if reader.byte_order != "I":
        raise InputError(f"{file} has the other byte order")
    entries = {}
    for tensor in reader.tensors:
        # ComfyUI's converter reshapes what GGUF cannot hold, and notes the true shape.
        noted = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        shape = tuple(map(int, noted.contents() if noted else reversed(tensor.shape)))
        kind = tensor.tensor_type.name
        if math.prod(shape) != tensor.n_elements:
            raise InputError(f"{tensor.name} in {file} does not have the {list(shape)} values that its header claims")
        if kind not in ("F64", "F32", "F16", "BF16"):
            try:
                dequantize(torch.zeros(gguf.GGML_QUANT_SIZES[tensor.tensor_type][1], dtype=torch.uint8), PREFIX + kind)
            except NotImplementedError:
                raise InputError(
                    f"{tensor.name} in {file} is {kind}, which the gguf package cannot dequantise"
                ) from None
            kind = PREFIX + kind
        entries[tensor.name] = shape, kind, int(tensor.data_offset), int(tensor.n_bytes)
    return entries


def dequantize(raw: Tensor, kind: str) -> Tensor:
    """fp32 [blocks, values in a block], on the device of the bytes."""
    import gguf
    from diffusers.quantizers.gguf.utils import dequantize_functions

    block_type = gguf.GGMLQuantizationType[kind.removeprefix(PREFIX)]
    values, size = gguf.GGML_QUANT_SIZES[block_type]
    blocks = raw.view(-1, size)
    # diffusers has the common types in torch, which keeps the work on the device.
    if block_type in dequantize_functions:
        return dequantize_functions[block_type](blocks, values, size, torch.float32).contiguous()
    return torch.from_numpy(gguf.dequantize(blocks.cpu().numpy(), block_type)).to(raw.device)
