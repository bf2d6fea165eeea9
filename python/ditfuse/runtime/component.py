"""One network of a pipeline: checked early, loaded when needed, and placed from outside its own code."""

import contextlib
import gc
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..errors import InputError, first_line
from ..io import weights
from ..io.checkpoint import Checkpoint


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return ops.linear(input, self.weight, self.bias)


def use_fast_linears(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear


def stream_to(module: nn.Module, device: torch.device) -> None:
    """Leave the weights in host memory, and lend each layer's to the device only while it runs."""
    for layer in module.modules():
        if isinstance(layer, nn.Embedding):
            # A lookup needs a few rows of a very large table, so it is the rows that travel.
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].cpu())
            layer.register_forward_hook(lambda _, inputs, rows: rows.to(device))
        elif resting := dict(layer.named_parameters(recurse=False)):

            def lend(layer: nn.Module, inputs: Any, resting: dict[str, nn.Parameter] = resting) -> None:
                layer._parameters.update({name: nn.Parameter(p.to(device), False) for name, p in resting.items()})

            def take_back(
                layer: nn.Module, inputs: Any, output: Any, resting: dict[str, nn.Parameter] = resting
            ) -> None:
                layer._parameters.update(resting)

            layer.register_forward_pre_hook(lend)
            layer.register_forward_hook(take_back, always_call=True)


class Component:
    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        build: Callable[[dict[str, Any]], nn.Module],
        device: torch.device,
        dtype: torch.dtype,
        in_fp32: Collection[str] = (),
        offload: bool | None = False,
    ) -> None:
        """`offload` keeps it off the device between uses; None does so if it is over 1 GiB."""
        self._checkpoint, self._name, self._build, self._in_fp32 = checkpoint, name, build, in_fp32
        self._config, self._device, self._dtype = checkpoint.config(name), device, dtype
        self._stored: dict[str, weights.Stored] | None = None
        self._module: nn.Module | None = None
        # Has the sizes and the config, but no weights.
        self.outline: Any = self._build_on_meta()
        size = sum(parameter.numel() for parameter in self.outline.parameters()) * dtype.itemsize
        self.offloaded = size > 2**30 if offload is None else offload

    def _build_on_meta(self) -> nn.Module:
        try:
            with torch.device("meta"):
                return self._build(self._config).eval()
        except InputError:
            raise
        except Exception as error:  # Each library has its own way to reject a config.
            file = self._checkpoint.folder / self._name / "config.json"
            raise InputError(f"{file} does not describe a model that can be built: {first_line(error)}") from None

    def verify(self) -> dict[str, weights.Stored]:
        """Fetch the files and check every tensor's name and shape, without reading any."""
        if self._stored is None:
            stored = weights.read_headers(self._checkpoint.weight_files(self._name))
            weights.match(self.outline, stored, str(self._checkpoint.folder / self._name))
            self._stored = stored
        return self._stored

    def load(self) -> Any:
        if self._module is None:
            # Weights made in inference mode could never be edited afterwards.
            with torch.inference_mode(False):
                module, home = self._build_on_meta(), torch.device("cpu") if self.offloaded else self._device
                weights.fill(module, self.verify(), home, self._dtype, self._in_fp32)
            use_fast_linears(module)
            if home != self._device:
                stream_to(module, self._device)
            self._module = module
        return self._module

    def set_aside(self) -> None:
        """After a use. When the device is the CPU, the only place to offload to is the checkpoint."""
        if self.offloaded and self._device.type == "cpu":
            self.release()

    @contextlib.contextmanager
    def parked(self) -> Iterator[None]:
        """Lend its device memory to something else for a while."""
        module = self.load().cpu()
        try:
            yield
        finally:
            module.to(self._device)

    def release(self) -> None:
        if self._module is not None:
            self._module = None
            gc.collect()
            if self._device.type == "cuda":
                torch.cuda.empty_cache()
