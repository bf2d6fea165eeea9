"""What a `Pipeline` asks of whatever does its work: ditfuse's own runner, or the one for diffusers' pipelines."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from ..io.checkpoint import Checkpoint
from ..options import EngineOptions, SamplingOptions
from . import checks, torch_settings
from .distributed.degrees import Degrees
from .loras import Selection
from .output import Output
from .request import Request, SizeRules
from .run import Callbacks, Run
from .runner import Runner


class Model(Protocol):
    """All that front ends may read of a model."""

    model_id: str
    checkpoint: Checkpoint
    engine: EngineOptions
    device: torch.device
    defaults: SamplingOptions
    size_rules: SizeRules
    own_options: Collection[str]
    max_images: int
    needs_image: bool
    needs_mask: bool
    is_causal: bool

    def scheduler(self, options: SamplingOptions) -> Any: ...


class Running(Protocol):
    """One request in flight. Other requests may take a turn between its chunks, and during its `on_step`."""

    @property
    def chunks(self) -> Iterator[Output]: ...

    def close(self) -> None: ...


@runtime_checkable
class AdoptsLoras(Protocol):
    def adopt_loras(self) -> None:
        """Its own `on_step` has called `set_lora`, which applies from the next step on."""


class Backend(Protocol):
    """The checks may be called from any thread at any time. The rest is only called by whoever has the turn."""

    @property
    def family(self) -> Model: ...

    @property
    def degrees(self) -> Degrees: ...

    @property
    def memory_plan(self) -> str: ...

    @property
    def alive(self) -> bool: ...

    def check(self, prompts: Iterable[str], given: Mapping[str, Any]) -> Request: ...

    def check_latents(self, latents: Tensor | str | os.PathLike[str]) -> Request: ...

    def verify(self, request: Request | None) -> None: ...

    def set_lora(self, selection: Selection) -> None: ...

    def prepare(self, request: Request | None, on_plan: Callable[[str], None] | None) -> None: ...

    def start(self, request: Request, callbacks: Callbacks) -> Running: ...

    def peak_memory_mib(self) -> dict[str, int]: ...

    def close(self) -> None: ...


class NativeRunner(Runner):
    """A `Runner`, joined to the checks and the runs that are built on it."""

    def check(self, prompts: Iterable[str], given: Mapping[str, Any]) -> Request:
        with torch_settings.pinned():
            return checks.check_request(self.family, self.degrees, prompts, given)

    def check_latents(self, latents: Tensor | str | os.PathLike[str]) -> Request:
        with torch_settings.pinned():
            return checks.check_latents(self.family, latents)

    def start(self, request: Request, callbacks: Callbacks) -> Run:
        return Run(self, request, callbacks)
