"""From a family's passes of its DiT to one step's guided prediction, by every shortcut that the request allows."""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..errors import DitfuseWarning
from ..models.shortcuts import NO_SHORTCUTS, Layer, Shortcuts, Time
from ..models.tokens import Grid, Tokens, dense_attention
from . import graphs
from .component import Component
from .denoise import Predictor
from .options import SamplingOptions
from .parallel.ranks import Combine
from .sparse import SparseAttention
from .step_cache import StepCache

if TYPE_CHECKING:
    from .family import Family

# (the networks, latents, the timestep as [1] on their device, shortcuts) -> one branch's prediction
Pass = Callable[[list[Any], Tensor, Tensor, Shortcuts], Tensor]
# Every step's modulation is held at once up to this many. For Qwen-Image, that is 0.4 GiB.
MOST_TABLED_STEPS = 100


class Passes:
    """Of the same networks, for one prompt. Whatever is remembered lasts as long as this does."""

    def __init__(self, family: "Family", options: SamplingOptions, networks: Sequence[Component], guided: bool) -> None:
        self._family, self._options, self._networks, ranks = family, options, networks, family.ranks
        self._schedule = [float(timestep) for timestep in family.scheduler(options).timesteps]
        self._timestep = math.inf
        self._split = ranks.split(guided, ring=not options.sparse_attention)
        self.cache = StepCache(options.step_cache, ranks) if options.step_cache else None
        # With 0, for a first frame that is given.
        tabled = sorted({0.0, *self._schedule}) if len(self._schedule) <= MOST_TABLED_STEPS else None
        self.timesteps = None if tabled is None else torch.tensor(tabled).to(family.device)
        self.times: dict[Hashable, tuple[Tensor, dict]] = {}
        # Sharded weights need every rank to run the same blocks, and a causal model's branches fill their own caches.
        shares = guided and ranks.degrees.cfg == 1 and ranks.shard_mesh is None and not family.streams_blocks
        self.handed_over: list[tuple[Hashable, Tensor]] | None = [] if shares else None

    def split(self, *lengths: int, grid: Grid | None = None) -> Tokens:
        """For the model's layout."""
        tokens, options = self._split(*lengths, grid=grid), self._options
        if options.sparse_attention and grid:
            sparse = SparseAttention(tokens, options.sparse_attention, options.sparsity or 0, self._family.device)
            dense = self._schedule[: options.dense_steps]
            tokens.attend = lambda *tensors: (dense_attention if self._timestep in dense else sparse)(*tensors)
        return tokens

    def predictor(self, positive: Pass, negative: Pass | None, combine: Combine, until: float = 0) -> Predictor:
        """For the timesteps down to `until`, below which another expert takes over."""
        family, branches = self._family, (_Branch(self, 0), _Branch(self, 1))
        last, our_last = (min((t for t in self._schedule if t and t >= end), default=0) for end in (0, until))

        def step(latents: Tensor, timestep: Tensor) -> Tensor:
            modules = family.use(*self._networks)

            def run(branch: int) -> Tensor:
                shortcuts = branches[branch] if self._timestep in self._schedule else NO_SHORTCUTS
                return (negative if negative and branch else positive)(modules, latents, timestep, shortcuts)

            return run(0) if negative is None else combine(*family.ranks.both_branches(run))

        replayed, versions = graphs.Replayed(step) if self._replays() else None, list[int]()

        def forget() -> None:
            self.times.clear()
            if self.cache:
                self.cache.forget()
            if replayed:
                replayed.forget()

        def predict(latents: Tensor, timestep: float) -> Tensor:
            family.use(*self._networks)
            current = [network.version for network in self._networks]
            if timestep >= self._timestep or current != versions:  # another sample, or other weights
                forget()
            self._timestep, versions[:] = timestep, current
            if self.handed_over:  # from a step that was interrupted
                self.handed_over.clear()
            if self.cache:
                self.cache.begin_step(may_skip=timestep != last)
            run = replayed if replayed and timestep in self._schedule else step
            prediction = run(latents, torch.full((1,), timestep, device=family.device))
            if timestep == our_last:  # The next expert, or the VAE, needs the memory.
                forget()
            return prediction

        return predict

    def _replays(self) -> bool:
        if not self._family.engine.enable_breakable_cuda_graph or not graphs.can_capture(self._family.device):
            return False
        # What only the weights show was not known when the request was checked.
        if obstacle := self._family.graph_obstacle(self._options):
            warnings.warn(f"CUDA graphs are not used, since they cannot go with {obstacle}", DitfuseWarning, 2)
        return not obstacle


class _Branch(Shortcuts):
    """Number 0 has the prompt, and runs first."""

    def __init__(self, passes: Passes, number: int) -> None:
        self._passes, self._number = passes, number

    def time(self, timesteps: Tensor, embed: Layer, key: Hashable) -> Time:
        if (table := self._passes.timesteps) is None:
            return super().time(timesteps, embed, key)
        if key not in self._passes.times:
            self._passes.times[key] = embed(table), {}
        rows, known = self._passes.times[key]
        # The row is found on the device, so that a CUDA graph can do it too.
        return Time(rows, (timesteps[..., None] - table).abs().argmin(-1), known)

    def shared(self, work: Callable[[], Any], key: Hashable = None) -> Any:
        if (handed_over := self._passes.handed_over) is None:
            return work()
        if self._number == 0:
            result = work()
            handed_over.append((key, result.clone()))
            return result
        their_key, result = handed_over.pop(0)
        return result if key == their_key else work()

    def blocks(self, run: Callable[[int], object], count: int, *streams: Tensor) -> None:
        if self._passes.cache is None or count < 2:
            return super().blocks(run, count, *streams)
        self._passes.cache.blocks(self._number, run, count, streams)
