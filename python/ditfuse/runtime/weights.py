"""A pipeline's networks. Each request says how it wants them, and they are changed over when it takes its turn."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..errors import InputError, RunError
from ..models.context import Context
from . import device as devices
from .component import NO_DELTAS, Component, ComponentSpec, Deltas, Placement
from .distributed.sequence import ALONE, Axis
from .loras import Loras


class MemoryPlan(NamedTuple):
    placements: Mapping[str, Placement]  # of the components that run on this rank
    tiled: frozenset[str]  # the stages in which the VAE works in tiles
    description: str
    notes: Sequence[str] = ()


class Setup(NamedTuple):
    """All that a request needs of the weights."""

    loras: Loras
    quantization: str | None
    plan: MemoryPlan


class WeightStore:
    def __init__(self, device: torch.device, compiles: bool) -> None:
        self.device = device
        self.setup = Setup(Loras(), None, MemoryPlan({}, frozenset(), ""))
        self._compiles = compiles
        self._tp = ALONE
        self._components: dict[str, Component] = {}
        self._is_whole = True  # False after a change that failed midway.
        self._is_closed = False

    def __getitem__(self, name: str) -> Component:
        return self._components[name]

    def __iter__(self) -> Iterator[Component]:
        return iter(list(self._components.values()))

    def add(self, specs: Iterable[ComponentSpec]) -> None:
        for spec in specs:
            if spec.name not in self._components:
                self._components[spec.name] = Component(spec, self.device, self._compiles)
                self[spec.name].split(self._tp)

    def split(self, tp: Axis) -> None:
        """As `Component.split`, for those that it has and those to come."""
        self._tp = tp
        for component in self:
            component.split(tp)

    def _changes(self, setup: Setup) -> dict[Component, tuple[str | None, Deltas, Placement]]:
        changes = {}
        for name, placement in setup.plan.placements.items():
            component = self[name]
            quantization = setup.quantization if component.spec.is_dit else None
            deltas = setup.loras.deltas.get(name, NO_DELTAS)
            same = (quantization, placement) == (component.quantization, component.placement)
            if not same or deltas is not component.deltas:
                changes[component] = quantization, deltas, placement
        return changes

    def activate(self, setup: Setup) -> None:
        """If a file that the change needs is no longer as it was, nothing changes."""
        if self._is_closed:
            raise InputError("this pipeline has been closed")
        if setup is self.setup and self._is_whole:
            return
        changes = self._changes(setup)
        for component in changes:
            component.check_files()
        self._is_whole = False
        for component, wanted in changes.items():
            component.configure(*wanted)
        if changes:
            self.use()
        for name in setup.plan.placements:
            self[name].stage()
        self.setup = setup
        self._is_whole = True

    def use(self, *specs: ComponentSpec) -> list[Any]:
        """Their modules, ready to run. Every other offloaded component leaves the device first."""
        for component in self:
            if component.spec not in specs:
                component.offload()
        return [self[spec.name].load() for spec in specs]

    def context_for(self, spec: ComponentSpec) -> Context:
        """For a network that runs outside the loop, and says which of its blocks to fetch."""
        ctx = Context()
        ctx.prefetch = self[spec.name].prefetch  # type: ignore[method-assign]
        return ctx

    def unload_all_but(self, kept: ComponentSpec) -> None:
        for component in self:
            if component.spec is not kept:
                component.unload()
        devices.return_cached_memory(self.device)

    def has_lost_files(self, setup: Setup) -> bool:
        """Whether some weights that this setup needs are neither in memory nor in their files any more."""
        changes = self._changes(setup)
        try:
            for name in setup.plan.placements:
                if self[name].needs_files or self[name] in changes:
                    self[name].check_files()
        except RunError:
            return True
        return False

    def close(self) -> None:
        self._is_closed = True
        for component in self:
            component.release()
        devices.return_cached_memory(self.device)
