"""From a checked call to a running kernel: registration with torch, gradients, and the choice of backend."""

import abc
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..errors import BackendError, DitfuseWarning
from ._arguments import check_tensor, shape_error
from ._backends import KERNEL_BACKENDS, Backend, Call, backend_order, check_name, default_backend
from ._buffers import empty
from ._layout import check_outputs, conform
from ._plans import Plan, can_plan, is_plain, is_watched, plan_key
from ._trial import Sampler, layout_class, run_trial

_MAX_KEYS, _MAX_PLANS_PER_KEY = 512, 16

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
        self._plans: dict[tuple, tuple[Plan, ...]] = {}
        self._tensors = self.schema.count("Tensor")
        _library.define(f"{self.name}({self.schema}, str? backend) -> ()")
        _library.impl(self.name, self._execute, "CompositeExplicitAutograd")
        torch.library.register_fake(f"ditfuse::{self.name}", lambda *arguments: None, lib=_library)
        self._registered = getattr(torch.ops.ditfuse, self.name).default

    @abc.abstractmethod
    def checked(self, call: Call) -> tuple[Call, Results]:
        """The call as kernels take it, and what it will make. Raises InputError."""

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

    def __call__(self, call: Call, backend: str | None) -> list[Tensor]:
        """Fill the call's outputs, allocating those that it lacks, and return the ones that it makes."""
        if torch.compiler.is_compiling() or is_watched():
            return self._unplanned(call, backend, None)
        try:
            plans = self._plans.get(key := plan_key(call, self._tensors, backend), ())
        except (AttributeError, TypeError):  # Not a tensor, or not hashable: the checks will name it.
            key, plans = None, ()
        for plan in plans:
            if results := plan.run(call):
                return results
        return self._unplanned(call, backend, key)

    def _unplanned(self, original: Call, backend: str | None, key: tuple | None) -> list[Tensor]:
        call, results = self.checked(original)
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

        # The compiler loses a symbolic offset when an op like ours writes into a view, so there a copy fills `out`.
        staged = torch.compiler.is_compiling()
        outs = {
            name: empty(*result, device) if out is None or staged else out
            for name, out, result in zip(self.outputs, given, results, strict=True)
            if result is not None
        }
        arguments = [outs.get(name, value) for name, value in zip(call._fields, call, strict=True)]
        if key is None or not is_plain(call, self._tensors):
            self._registered(*arguments, backend)
        elif (used := self._run(call := self.call_type(*arguments), backend)) and can_plan(self, original, call, used):
            if len(self._plans) >= _MAX_KEYS:
                self._plans.clear()
            self._plans[key] = (Plan(self, original, call, used), *self._plans.get(key, ()))[:_MAX_PLANS_PER_KEY]
        if staged:
            wanted = dict(zip(self.outputs, given, strict=True))
            return [made if wanted[name] is None else wanted[name].copy_(made) for name, made in outs.items()]
        return list(outs.values())

    def _differentiable(self, call: Call, given: list[Tensor | None]) -> list[Tensor]:
        if any(out is not None for out in given):
            # out may be an input, and the backward pass needs that input as it was.
            call = self.call_type(*[value.clone() if isinstance(value, Tensor) else value for value in call])
        pairs = zip(given, self.reference(call), strict=True)
        return [result if out is None else out.copy_(result) for out, result in pairs if result is not None]

    def _execute(self, *arguments: Any) -> None:
        self._run(self.call_type(*arguments[:-1]), arguments[-1])

    def _run(self, call: Call, backend: str | None) -> str | None:
        """Returns the backend's name if a kernel took the tensors just as they are."""
        requested = backend or default_backend(self.name)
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
                outcome = self._try_backend(name, call, automatic=requested == "auto")
                if not isinstance(outcome, str):
                    return name if outcome is call else None
                if requested != "auto":
                    raise BackendError(f"the {name} backend cannot run {self.name}: {outcome}")
        for name, result in zip(self.outputs, self.reference(call), strict=True):
            if result is not None:
                getattr(call, name).copy_(result)
        return None

    def _try_backend(self, name: str, call: Call, automatic: bool) -> Call | str:
        """Run the call on one backend and return it as the kernel took it, or return why that cannot be done."""
        backend = self.backends.get(name)
        if backend is None:
            return "this installation has no such kernels"
        if refusal := backend.refusal(call):
            return refusal
        if automatic and backend.outpaced(call):
            return "the next one is faster"
        conformed, staged = conform(call, self.outputs)
        if backend.needs_trial and (fault := self._trial_fault(name, conformed, warn=automatic)):
            return fault
        backend.run(conformed)
        for output, result in staged.items():
            getattr(call, output).copy_(result)
        return conformed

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
