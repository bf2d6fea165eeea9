"""From a checked call to a running kernel: registration with torch, gradients, and the choice of backend."""

import abc
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..errors import BackendError, DitfuseWarning, FaultyBackendError
from . import _cards, _tables
from ._arguments import check_tensor, needs_gradient, shape_error
from ._backends import KERNEL_BACKENDS, Backend, Call, Make, backend_order, check_name, default_backend
from ._buffers import empty
from ._launch_cache import CachedLaunch, can_cache, is_plain, launch_key
from ._layout import check_outputs, check_storages, conform, finished
from ._private import is_transformed, is_watched
from ._self_check import RandomInputs, layout_class, self_check

_MAX_KEYS = 512
_MAX_LAUNCHES_PER_KEY = 16

_library = torch.library.Library("ditfuse", "DEF")

# The shape and dtype of each output, or None for one that this call does not make.
Results = Sequence[tuple[Sequence[int], torch.dtype] | None]


def needs_reference(*values: Any) -> bool:
    """Whether torch must see each step: for a derivative of either mode, or for a torch.func transform."""
    return needs_gradient(*values) or is_transformed(*values)


class Op(abc.ABC):
    """One fused operation, registered as torch.ops.ditfuse.<name>, which writes into its output arguments."""

    name: ClassVar[str]
    schema: ClassVar[str]
    call_type: ClassVar[type]
    # Each output, with the inputs that a kernel can overwrite with it in place.
    outputs: ClassVar[dict[str, tuple[str, ...]]]
    backend_names: ClassVar[tuple[str, ...]] = KERNEL_BACKENDS
    # How far a kernel under self-check may be from the reference: relative RMS error, in units of the dtype's epsilon.
    self_check_tolerance: ClassVar[float] = 0.25

    def __init__(self, **backends: Backend) -> None:
        self.backends = backends
        self._verdicts: dict[tuple, str | None] = {}
        self._launches: dict[tuple, tuple[CachedLaunch, ...]] = {}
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
    def sample(self, call: Call, draw: RandomInputs) -> Call:
        """A small random call of the same variant."""

    def differentiable(self, call: Call, backend: str | None) -> Sequence[Tensor | None]:
        """What runs where `needs_reference`."""
        return self.reference(call)

    def sample_kind(self, call: Call) -> tuple:
        """What else `sample` takes over from the call, because a backend's way may depend on it."""
        return ()

    def lengths(self, call: Call) -> tuple[int, ...]:
        """What, besides the form, decides which backend is fastest."""
        return (call[0].shape[0] * call[0].shape[1],)

    def form(self, call: Call) -> str:
        """What the calls have in common that one entry of a tuning table serves."""
        inputs = [(name, value) for name, value in zip(call._fields, call, strict=True) if name not in self.outputs]
        dtypes = [f"{name}:{str(value.dtype)[6:]}" for name, value in inputs if isinstance(value, Tensor)]
        return " ".join((self.name, *dtypes, *map(str, self.variant(call))))

    def check_values(self, call: Call) -> None:  # noqa: B027
        """Check index tensors. Called on the CPU only, where reading them stalls nothing."""

    def fixed_order(self, call: Call) -> list[str]:
        """What automatic mode tries for a checked call without a tuning table, before the reference."""
        names = [name for name in backend_order(self.name, call[0].device) if name in self.backends]
        return sorted(names, key=lambda name: self.backends[name].outpaced(call))

    def order(self, call: Call) -> list[str]:
        names = self.fixed_order(call)
        device = call[0].device
        if _tables.tables_for(device) and (race := _tables.race_for(device, self.form(call), self.lengths(call))):
            winner = [race.winner] if race.winner in self.exact_backends() else []
            return [name for name in dict.fromkeys(winner + names) if name not in race.struck]
        return names

    def scoped_backend(self) -> str:
        """For a call that names none. A backend that is named for all ops does not bind one that it does not have."""
        name = default_backend(self.name)
        return name if name in self.backend_names else "auto"

    def tolerance(self, call: Call) -> float:
        return self.self_check_tolerance

    def exact_backends(self) -> list[str]:
        return [name for name, backend in self.backends.items() if not backend.lossy]

    def forget_launches(self) -> None:
        self._launches.clear()

    def __call__(self, call: Call, backend: str | None, spare: bool = False) -> list[Tensor]:
        """Fill the call's outputs, allocating those that it lacks, and return the ones that it makes.

        With `spare`, its outputs are only on offer: a backend that allocates its own results returns those.
        """
        if torch.compiler.is_compiling() or is_watched():
            return self._uncached(call, backend, spare, None)
        try:
            launches = self._launches.get(key := launch_key(call, self._tensors, backend, spare), ())
        except (AttributeError, TypeError):  # Not a tensor, or not hashable: the checks will name it.
            key = None
            launches = ()
        for launch in launches:
            if results := launch.run(call):
                return results
        return self._uncached(call, backend, spare, key)

    def _uncached(self, original: Call, backend: str | None, spare: bool, key: tuple | None) -> list[Tensor]:
        check_storages(**original._asdict())
        call, results = self.checked(original)
        if not isinstance(backend, str) or backend not in self.backends:
            check_name(backend or "auto", self.backend_names)
        device = call[0].device
        given = [getattr(call, name) for name in self.outputs]
        for out, result in zip(given, results, strict=True):
            if out is not None and result is not None:
                check_tensor("out", out, device, (result[1],))
                if out.shape != result[0]:
                    raise shape_error("out", out, str(list(result[0])))
        check_outputs([out for out in given if out is not None])
        if needs_reference(*call):
            return self._run_differentiably(call, backend, [None] * len(given) if spare else given)

        # The compiler loses a symbolic offset when an op like ours writes into a view, so there a copy fills `out`.
        staged = torch.compiler.is_compiling()
        outs = {
            name: empty(*result, device) if out is None or staged else out
            for name, out, result in zip(self.outputs, given, results, strict=True)
            if result is not None
        }
        arguments = [outs.get(name, value) for name, value in zip(call._fields, call, strict=True)]
        if key is not None and is_plain(call, self._tensors):
            placed = not spare and any(out is not None for out in given)
            return self._run_and_cache(original, self.call_type(*arguments), backend, key, placed, spare)
        self._registered(*arguments, backend)
        if staged:
            wanted = dict(zip(self.outputs, given, strict=True))
            return [made if wanted[name] is None else wanted[name].copy_(made) for name, made in outs.items()]
        return list(outs.values())

    def _run_and_cache(
        self, original: Call, call: Call, backend: str | None, key: tuple, placed: bool, spare: bool
    ) -> list[Tensor]:
        name, conformed, staged = self._choose(call, backend)
        make: Make | None = None
        if not placed and name != "torch" and (library := self.backends[name].maker(conformed)):
            make = finished(library, contiguous=not spare)
            results = [result for result in make(conformed) if result is not None]
        else:
            results = self._fill(call, name, conformed, staged)
        if name != "torch" and conformed is call and can_cache(self, original, call, name):
            if len(self._launches) >= _MAX_KEYS:
                self._launches.clear()
            launch = CachedLaunch(self, original, call, name, make)
            self._launches[key] = (launch, *self._launches.get(key, ()))[:_MAX_LAUNCHES_PER_KEY]
        return results

    def _run_differentiably(self, call: Call, backend: str | None, given: list[Tensor | None]) -> list[Tensor]:
        if any(out is not None for out in given):
            # out may be an input, and the backward pass needs that input as it was.
            call = self.call_type(*[value.clone() if isinstance(value, Tensor) else value for value in call])
        pairs = zip(given, self.differentiable(call, backend), strict=True)
        return [result if out is None else out.copy_(result) for out, result in pairs if result is not None]

    def _execute(self, *arguments: Any) -> None:
        call = self.call_type(*arguments[:-1])
        # A compiled graph comes straight here.
        check_storages(**call._asdict())
        check_outputs(self._outs(call))
        self._fill(call, *self._choose(call, arguments[-1]))

    def _outs(self, call: Call) -> list[Tensor]:
        return [out for name in self.outputs if (out := getattr(call, name)) is not None]

    def _choose(self, call: Call, backend: str | None) -> tuple[str, Call, dict[str, Tensor]]:
        """The backend that will run the call, the call as it can take it, and the outputs to copy back from there."""
        requested = backend or self.scoped_backend()
        if call[0].is_cpu:
            self.check_values(call)
        if requested == "torch" or any(isinstance(value, Tensor) and value.numel() == 0 for value in call):
            return "torch", call, {}
        for name in self.order(call) if requested == "auto" else (requested,):
            refusal = self.refusal(name, call)
            fault = None
            if not refusal:
                conformed, staged = conform(call, self.outputs)
                if self.is_self_checked(name, call):
                    fault = self._self_check_fault(name, conformed, warn=requested == "auto")
                if not fault:
                    return name, conformed, staged
            if requested != "auto":
                kind = FaultyBackendError if fault else BackendError
                raise kind(f"the {name} backend cannot run {self.name}: {refusal or fault}")
        return "torch", call, {}

    def _fill(self, call: Call, backend: str, conformed: Call, staged: dict[str, Tensor]) -> list[Tensor]:
        # Kernels write through pointers, which autograd cannot see.
        torch.autograd.graph.increment_version(outs := self._outs(call))
        if backend == "torch":
            results = zip(self.outputs, self.reference(call), strict=True)
            staged = {name: result for name, result in results if result is not None}
        else:
            self.backends[backend].run(conformed)
        for name, result in staged.items():
            getattr(call, name).copy_(result)
        return outs

    def refusal(self, name: str, call: Call) -> str | None:
        return self.backends[name].refusal(call) if name in self.backends else "this installation has no such kernels"

    def is_self_checked(self, name: str, call: Call) -> bool:
        return self.backends[name].needs_self_check or _cards.card_of(call[0].device) is not None

    def _self_check_fault(self, name: str, call: Call, warn: bool) -> str | None:
        device = call[0].device
        key = (name, device, self.variant(call), self.sample_kind(call), *map(layout_class, call))
        if key not in self._verdicts:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return None
            fault = self._verdicts[key] = self_check(self, self.backends[name], call)
            if fault and warn:
                message = f"the {name} kernel for {self.name} is not used on {device}: {fault}"
                warnings.warn(f"{message}. The next backend takes over.", DitfuseWarning, stacklevel=2)
        return self._verdicts[key]
