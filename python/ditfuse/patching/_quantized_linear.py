"""What `quantize` turns a linear layer into."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import ops
from ..errors import InputError
from ..ops._int8 import group_for

FORMAT_VERSION = 1
METHODS = ("int8", "fp8")


class QuantizedLinear(nn.Linear):
    """Its tensors are integers, so that casting the model leaves them alone. The scales' bits are fp32."""

    method: str
    qweight: nn.Parameter
    qscale: nn.Parameter
    _like: Tensor

    @classmethod
    def convert(cls, layer: Any, method: str) -> None:
        """In place, so that hooks and references to the layer stay."""
        weight = layer._parameters.pop("weight").detach()
        layer.__class__ = cls
        layer.method = method
        for name, tensor in layer._rounded(weight).items():
            layer.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        layer.register_buffer("_like", weight.new_empty(0), persistent=False)

    def _rounded(self, weight: Tensor) -> dict[str, Tensor]:
        rounded = ops.quantize_int8(weight[None], backend="auto") if self.method == "int8" else ops.Fp8.of(weight)
        values = rounded.values.view(torch.int8).reshape(weight.shape)
        return {"qweight": values, "qscale": rounded.scales.view(torch.int32).view(-1, 1)}

    def operand(self, dtype: torch.dtype) -> ops.Int8 | ops.Fp8:
        scales = self.qscale.view(torch.float32)
        if self.method == "int8":
            return ops.Int8(self.qweight, scales, dtype, group_for(self.in_features))
        return ops.Fp8(self.qweight.view(torch.float8_e4m3fn), scales, dtype)

    def forward(self, input: Tensor) -> Tensor:
        kind = input.device.type
        x = input.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else input
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return ops.linear(x, self.operand(x.dtype), bias if x.requires_grad or bias is None else bias.detach())

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Other code asks it for its dtype and device, which cost nothing, and at times for its values."""
        operand = self.operand(self._like.dtype)
        if torch.compiler.is_compiling():  # The compiler drops the widening if nothing reads the result.
            return operand.widened()
        return _ReadOnly(operand.widened, self.qweight.shape, operand.dtype, self.qweight.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise _read_only()
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.method}"

    def _format(self) -> list[int]:
        return [FORMAT_VERSION, METHODS.index(self.method)]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}qformat"] = torch.tensor(self._format(), dtype=torch.int32, device="cpu")
        # LoRA loaders look its width up. Being one row, it makes a plain layer refuse to load rather than stay random.
        destination[f"{prefix}weight"] = self._like.new_zeros(1, self.in_features)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *others: Any) -> None:
        """`state_dict` is a copy, which may be changed."""
        weight = state_dict.pop(f"{prefix}weight", None)
        stored_format = state_dict.pop(f"{prefix}qformat", None)
        if f"{prefix}qweight" in state_dict:
            if stored_format is None or stored_format[0] != FORMAT_VERSION:
                raise InputError(f"{prefix}qformat is missing, or has a version other than {FORMAT_VERSION}")
            if stored_format.tolist() != self._format():
                raise InputError(f"{prefix}qweight was not saved in {self.method}, which this model is quantised to")
        elif weight is not None:
            state_dict.update({prefix + name: tensor for name, tensor in self._rounded(weight.detach()).items()})
        if weight is not None and metadata.get("assign_to_params_buffers"):
            self._like = weight.detach().new_empty(0)
        super()._load_from_state_dict(state_dict, prefix, metadata, *others)


class _ReadOnly(Tensor):
    """Its values are made when they are read. Writing to it, or to a view of it, would be lost, and so is an error."""

    make: Callable[[], Tensor]
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, make: Callable[[], Tensor], shape: Any, dtype: torch.dtype, device: torch.device) -> "_ReadOnly":
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.make = make
        return tensor

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        raise _read_only()

    def numpy(self, *, force: bool = False) -> Any:
        return self.make().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.make().tolist()

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        written = tree_leaves((args[0], (kwargs or {}).get("out"))) if function._schema.is_mutable else ()
        if any(isinstance(tensor, cls) for tensor in written):
            raise _read_only()
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.make(), (args, kwargs or {}))
        result = function(*args, **kwargs)
        if not function.is_view:
            return result
        return tree_map_only(Tensor, lambda view: cls(view.contiguous, view.shape, view.dtype, view.device), result)


def _read_only() -> InputError:
    return InputError(
        "a quantised layer's weight cannot be changed; leave a LoRA unmerged, or merge it before quantize"
    )
