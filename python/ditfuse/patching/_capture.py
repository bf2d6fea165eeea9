"""Traces a kind of block once, has its graph rewritten, and runs that for every block of the kind."""

import contextlib
import dataclasses
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo
import torch.fx.experimental._config
from torch import Tensor
from torch.fx import GraphModule

from ..errors import RunError, first_line
from ..rewriting import _calls
from ..rewriting._backend import Outcome, rewritten
from ..rewriting._memory import WATCHED, written_inputs
from ._instance import thread
from ._stand_ins import Cast, SurpriseError

# A symbolic eps cannot be matched, and two lengths that happen to be equal must not be tied together.
_SETTINGS = {"specialize_float": True, "suppress_errors": False}
_SHAPE_SETTINGS = {"use_duck_shape": False}


class NotCapturedError(Exception):
    """The block's inputs are as they were, and it can still be run in another way."""


@dataclasses.dataclass
class Run:
    """What happened in one call."""

    # Whether to keep a copy of the inputs that the graph writes to, in case a layer then surprises it.
    careful: bool
    outcomes: list[Outcome] = dataclasses.field(default_factory=list)
    saved: list[tuple[Tensor, Tensor]] = dataclasses.field(default_factory=list)
    has_written: bool = False


def _backend(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    for node in module.graph.nodes:
        if hasattr(node.target, "watched"):
            node.meta[WATCHED] = node.target.watched
    written = written_inputs(module.graph)
    outcome = rewritten(module, is_block=True)

    def graph(*inputs: Any) -> Any:
        run = thread.run
        run.outcomes.append(outcome)
        run.has_written |= bool(written)
        if run.careful:
            run.saved += [(inputs[position], inputs[position].clone()) for position in written]
        return outcome.run(*inputs)

    return graph


def _traced(forward: Callable, block: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return NotImplemented
    return forward(block, *args, **kwargs)


def _with_own_code(function: Any) -> Callable:
    """Dynamo keeps its graphs, and counts them against a limit, in the code object."""
    own = types.FunctionType(
        function.__code__.replace(), function.__globals__, None, function.__defaults__, function.__closure__
    )
    own.__kwdefaults__ = function.__kwdefaults__
    return own


@contextlib.contextmanager
def _running(cast: Cast, run: Run, precision: str | None, **settings: Any) -> Iterator[None]:
    before = thread.capturing, thread.cast, thread.run
    thread.capturing, thread.cast, thread.run = True, cast, run
    token = _calls.attention_precision.set(precision)
    try:
        with torch._dynamo.config.patch(_SETTINGS | settings), torch.fx.experimental._config.patch(_SHAPE_SETTINGS):
            yield
    finally:
        _calls.attention_precision.reset(token)
        thread.capturing, thread.cast, thread.run = before
        cast.synchronise()


def _cause(error: BaseException) -> str:
    """Dynamo wraps what went wrong."""
    return first_line(getattr(error, "inner_exception", None) or error).removesuffix(".")


class Capture:
    """For one kind of block, with one structure and one form of its arguments."""

    def __init__(self, forward: Callable, whole: bool) -> None:
        self.forward = forward
        self.failure: str | None = None
        self._has_run = False
        function = _with_own_code(_traced if whole else forward)
        self._compiled = torch.compile(function, backend=_backend, fullgraph=whole, dynamic=True)

    def __call__(self, cast: Cast, args: tuple, kwargs: dict[str, Any], precision: str | None) -> tuple[Any, Run]:
        run = Run(careful=cast.whole and bool(cast.layers) and not self._has_run)
        with contextlib.nullcontext() if self._has_run else _without_tracer_warnings():
            if cast.whole:
                result = self._whole(cast, run, args, kwargs, precision)
            else:
                with _running(cast, run, precision, suppress_errors=True):
                    result = self._compiled(cast.block, *args, **kwargs)
        self._has_run = True
        return result, run

    def _whole(self, cast: Cast, run: Run, args: tuple, kwargs: dict[str, Any], precision: str | None) -> Any:
        try:
            with _running(cast, run, precision):
                result = self._compiled(self.forward, cast.block, args, kwargs)
        except SurpriseError as error:
            self.failure = str(error)
            if run.has_written and not run.careful:
                raise RunError(f"a block had overwritten its input when {error}; the next call allows for it") from None
            for tensor, values in run.saved:
                tensor.copy_(values)
            raise NotCapturedError(self.failure) from None
        except Exception as error:  # Another codebase's code can fail the tracer in any way.
            if run.outcomes:
                raise
            self.failure = f"it cannot be traced whole ({_cause(error)})"
            raise NotCapturedError(self.failure) from None
        if result is NotImplemented:
            raise NotCapturedError("torch's tracer is switched off")
        return result


@contextlib.contextmanager
def _without_tracer_warnings() -> Iterator[None]:
    """They advise on torch.compile, which the user has not called."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"torch\._dynamo")
        yield
