"""This process's place among the ranks. Every rank runs the same code, in step with the others."""

import datetime
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ...errors import InputError, RunError, first_line
from ...models.tokens import Split, Tokens
from .degrees import Degrees
from .sequence import Axis, SharedTokens, all_gathered

Result = TypeVar("Result")
# (the prediction with the prompt, the one without) -> the guided one
Combine = Callable[[Tensor, Tensor], Tensor]


class Ranks:
    """The only rank."""

    degrees = Degrees()
    rank = replica = 0
    neighbours = 1  # on this machine, itself included
    leads_replica = True
    shard_mesh: Any = None

    def share(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank's result. If any raises, all do, and stay in step. `work` must not communicate."""
        return [work()]

    def from_first(self, work: Callable[[], Result]) -> Result:
        """Done by rank 0 alone."""
        return self.share(lambda: None if self.rank else work())[0]  # type: ignore[return-value]

    def split(self, guided: bool, ring: bool = True) -> Split:
        """How one branch's tokens are spread. Without a `ring`, its ranks join the Ulysses group."""
        return Tokens

    def both_branches(self, run: Callable[[int], Tensor]) -> list[Tensor]:
        """The predictions of guidance's branches 0 and 1."""
        return [run(0), run(1)]

    def close(self) -> None:
        """Free what connects the ranks."""


def launched() -> int | None:
    """How many ranks a launcher such as torchrun has started."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if {"WORLD_SIZE", "RANK", "MASTER_ADDR"} <= os.environ.keys() else None


def join(device: torch.device, timeout: float, **rendezvous: Any) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout), **rendezvous)


class MeshRanks(Ranks):
    def __init__(self, degrees: Degrees, shards: tuple[int, int] | None, device: torch.device, timeout: float) -> None:
        join(device, timeout)
        self.degrees, self.rank, self._timeout = degrees, dist.get_rank(), datetime.timedelta(seconds=timeout)
        self.neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.replica, place = divmod(self.rank, degrees.world // degrees.dp)
        self.leads_replica = place == 0
        # Objects travel through the host, so that passing one does not wait for the device.
        self._objects = dist.new_group(timeout=self._timeout, backend="gloo")
        self._mesh = torch.arange(degrees.world, device="cpu").view(degrees)
        self._axes: dict[str, Axis] = {}
        self._made: dict[str, Any] = {"objects": self._objects}
        for names in ("cfg", "ring", "ulysses", "ring ulysses", "cfg ulysses", "ring cfg ulysses"):
            self._axes[names] = self._axis(names.split())
        if shards:
            mesh = dist.device_mesh.init_device_mesh(device.type, shards, mesh_dim_names=("copy", "shard"))
            self.shard_mesh = mesh if shards[0] > 1 else mesh["shard"]

    def _axis(self, names: list[str]) -> Axis:
        """The ranks that differ from this one only along these axes."""
        moved = [Degrees._fields.index(name) for name in names]
        groups = self._mesh.movedim(moved, list(range(-len(moved), 0))).flatten(-len(moved)).flatten(0, -2).tolist()
        ours = next(group for group in groups if self.rank in group)
        if len(ours) > 1 and str(groups) not in self._made:
            self._made[str(groups)] = dist.new_subgroups_by_enumeration(groups, timeout=self._timeout)[0]
        return Axis(self._made.get(str(groups)), len(ours), ours.index(self.rank))

    def share(self, work: Callable[[], Result]) -> list[Result]:
        failure = None
        try:
            result: Any = work()
        except (Exception, GeneratorExit) as error:
            failure, result = error, _portable(error, self.rank)
        # Mostly no rank has anything to say, and one small message settles that.
        speakers = torch.zeros(self.degrees.world, dtype=torch.int32, device="cpu")
        speakers[self.rank] = result is not None
        dist.all_reduce(speakers, group=self._objects)
        results: list[Any] = []
        for rank, speaks in enumerate(speakers.tolist()):
            box = [result if rank == self.rank else None]
            if speaks:
                dist.broadcast_object_list(box, rank, self._objects, torch.device("cpu"))
            results += box
        if error_seen := failure or next((r for r in results if isinstance(r, Exception)), None):
            error_seen.ranks_in_step = True  # type: ignore[union-attr]
            raise error_seen
        return results

    def close(self) -> None:
        while self._made and dist.is_initialized():
            dist.destroy_process_group(self._made.popitem()[1])

    def split(self, guided: bool, ring: bool = True) -> Split:
        # With no guidance to share, those ranks share the tokens instead.
        ulysses = "ulysses" if guided else "cfg ulysses"
        axes = self._axes["ring " + ulysses], self._axes[ulysses], self._axes["ring"]
        axes = axes if ring else (axes[0], axes[0], Axis(None, 1, 0))
        return functools.partial(SharedTokens, *axes) if axes[0].size > 1 else Tokens

    def both_branches(self, run: Callable[[int], Tensor]) -> list[Tensor]:
        if self.degrees.cfg == 1:
            return super().both_branches(run)
        return all_gathered(run(self._axes["cfg"].rank), self._axes["cfg"])


def _portable(error: BaseException, rank: int) -> Exception:
    """What the other ranks raise."""
    if isinstance(error, (InputError, RunError)):
        return error
    return RunError(f"rank {rank} stopped: {type(error).__name__}: {first_line(error)}")
