"""GGUF, through the optional `gguf` package."""

import math
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError, first_line

PREFIX = "GGUF "
# For these, llama.cpp's converter reorders the rows of q and k, so that RoPE turns neighbouring pairs.
_INTERLEAVING_ARCHITECTURES = ("llama", "mistral3")
_LONGEST_USEFUL_ARRAY = 1024


class Entry(NamedTuple):
    shape: tuple[int, ...]
    kind: str
    offset: int
    nbytes: int
    interleaved_heads: int


def _reader(file: Path) -> Any:
    import gguf

    class Reader(gguf.GGUFReader):
        """It steps over a text encoder's vocabulary, which the package takes 15 s and 700 MB to parse for UMT5."""

        def _get_field_parts(self, start: int, raw_type: int) -> Any:
            if raw_type != gguf.GGUFValueType.ARRAY or self.byte_order != "I":
                return super()._get_field_parts(start, raw_type)
            data = memoryview(self.data)
            item_type, count = struct.unpack_from("=IQ", data, start)
            if count <= _LONGEST_USEFUL_ARRAY or item_type == gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(start, raw_type)
            end = start + 12
            if item_type == gguf.GGUFValueType.STRING:
                for _ in range(count):
                    end += 8 + struct.unpack_from("=Q", data, end)[0]
            else:
                end += count * self.gguf_scalar_to_np[item_type]().itemsize
            return end - start, [], [], [gguf.GGUFValueType.ARRAY]

    return Reader(file)


def read_header(file: Path) -> dict[str, Entry]:
    try:
        import gguf
    except ImportError:
        raise InputError(f"{file} is a GGUF file, which needs the gguf package: pip install gguf") from None
    try:
        reader = _reader(file)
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
        heads = _interleaved_heads(file, reader, tensor.name, shape)
        entries[tensor.name] = Entry(shape, kind, int(tensor.data_offset), int(tensor.n_bytes), heads)
    return {
        name: _unfolded(entry, entries.get(name.removesuffix("weight") + "bias")) for name, entry in entries.items()
    }


def _interleaved_heads(file: Path, reader: Any, name: str, shape: tuple[int, ...]) -> int:
    def setting(key: str) -> Any:
        return field.contents() if (field := reader.get_field(key)) else None

    projection = re.fullmatch(r"blk\.\d+\.attn_([qk])\.(weight|bias)", name)
    if not projection or (architecture := setting("general.architecture")) not in _INTERLEAVING_ARCHITECTURES:
        return 0
    key = f"{architecture}.attention.head_count"
    heads = (projection[1] == "k" and setting(f"{key}_kv")) or setting(key)
    if type(heads) is not int or heads < 1 or shape[0] % (2 * heads):
        raise InputError(f"{file} has no {key} that fits the {shape[0]} rows of {name}, so their order is unknown")
    return heads


def _unfolded(weight: Entry, bias: Entry | None) -> Entry:
    """stable-diffusion.cpp joins a 3-D convolution's outputs and inputs in one axis. The bias tells them apart."""
    outputs = math.prod(bias.shape) if bias else 0
    if len(weight.shape) != 4 or not 0 < outputs < weight.shape[0] or weight.shape[0] % outputs:
        return weight
    return weight._replace(shape=(outputs, weight.shape[0] // outputs, *weight.shape[1:]))


def block_values(kind: str) -> int:
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind.removeprefix(PREFIX)]][0]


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
