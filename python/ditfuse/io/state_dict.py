"""Where each of a module's tensors comes from. Matching is strict, and reads no values."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from ..errors import InputError, listed, note
from . import key_map
from .stored import Stored
from .weight import Weight

# What ComfyUI saves beside a network's weights: its table of sigmas, its tokenizers, and CLIP's temperature.
_PASSENGERS = r"(^|\.)(model_sampling\.\w+|spiece_model|tekken_model|logit_scale)$"
# Where an all-in-one file has the networks that are not its transformer.
_BUNDLED = ("vae.", "first_stage_model.", "text_encoders.", "cond_stage_model.", "conditioner.")


class StateDict:
    """A file's tensors, found by a module's names for them."""

    def __init__(
        self, module: nn.Module, key_maps: Sequence[key_map.KeyMap], stored: Mapping[str, Stored], label: str
    ) -> None:
        self.stored = {key_map.standard(key): tensor for key, tensor in stored.items()}
        self.label = label
        tensors = module.state_dict()
        namings = key_map.recognise(key_maps, tensors, self.stored)
        # A bundle may have two networks with the same names, such as CLIP-L and CLIP-G.
        self._key_map, self._prefix = max(namings, key=lambda naming: self._fitting(tensors, *naming))

    def _fitting(self, tensors: Mapping[str, Tensor], naming: key_map.KeyMap, prefix: str) -> int:
        found = ((self.stored.get(prefix + naming(name)[0]), tensor) for name, tensor in tensors.items())
        return sum(stored is not None and stored.shape == tensor.shape for stored, tensor in found)

    def _is_ours(self, key: str) -> bool:
        return key.startswith(self._prefix) and not key.removeprefix(self._prefix).startswith(_BUNDLED)

    def _keys(self, name: str) -> list[str]:
        return [self._prefix + key for key in key_map.keys(self._key_map, name)]

    def has(self, name: str) -> bool:
        return any(key in self.stored for key in self._keys(name))

    def shape(self, name: str) -> tuple[int, ...]:
        if missing := [key for key in self._keys(name) if key not in self.stored]:
            raise InputError(f"{self.label} is missing {listed(missing)}; is it a file for this model?")
        shapes = [self.stored[key].shape for key in self._keys(name)]
        return sum(shape[0] for shape in shapes), *shapes[0][1:]

    def depth(self, blocks: str) -> int:
        """How many numbered modules there are under this name."""
        pattern = re.compile(re.escape(self._keys(blocks)[0]) + r"\.(\d{1,3})\.")
        return max((int(found[1]) + 1 for key in self.stored if (found := pattern.match(key))), default=0)

    def refuse(self, reasons: Mapping[str, str]) -> None:
        """If a key matches one of these patterns."""
        for pattern, reason in reasons.items():
            if key := next(filter(re.compile(pattern).search, self.stored), None):
                raise InputError(f"{self.label} has {key}: {reason}")

    def match(self, module: nn.Module, may_leave: str, notes_others: bool = True) -> list[Weight]:
        """Nothing may be missing or misshapen, and only keys that match the pattern `may_leave` may be left over."""
        unneeded = re.compile(f"{may_leave}|{_PASSENGERS}")
        needed = {key for key in self.stored if not unneeded.search(key)}
        ours = set(filter(self._is_ours, needed))
        for key in sorted(ours):
            if fault := self.stored[key].fault:
                raise InputError(fault)
            if not self.stored[key].readable:
                accepted = "only fp64, fp32, fp16, bf16, fp8, GGUF, and ComfyUI's int8 and NVFP4 weights are read"
                raise InputError(f"{key} in {self.stored[key].file} is {self.stored[key].kind}; {accepted}")
        tensors = module.state_dict(keep_vars=True)
        aliases = dict[int, list[str]]()
        for name, tensor in tensors.items():
            aliases.setdefault(id(tensor), []).append(name)
        stored_as = [next(filter(self.has, reversed(group)), group[0]) for group in aliases.values()]
        if missing := {key for name in stored_as for key in self._keys(name)} - self.stored.keys():
            raise InputError(f"{self.label} is missing {listed(missing)}")
        if unused := ours - {key for name in tensors for key in self._keys(name)}:
            raise InputError(f"{self.label} has tensors that its config leaves no place for: {listed(unused)}")
        if notes_others and (others := needed - ours):
            read = f"{self._prefix}*" if self._prefix else "one network"
            note(f"only {read} is read from {self.label}, and not {listed(others)}")
        return [
            self._weight(group, name, tensors[name]) for group, name in zip(aliases.values(), stored_as, strict=True)
        ]

    def _weight(self, aliases: list[str], name: str, like: Tensor) -> Weight:
        rows, *rest = like.shape or (1,)
        parts = []
        for piece in key_map.pieces(self._key_map, name, rows):
            key = self._prefix + piece.key
            wanted = [piece.rows * piece.parts, *rest]
            tensor = self.stored[key]
            if tensor.shape in _folded(wanted):
                tensor = dataclasses.replace(tensor, shape=tuple(wanted))
            # Namings differ on axes of size 1: one's 1 x 1 convolution is another's linear layer.
            if [size for size in tensor.shape if size != 1] != [size for size in wanted if size != 1]:
                raise InputError(f"{self.label}: {key} is {list(tensor.shape)}, but the config implies {wanted}")
            if tensor.kind == "I64" and like.is_floating_point():
                raise InputError(f"{key} in {tensor.file} is I64, and not a floating-point type")
            parts.append(tensor if piece.half is None else tensor.rows(piece.half * piece.rows, piece.rows))
        return Weight(aliases, tuple(like.shape), parts, like.dtype)


def _folded(shape: Sequence[int]) -> list[tuple[int, ...]]:
    """ggml has four axes at most, so converters join two neighbouring axes of a 3-D convolution's weight."""
    joined = range(4) if len(shape) == 5 else ()
    return [(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]) for axis in joined]
