"""Calls a pipeline that has no weights, as far as its first network. By then it has checked its arguments, and most
pipelines have chosen the size."""

import contextlib
import inspect
import threading
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ...errors import InputError, first_line
from .blueprints import Modular, Standard, Task
from .messages import refusing, warnings_to
from .modes import library_modes
from .parts import Part


class Findings(NamedTuple):
    sizes: dict[str, int]  # those of height, width and num_frames that it has settled on
    is_guided: bool = True  # False only if it is known not to be


class _Reached(Exception):
    pass


def _stop(*_: Any) -> None:
    raise _Reached


class Rehearsal:
    def __init__(self, blueprint: Standard | Modular, parts: Mapping[str, Part]) -> None:
        self._blueprint = blueprint
        self._parts = parts
        self._empty: dict[str, Any] = {}
        self._lock = threading.RLock()  # A tokenizer serves one thread at a time.

    def pipeline(self, task: Task) -> Any:
        with self._lock, library_modes(), warnings_to(lambda _: None):
            names = [name for name in task.parts if name in self._parts]
            for name in names:
                if name not in self._empty:
                    self._empty[name] = part = self._parts[name].empty()
                    for module in part.modules() if isinstance(part, nn.Module) else ():
                        module.register_forward_pre_hook(_stop)
            with refusing(f"{task.kind.__name__} cannot be built from these parts"):
                return self._blueprint.build(task.kind, {name: self._empty[name] for name in names})

    def run(self, task: Task, arguments: Mapping[str, Any]) -> Findings:
        """Raises InputError if the pipeline refuses the arguments. Its warnings come again in the real run."""
        with self._lock, library_modes(), warnings_to(lambda _: None):
            pipe = self.pipeline(task)
            # torch's own generator may be in use by a request that is running.
            ours = {"generator": torch.Generator()} if "generator" in task.defaults else {}
            try:
                self._blueprint.call(pipe, {**arguments, **ours})
            except _Reached as stop:
                return _findings(pipe, stop)
            except (ValueError, AssertionError) as error:
                raise InputError(f"{task.kind.__name__} refuses this request: {first_line(error)}") from None
            except Exception:  # It has probably asked for the values of a tensor, which tells nothing.
                pass
        return Findings({})


def _findings(pipe: Any, stop: _Reached) -> Findings:
    """A pipeline tells nobody what it has made of its arguments, so they are read from its own variables."""
    code = inspect.unwrap(type(pipe).__call__).__code__
    frames = (frame for frame, _ in traceback.walk_tb(stop.__traceback__) if frame.f_code is code)
    variables = dict(next(frames).f_locals)
    if state := variables.get("state"):
        variables = state.values
    sizes = {name: variables[name] for name in ("height", "width", "num_frames") if type(variables.get(name)) is int}
    if variables.get("use_resolution_binning"):  # That is the size of the latents, and the picture may be resized.
        sizes = {name: value for name, value in sizes.items() if name == "num_frames"}
    is_guided = variables.get("do_true_cfg", True)
    with contextlib.suppress(AttributeError, TypeError):
        is_guided = pipe.do_classifier_free_guidance or variables.get("do_true_cfg", False)
    return Findings(sizes, bool(is_guided))
