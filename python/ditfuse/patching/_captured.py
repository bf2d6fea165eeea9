"""The `forward` of a block that has no recipe: its own maths, traced and rewritten."""

import contextlib
import inspect
import operator
import threading
import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._device import DeviceContext

from ..errors import DitfuseWarning
from ..ops import _private
from ..rewriting._backend import Outcome, own_patterns
from ..rewriting.nodes import DTYPES
from ._arguments import Arguments, BlockSizes
from ._blocks import has_forward, is_linear, linears_in
from ._code import uses_itself_as_a_key
from ._hooks import has_global_hooks
from ._instance import InstanceForward, fused_forward, needs_gradient, tensors_in
from ._precision import after_block, before_block

if TYPE_CHECKING:
    from ._capture import Capture

_ORDER = ("norm", "norm + modulate", "residual", "gated residual", "QK-norm", "RoPE", "QK-norm + RoPE", "attention")
# The tracer takes torch's functions to stay as they are.
_replaceable = operator.attrgetter("scaled_dot_product_attention", "linear", "layer_norm", "rms_norm", "gelu", "silu")
_MOST_CAPTURES = 64
# For each `forward`, by all else that they depend on and that the tracer does not check.
_captures: dict[Any, dict[tuple, "Capture"]] = {}


class CapturedForward(InstanceForward):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._names = tuple(inspect.signature(type(module).forward).parameters)[1:]
        self._sizes = BlockSizes.of(module)
        # Of the latest call that was fused: its graphs, and why the block was not one graph. None before the first.
        self.outcomes: list[Outcome] | None = None
        self.split: str | None = None
        self._twins: dict[int, dict[int, nn.Module]] = {}

    def install(self) -> bool:
        self._twins = {}  # A copy's are its own.
        return super().install()

    def run(self, module: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in((*args, *kwargs.values()))
        if torch.compiler.is_dynamo_compiling() and self.attention_precision and not needs_gradient(module, tensors):
            return self._compiled_with(self.attention_precision, module, args, kwargs)
        if torch.compiler.is_compiling():
            return self.run_original(module, args, kwargs)
        if reason := self._why_not(module, tensors):
            if not self.outcomes:
                self.outcomes, self.split = [], f"in its latest call, {reason}"
            return self.run_original(module, args, kwargs)
        from ._capture import NotCapturedError  # The tracer takes seconds to import.

        try:
            return self._captured(module, args, kwargs, whole=True)
        except NotCapturedError as error:
            self.split, try_parts, capture = error.reason, error.try_parts, error.capture
        try:
            if try_parts:
                self._patch_parts(module)
                with contextlib.suppress(NotCapturedError):
                    return self._captured(module, args, kwargs, whole=False)
            self.outcomes = []
            return self.run_original(module, args, kwargs)
        except Exception:
            if capture is not None:  # The arguments were at fault, and the next call's may be traced.
                capture.failure = None
            raise

    def _compiled_with(self, precision: str, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        from torch._dynamo.comptime import comptime

        comptime(before_block)
        result = self.run_original(module, args, kwargs)
        comptime(after_block)
        return result

    def fused(self) -> list[str]:
        found = dict.fromkeys(name for outcome in self.outcomes or () for name in outcome.fused)
        return sorted(found, key=lambda name: _ORDER.index(name) if name in _ORDER else len(_ORDER))

    def account(self) -> tuple[bool, str]:
        """For the report: whether anything is or may be fused, and the details."""
        if self.outcomes is None:
            return True, "to be traced when it is first called"
        precision = self.attention_precision
        fused = [f"{precision} {name}" if precision and name == "attention" else name for name in self.fused()]
        left = [note for each in self.outcomes for note in (*each.left, *each.faults, each.refusal) if note]
        if not fused and (left or self.split):
            return False, "; ".join(dict.fromkeys(filter(None, (self.split, *left))))
        notes = [f"traced in parts, since {self.split}"] if self.split else []
        return bool(fused), "; ".join(dict.fromkeys([", ".join(fused) or "nothing matches", *notes, *left]))

    def _why_not(self, module: nn.Module, tensors: list[Tensor]) -> str | None:
        if not self.active or not inspect.isfunction(type(module).forward):
            return "its forward was not a plain function"
        streams = [t for t in tensors if t.is_floating_point() and t.ndim > 1]
        if not streams or streams[0].dtype not in DTYPES or not any(t.is_cpu or t.is_cuda for t in streams):
            return "no argument had a dtype and a device that the kernels take"
        if any(type(t) not in (Tensor, nn.Parameter) or t.is_nested for t in tensors):
            return "an argument was a tensor subclass"
        if has_global_hooks() or _is_intercepted(tensors):
            return "a global hook, a mode or a transform was watching"
        return "a gradient may have been needed" if needs_gradient(module, tensors) else None

    def _captured(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], whole: bool) -> Any:
        from ._capture import Capture, NotCapturedError
        from ._stand_ins import Cast

        cast = Cast(module, whole, {} if whole else self._twins.get(threading.get_ident(), {}))
        if not whole:  # It may change state, and file that under its own identity in ways that its code does not show.
            self._twins = {**self._twins, threading.get_ident(): cast.twins()}
        if cast.obstacle is not None:
            path = next(path for path, part in module.named_modules() if part is cast.obstacle)
            raise NotCapturedError(f"its {path} has a hook")
        if cast.has_twins and uses_itself_as_a_key(cast.methods):
            raise NotCapturedError("it has hooks or adapters, and uses itself as a key", try_parts=False)
        arguments = Arguments(self._sizes)
        names = (*self._names, *[""] * len(args))
        args = tuple(map(arguments.prepared, names, args))
        kwargs = {name: arguments.prepared(name, value) for name, value in kwargs.items()}
        forward = type(module).forward
        surroundings = _replaceable(nn.functional), own_patterns(), torch.is_inference_mode_enabled()
        key = whole, self._sizes, tuple(cast.structure), tuple(kwargs), tuple(arguments.form), surroundings
        known = _captures.setdefault(forward, {})
        if (capture := known.get(key)) is None:
            if len(known) >= _MOST_CAPTURES:
                raise NotCapturedError("it changes too often to be traced each time", try_parts=False)
            capture = known.setdefault(key, Capture(forward, whole))
        result, run = capture(cast, args, kwargs, self.attention_precision)
        arguments.unmark()
        if run.has_written or not whole:
            arguments.write_back()
        if run.outcomes != self.outcomes:
            self._warn(module, run.outcomes)
        self.outcomes = run.outcomes
        self.split = None if whole else self.split
        if self.attention_precision and whole and any(map(_attends_without_us, run.outcomes)):
            message = f"attention_precision has no effect here: {type(module).__name__}'s attention is not ours."
            warnings.warn(message, DitfuseWarning, stacklevel=1)
        return result

    def _patch_parts(self, module: nn.Module) -> None:
        """Those that are called between the block's graphs get captures of their own."""
        for part in module.children():
            if not has_forward(part):
                self._patch_parts(part)
            elif not is_linear(part) and not fused_forward(part) and len(linears_in(part)) > 1:
                forward = CapturedForward(part)
                forward.attention_precision = self.attention_precision
                forward.install()

    def _warn(self, module: nn.Module, outcomes: list[Outcome]) -> None:
        kind = type(module).__name__
        for fault in (fault for outcome in outcomes for fault in outcome.faults):
            warnings.warn(f"a match in {kind} is left unfused: {fault}.", DitfuseWarning, stacklevel=1)


def _attends_without_us(outcome: Outcome) -> bool:
    """A block may have no attention at all. One that has RoPE, QK-norm or torch's attention has some."""
    words = " ".join((*outcome.fused, *outcome.left))
    return "attention" not in outcome.fused and any(word in words for word in ("QK-norm", "RoPE", "attention"))


def _is_intercepted(tensors: list[Tensor]) -> bool:
    """By a mode, a transform or a tracer, which expects to see the original's operations."""
    modes = torch.overrides._get_current_function_mode_stack()
    if any(not isinstance(mode, DeviceContext) for mode in modes) or torch.jit.is_tracing():
        return True
    return torch.utils._python_dispatch.is_in_torch_dispatch_mode() or _private.is_transformed(*tensors)
