"""What a `Pipeline` talks to when diffusers runs the model."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError, note
from ...io.checkpoint import Checkpoint
from ...options import EngineOptions
from ...runtime import device as devices
from ...runtime.backends import backends_for
from ...runtime.distributed.degrees import Degrees
from ...runtime.loras import Selection
from ...runtime.request import Request
from ...runtime.run import Callbacks
from . import loras
from .checks import check_request
from .engine import check_model, check_options
from .messages import refusing, warnings_to
from .model import DiffusersModel
from .modes import library_modes
from .networks import Networks
from .run import DiffusersRun


class DiffusersRunner:
    alive = True
    degrees = Degrees()

    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        check_options(engine)
        with refusing(f"diffusers cannot open {checkpoint.source}"):
            self.family = DiffusersModel(checkpoint, engine, device)
        check_model(self.family)
        self.loras: Selection = ()  # those that new requests get
        self._networks: Networks | None = None

    @property
    def networks(self) -> Networks:
        if self._networks is None:
            raise InputError("this pipeline has been closed")
        return self._networks

    @property
    def memory_plan(self) -> str:
        return self._networks.plan if self._networks else ""

    def check(self, prompts: Iterable[str], given: Mapping[str, Any]) -> Request:
        return check_request(self.family, prompts, given)

    def check_latents(self, latents: Tensor | str | os.PathLike[str]) -> Request:
        raise InputError("a pipeline that runs through diffusers cannot decode latents by themselves")

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        engine = self.family.engine
        with library_modes(engine.dit_precision == "fp32"), backends_for(engine, "denoising"), warnings_to():
            yield

    def verify(self, request: Request | None) -> None:
        """The libraries check the files as they load them."""

    def set_lora(self, selection: Selection) -> None:
        loras.check(self.family.empty, selection)
        if self._networks:
            with self.working():
                self._networks.adapters.activate(selection)
        self.loras = selection

    def prepare(self, request: Request | None, on_plan: Callable[[str], None] | None) -> None:
        """Loads the parts that our own options can call for, and any more that this request does."""
        model = self.family
        wanted = {*model.usual_parts, *(request.call.task.parts if request else ())} & model.parts.keys()
        if self._networks and (lacking := wanted - self._networks.parts.keys()):
            note(f"this request needs {', '.join(sorted(lacking))} too, so the pipeline is loaded again")
            wanted |= self._networks.parts.keys()
            self.close()
        if self._networks is None:
            with self.working(), refusing(f"diffusers cannot load {model.checkpoint.source}"):
                self._networks = Networks(model, [name for name in model.parts if name in wanted], on_plan)
                self._networks.adapters.activate(self.loras)

    def start(self, request: Request, callbacks: Callbacks) -> DiffusersRun:
        return DiffusersRun(self, request, callbacks)

    def peak_memory_mib(self) -> dict[str, int]:
        return devices.peak_memory_mib(self.family.device)

    def close(self) -> None:
        self._networks = None
        devices.return_cached_memory(self.family.device)
