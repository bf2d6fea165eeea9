"""From a checked call to a running kernel: registration with torch, gradients, and the choice of backend."""

import abc
import warnings
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from ..errors import BackendError, DitfuseWarning
from ._arguments import check_tensor, shape_error
from ._backends import KERNEL_BACKENDS, Backend, Call, backend_order, check_name, default_backend
from ._layout import check_outputs, conform
from ._trial import Sampler, layout_class, run_trial

_library = torch.library.Library("ditfuse", "DEF")

# The shape and dtype of each output, or None for one that this call does not make.
Results = Sequence[tuple[Sequence[int], torch.dtype] | None]


class Op(abc.ABC):
    """One fused operation, registered as torch.ops.ditfuse.<name>, which writes into its output arguments."""

    name: ClassVar[str]
    schema: ClassVar[str]
    call_type: ClassVar[type]
    # Each output, with the inputs that a kernel can overwrite with it in place.
    outputs: ClassVar[dict[str, tuple[str, ...]]]
    backend_names: ClassVar[tuple[str, ...]] = KERNEL_BACKENDS
    # How far a kernel on trial may be from the reference: relative RMS error, in units of the dtype's epsilon.
    trial_tolerance: ClassVar[float] = 0.25

    def __init__(self, **backends: Backend) -> None:
        self.backends = backends
        self._verdicts: dict[tuple, str | None] = {}
        _library.define(f"{self.name}({self.schema}, str? backend) -> ()")
        _library.impl(self.name, self._execute, "CompositeExplicitAutograd")
        torch.library.register_fake(f"ditfuse::{self.name}", lambda *arguments: None, lib=_library)
        self._registered = getattr(torch.ops.ditfuse, self.name).default

    @abc.abstractmethod
    def reference(self, call: Call) -> Sequence[Tensor | None]:
        """The results in plain PyTorch, as new tensors."""

    @abc.abstractmethod
    def variant(self, call: Call) -> tuple:
        """The sizes and flags that select a kernel. Never a length."""

    @abc.abstractmethod
    def sample(self, call: Call, draw: Sampler) -> Call:
        """A small random call of the same variant."""

    def check_values(self, call: Call) -> None:  # noqa: B027
        """Check index tensors. Called on the CPU only, where reading them stalls nothing."""

    def __call__(self, call: Call, results: Results, backend: str | None) -> list[Tensor]:
        """Fill the call's outputs, allocating those that it lacks, and return the ones that `results` lists."""
        check_name(backend or "auto", self.backend_names)
        device = call[0].device
        given = [getattr(call, name) for name in self.outputs]
        for out, result in zip(given, results, strict=True):
            if out is not None and result is not None:
                check_tensor("out", out, device, (result[1],))
                if out.shape != result[0]:
                    raise shape_error("out", out, str(list(result[0])))
        if torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in call):
            return self._differentiable(call, given)

        outs = {
            name: torch.empty(result[0], dtype=result[1], device=device) if out is None else out
            for name, out, result in zip(self.outputs, given, results, strict=True)
            if result is not None
        }
        self._registered(*[outs.get(name, value) for name, value in zip(call._fields, call, strict=True)], backend)
        return list(outs.values())

    def _differentiable(self, call: Call, given: list[Tensor | None]) -> list[Tensor]:
        if any(out is not None for out in given):
            # out may be an input, and the backward pass needs that input as it was.
            call = self.call_type(*[value.clone() if isinstance(value, Tensor) else value for value in call])
        pairs = zip(given, self.reference(call), strict=True)
        return [result if out is None else out.copy_(result) for out, result in pairs if result is not None]

    def _execute(self, *arguments: object) -> None:
        call, requested = self.call_type(*arguments[:-1]), str(arguments[-1] or default_backend(self.name))
        outs = [out for name in self.outputs if (out := getattr(call, name)) is not None]
        check_outputs(outs)
        if call[0].is_cpu:
            self.check_values(call)
        # Kernels write through pointers, which autograd cannot see.
        torch.autograd.graph.increment_version(outs)

        if not any(isinstance(value, Tensor) and value.numel() == 0 for value in call):
            for name in backend_order(self.name, call[0].device) if requested == "auto" else (requested,):
                if name == "torch":
                    break
                refusal = self._try_backend(name, call, automatic=requested == "auto")
                if refusal is None:
                    return
                if requested != "auto":
                    raise BackendError(f"the {name} backend cannot run {self.name}: {refusal}")
        for name, result in zip(self.outputs, self.reference(call), strict=True):
            if result is not None:
                getattr(call, name).copy_(result)

    def _try_backend(self, name: str, call: Call, automatic: bool) -> str | None:
        """Run the call on one backend, or return why that cannot be done."""
        backend = self.backends.get(name)
        if backend is None:
            return "this installation has no such kernels"
        if refusal := backend.refusal(call):
            return refusal
        conformed, staged = conform(call, self.outputs)
        if backend.needs_trial and (fault := self._trial_fault(name, conformed, warn=automatic)):
            return fault
        backend.run(conformed)
        for output, result in staged.items():
            getattr(call, output).copy_(result)
        return None

    def _trial_fault(self, name: str, call: Call, warn: bool) -> str | None:
        device = call[0].device
        key = (name, device, self.variant(call), *map(layout_class, call))
        if key not in self._verdicts:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return None
            fault = self._verdicts[key] = run_trial(self, self.backends[name], call)
            if fault and warn:
                message = f"the {name} kernel for {self.name} is not used on {device}: {fault}"
                warnings.warn(f"{message}. The next backend takes over.", DitfuseWarning, stacklevel=2)
        return self._verdicts[key]
