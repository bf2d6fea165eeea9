"""One launch of a kernel, and how to repeat it without Triton's binding and cache lookup, which take longer than
many of the kernels do."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import triton
from torch import Tensor


class Derived(NamedTuple):
    """Stands for the `count` arguments that `make` gives for a tensor, anew at each launch."""

    make: Callable[[Tensor], Sequence[Any]]
    source: Tensor
    count: int = 1  # type: ignore[assignment]


def current_architecture() -> str | None:
    """Such as sm_90 or gfx942, or None in the interpreter."""
    if triton.knobs.runtime.interpret:
        return None
    target = triton.runtime.driver.active.get_current_target()
    return f"sm_{target.arch}" if target.backend == "cuda" else target.arch


class Launch:
    """On the first grid axis, the only one that holds more than 65,535 programs."""

    def __init__(self, function: Any, programs: int, *arguments: Any, **options: Any) -> None:
        self.function, self.programs, self.arguments = function, programs, arguments
        self.options = {**options, "enable_fp_fusion": True}

    def _values(self) -> list[Any]:
        values = [v for a in self.arguments for v in (a.make(a.source) if isinstance(a, Derived) else [a])]
        if (current_architecture() or "").startswith("gfx"):
            # There Triton compiles again once a tensor outgrows 2 GiB. It cannot see a wrapped tensor's size.
            return [triton.reinterpret(v, v.dtype) if isinstance(v, Tensor) else v for v in values]
        return values

    def run(self) -> None:
        self.function[(self.programs,)](*self._values(), **self.options)

    def repeater(self, call: Sequence[Any]) -> Callable[[Sequence[Any]], None]:
        """What launches the same on another call of the same layouts and alignment. No tensor is twice in `call`.

        This leans on Triton's internals, and raises AttributeError, LookupError or TypeError if they have moved.
        """
        compiled = self.function.run(*self._values(), grid=(self.programs,), warmup=True, **self.options)
        launch = compiled[self.programs, 1, 1]
        slots = {id(value): slot for slot, value in enumerate(call) if isinstance(value, Tensor)}
        blank: list[Any] = []
        tensors, derived = [], []
        for argument in self.arguments:
            if isinstance(argument, Derived):
                derived.append(
                    (slice(len(blank), len(blank) + argument.count), argument.make, slots[id(argument.source)])
                )
                blank += [None] * argument.count
            elif isinstance(argument, Tensor):
                tensors.append((len(blank), slots[id(argument)]))
                blank.append(None)
            else:
                blank.append(argument)
        blank += [self.options[name] for name in self.function.arg_names[len(blank) :]]

        def repeat(call: Sequence[Any]) -> None:
            values = blank.copy()
            for position, slot in tensors:
                values[position] = call[slot]
            for positions, make, slot in derived:
                values[positions] = make(call[slot])
            launch(*values)

        return repeat
