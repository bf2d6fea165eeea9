"""Traces a kind of block once, has its graph rewritten, and runs that for every block of the kind."""

import contextlib
import dataclasses
import logging
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch._dynamo
import torch.fx.experimental._config
from torch import Tensor
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule

from ..errors import RunError, first_line
from ..rewriting import _calls
from ..rewriting._backend import Outcome, calls_flex_attention, depends_on_values, rewritten
from ..rewriting._memory import WATCHED, written_inputs
from ._instance import thread
from ._stand_ins import Cast, SurpriseError

# A symbolic eps cannot be matched, and two lengths that happen to be equal must not be tied together.
_SETTINGS = {"specialize_float": True, "suppress_errors": False}
_SHAPE_CONFIG: Any = torch.fx.experimental._config
_SHAPE_SETTINGS = {"use_duck_shape": False}
# LTX-2's block, the largest that we know of, has about 600.
_MOST_NODES = 2500
_LOGGERS = ("torch._dynamo", "torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes")
_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
_DEVICES = ("cpu", "cuda")
_ON_VALUES = "its course depends on its tensors' values"


class NotCapturedError(Exception):
    """The block's inputs are as they were, and it can still be run in another way."""

    def __init__(self, reason: str, try_parts: bool = True, capture: "Capture | None" = None) -> None:
        super().__init__(reason)
        self.capture = capture
        self.reason = reason
        self.try_parts = try_parts


@dataclasses.dataclass
class Run:
    """What happened in one call."""

    # Whether to keep a copy of the inputs that the graph writes to, in case a layer then surprises it.
    careful: bool
    outcomes: list[Outcome] = dataclasses.field(default_factory=list)
    saved: list[tuple[Tensor, Tensor]] = dataclasses.field(default_factory=list)
    has_written: bool = False


def _for_whole(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    if len(module.graph.nodes) > _MOST_NODES:
        raise NotCapturedError("it has a long loop, which the tracer would unroll for each length", try_parts=False)
    if depends_on_values(module.graph):
        raise NotCapturedError(_ON_VALUES)
    if thread.cast.layers and _changes_state():
        raise NotCapturedError("it changes Python state, which a hook or an adapter in it may read")
    outcome = _outcome(module)
    if outcome.refusal:
        raise NotCapturedError(outcome.refusal)
    return _noting(module, outcome)


def _changes_state() -> bool:
    """In the trace under way. The tracer has such changes made after the graph has run."""
    effects = InstructionTranslator.current_tx().output.side_effects
    changed = filter(effects.is_modified, effects.id_to_variable.values())
    return any(type(variable.mutation_type).__name__.endswith("Existing") for variable in changed)


def _for_parts(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    return _noting(module, _outcome(module))


def _outcome(module: GraphModule) -> Outcome:
    if calls_flex_attention(module.graph):
        raise NotCapturedError("it calls FlexAttention")
    for node in module.graph.nodes:
        if hasattr(node.target, "watched"):
            node.meta[WATCHED] = node.target.watched
    return rewritten(module)


def _noting(module: GraphModule, outcome: Outcome) -> Callable[..., Any]:
    written = written_inputs(module.graph)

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


class _Switches(NamedTuple):
    """A graph that fails does not leave the `with` blocks that it had entered."""

    gradients: bool
    kernels: list[bool]
    autocast: list[tuple[bool, torch.dtype]]

    @classmethod
    def now(cls) -> "_Switches":
        kernels = [getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _KERNELS]
        autocast = [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in _DEVICES]
        return cls(torch.is_grad_enabled(), kernels, autocast)

    def restore(self) -> None:
        torch.set_grad_enabled(self.gradients)
        for name, enabled in zip(_KERNELS, self.kernels, strict=True):
            getattr(torch.backends.cuda, f"enable_{name}_sdp")(enabled)
        for device, (enabled, dtype) in zip(_DEVICES, self.autocast, strict=True):
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


@contextlib.contextmanager
def _running(cast: Cast, run: Run, precision: str | None, **settings: Any) -> Iterator[None]:
    before = thread.capturing, thread.cast, thread.run
    thread.capturing, thread.cast, thread.run = True, cast, run
    switches = _Switches.now()
    try:
        with (
            _calls.attention_precision(precision),
            torch._dynamo.config.patch(_SETTINGS | settings),
            _SHAPE_CONFIG.patch(_SHAPE_SETTINGS),
        ):
            yield
    except BaseException:
        switches.restore()
        raise
    finally:
        thread.capturing, thread.cast, thread.run = before
        cast.synchronise()


def _failure(error: BaseException) -> tuple[str, bool]:
    cause = getattr(error, "inner_exception", None) or error  # Dynamo wraps what went wrong.
    if isinstance(cause, NotCapturedError):
        return cause.reason, cause.try_parts
    if "data-dependent" in (line := first_line(cause).removesuffix(".")).lower():
        return _ON_VALUES, True
    return f"it cannot be traced whole ({line})", True


class Capture:
    """For one kind of block, with one structure and one form of its arguments."""

    def __init__(self, forward: Callable, whole: bool) -> None:
        self.forward = forward
        self.failure: tuple[str, bool] | None = None
        self._has_run = False
        function = _with_own_code(_traced if whole else forward)
        self._compiled = torch.compile(
            function, backend=_for_whole if whole else _for_parts, fullgraph=whole, dynamic=True
        )

    def __call__(self, cast: Cast, args: tuple, kwargs: dict[str, Any], precision: str | None) -> tuple[Any, Run]:
        if self.failure:
            raise NotCapturedError(*self.failure)
        run = Run(careful=cast.whole and bool(cast.layers) and (cast.has_torch_hooks or not self._has_run))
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
            self.failure = str(error), True
            if run.has_written and not run.careful:
                raise RunError(f"a block had overwritten its input when {error}; the next call allows for it") from None
            for tensor, values in run.saved:
                tensor.copy_(values)
            raise NotCapturedError(*self.failure, self) from None
        except torch._dynamo.exc.FailOnRecompileLimitHit:  # The graphs that there are still serve other calls.
            raise NotCapturedError("it depends on a Python value that differs between blocks or calls") from None
        except Exception as error:  # Another codebase's code can fail the tracer in any way.
            if run.outcomes:
                raise
            self.failure = _failure(error)
            raise NotCapturedError(*self.failure, self) from None
        if result is NotImplemented:
            raise NotCapturedError("torch's tracer is switched off", try_parts=False)
        return result


def _is_for_the_user(record: logging.LogRecord) -> bool:
    """What the tracer cannot do goes into our report instead. TORCH_LOGS still shows its details."""
    return record.levelno < logging.WARNING or not thread.capturing


for _name in _LOGGERS:
    for _handler in logging.getLogger(_name).handlers:
        _handler.addFilter(_is_for_the_user)


@contextlib.contextmanager
def _without_tracer_warnings() -> Iterator[None]:
    """They advise on torch.compile, which the user has not called."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"torch\._dynamo")
        yield
