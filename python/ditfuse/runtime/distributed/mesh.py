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
from ...models.context import Grid, TokenSequence
from .degrees import Degrees
from .sequence import ALONE, Axis, SequenceParallel, all_gather, all_reduce

Result = TypeVar("Result")
_NOTHING, _RESULT, _ERROR = range(3)


class Mesh:
    """The only rank."""

    degrees = Degrees()
    rank = replica = 0
    neighbours = 1  # on this machine, itself included
    leads_replica = True
    tp = ALONE  # the ranks among which each block's heads and columns are split
    shard_mesh: Any = None
    call_number = 0  # Which of the pipeline's calls this rank is working on.

    def all_gather_object(self, work: Callable[[], Result], stand_in: Result | None = None) -> list[Result]:
        """Every rank's result. If any raises, all do, and stay in step. `work` must not communicate.

        With a `stand_in`, results are sent only to rank 0, and the others get that in place of each one but None.
        """
        return [work()]

    def from_first(self, work: Callable[[], Result]) -> Result:
        """Done by rank 0 alone."""
        return self.all_gather_object(lambda: None if self.rank else work())[0]  # type: ignore[return-value]

    def sequence(self, lengths: tuple[int, ...], grid: Grid | None, guided: bool, ring: bool) -> TokenSequence:
        """How one branch's tokens are spread. Without a `ring`, its ranks join the Ulysses group."""
        return TokenSequence(*lengths, grid=grid)

    def own_branches(self, guided: bool) -> list[int]:
        """Branch 0 has the prompt, and branch 1 the negative prompt."""
        return [0, 1] if guided else [0]

    def gather_branches(self, predictions: list[Tensor]) -> list[Tensor]:
        """Both branches' predictions, from our own."""
        return predictions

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


class DistributedMesh(Mesh):
    def __init__(self, degrees: Degrees, shards: tuple[int, int] | None, device: torch.device, timeout: float) -> None:
        join(device, timeout)
        self.degrees = degrees
        self.rank = dist.get_rank()
        self.neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.replica, place = divmod(self.rank, degrees.world // degrees.dp)
        self.leads_replica = place == 0
        self._timeout = datetime.timedelta(seconds=timeout)
        # Objects travel through the host, so that passing one does not wait for the device.
        self._objects = dist.new_group(timeout=self._timeout, backend="gloo")
        self._groups: dict[str, Any] = {"objects": self._objects}
        axes: tuple[str, ...] = "cfg", "ring", "ulysses", "ring ulysses", "cfg ulysses", "ring cfg ulysses"
        axes += "tp", "ring ulysses tp", "ring cfg ulysses tp"
        self._axes = {names: self._axis(names.split()) for names in axes}
        self.tp = self._axes["tp"]
        if shards:
            self.shard_mesh = self._shard_mesh(shards, device)

    def _shard_mesh(self, shards: tuple[int, int], device: torch.device) -> Any:
        """From groups with our timeout. They are never destroyed, since torch's caches keep the mesh."""
        # Only ranks that have the same heads and columns can share them.
        ranks = torch.arange(self.degrees.world, device="cpu").view(*shards, self.tp.size)
        members = [ranks.movedim(axis, -1).flatten(0, 1).tolist() for axis in (0, 1)]
        groups = [dist.new_subgroups_by_enumeration(each, timeout=self._timeout)[0] for each in members]
        from_group = dist.device_mesh.DeviceMesh.from_group
        if shards[0] == 1:
            return from_group(groups[1], device.type)
        return from_group(groups, device.type, ranks[..., self.tp.rank], mesh_dim_names=("copy", "shard"))

    def _axis(self, names: list[str]) -> Axis:
        """The ranks that differ from this one only along these axes."""
        ranks = torch.arange(self.degrees.world, device="cpu").view(self.degrees)
        moved = [Degrees._fields.index(name) for name in names]
        groups = ranks.movedim(moved, list(range(-len(moved), 0))).flatten(-len(moved)).flatten(0, -2).tolist()
        ours = next(group for group in groups if self.rank in group)
        if len(ours) > 1 and str(groups) not in self._groups:
            self._groups[str(groups)] = dist.new_subgroups_by_enumeration(groups, timeout=self._timeout)[0]
        return Axis(self._groups.get(str(groups)), len(ours), ours.index(self.rank))

    def all_gather_object(self, work: Callable[[], Result], stand_in: Result | None = None) -> list[Result]:
        failure = None
        call_number = self.call_number
        try:
            result: Any = work()
        except Exception as error:
            failure = error
            result = _portable(error, self.rank)
        # Mostly no rank has anything to say, and one small message settles that.
        kinds = self._exchange(_ERROR if failure else _NOTHING if result is None else _RESULT, call_number)
        results = [
            None if kind == _NOTHING else self._pass(result, rank, stand_in if kind == _RESULT else None)
            for rank, kind in enumerate(kinds)
        ]
        if error_seen := failure or next((r for r in results if isinstance(r, Exception)), None):
            vars(error_seen)["ranks_in_step"] = True
            raise error_seen
        return results  # type: ignore[return-value]

    def _exchange(self, kind: int, call_number: int) -> list[int]:
        """Under torchrun, one rank's script may leave a stream early. That ends the stream on the others too."""
        while True:
            table = torch.zeros(2, self.degrees.world, dtype=torch.int64, device="cpu")
            table[0, self.rank] = kind
            table[1, self.rank] = call_number
            dist.all_reduce(table, group=self._objects)
            kinds, calls = table.tolist()
            if call_number < max(calls):
                raise RunError(f"rank {calls.index(max(calls))} has left this request and begun another")
            if call_number == min(calls):
                return kinds

    def _pass(self, ours: Any, sender: int, stand_in: Any) -> Any:
        box = [ours if sender == self.rank else stand_in]
        cpu = torch.device("cpu")
        if stand_in is None:
            dist.broadcast_object_list(box, sender, self._objects, cpu)
        elif sender == self.rank != 0:
            dist.send_object_list(box, 0, self._objects, cpu)
        elif sender != self.rank == 0:
            dist.recv_object_list(box, sender, self._objects, cpu)
        return box[0]

    def sequence(self, lengths: tuple[int, ...], grid: Grid | None, guided: bool, ring: bool) -> TokenSequence:
        # With no guidance to share, those ranks share the tokens instead.
        ulysses = "ulysses" if guided else "cfg ulysses"
        everyone = self._axes["ring " + ulysses]
        if everyone.size == 1:
            sequence = TokenSequence(*lengths, grid=grid)
        elif ring:
            sequence = SequenceParallel(everyone, self._axes[ulysses], self._axes["ring"], *lengths, grid=grid)
        else:
            sequence = SequenceParallel(everyone, everyone, ALONE, *lengths, grid=grid)
        branch = self._axes[f"ring {ulysses} tp"]
        sequence.all_reduce_max = functools.partial(all_reduce, axis=branch, operation=dist.ReduceOp.MAX)
        return sequence

    def own_branches(self, guided: bool) -> list[int]:
        return [self._axes["cfg"].rank] if guided and self.degrees.cfg == 2 else super().own_branches(guided)

    def gather_branches(self, predictions: list[Tensor]) -> list[Tensor]:
        return all_gather(predictions[0], self._axes["cfg"]) if self.degrees.cfg == 2 else predictions

    def close(self) -> None:
        while self._groups and dist.is_initialized():
            dist.destroy_process_group(self._groups.popitem()[1])


def _portable(error: BaseException, rank: int) -> Exception:
    """What the other ranks raise."""
    if isinstance(error, (InputError, RunError)):
        return error
    return RunError(f"rank {rank} stopped: {type(error).__name__}: {first_line(error)}")
