"""The one denoising loop. The step cache, sparse attention, ranks and CUDA graphs attach to a model here."""

import functools
import inspect
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..errors import note
from ..models.context import Context, Grid, TokenSequence, dense_attention
from ..options import SamplingOptions
from . import cuda_graph, schedulers
from .distributed.mesh import Mesh
from .family import MOST_TABLED_STEPS, Family, Latents, Source, Stage, Step
from .sparse_attention import SparseAttention
from .step_cache import StepCache
from .weights import WeightStore

T = TypeVar("T")


class Sampling:
    """The `Sampler` of one output. Nothing in it outlives that output, or is seen by another."""

    def __init__(
        self,
        family: Family,
        weights: WeightStore,
        mesh: Mesh,
        prompt: str,
        options: SamplingOptions,
        encodings: tuple[Mapping[str, Any], Any],
        take_prompt: Callable[[int, Callable[[str], list[str]]], tuple[str, dict[str, Any]] | None],
        given_noise: Tensor | None = None,
    ) -> None:
        self.family = family
        self.weights = weights
        self.mesh = mesh
        self.prompt = prompt
        self.options = options
        self.image = self._to_device(encodings[1])
        self._texts = encodings[0]
        self._take_prompt = take_prompt
        self.given_noise = given_noise
        drawn_on = family.device if options.generator_device == "cuda" else "cpu"
        self._generator = torch.Generator(drawn_on).manual_seed(options.seed)

    def _to_device(self, encoding: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.family.device), encoding)

    def text(self, prompt: str) -> Any:
        return self._to_device(self._texts[prompt])

    def noise(self, shape: Sequence[int]) -> Tensor:
        return schedulers.noise(shape, self._generator, self.family.device)

    def starting_noise(self, drawn: Tensor, first_frame: int = 0) -> Tensor:
        if self.given_noise is not None:
            # A causal model's last block may run past the end of the video, and keeps its drawn noise there.
            given = self.given_noise[:, :, first_frame:][:, :, : drawn.shape[2]]
            drawn[:, :, : given.shape[2]] = given
        return drawn

    def new_prompt(self, block: int, texts_of: Callable[[str], list[str]]) -> str | None:
        if (change := self._take_prompt(block, texts_of)) is None:
            return None
        prompt, self._texts = change
        return prompt

    def denoise(
        self, latents: Latents, conds: Sequence[Any], source: Source | None = None
    ) -> Generator[Step, None, Latents]:
        solvers = {name: self.family.scheduler(self.options) for name in latents}
        first = schedulers.first_step(solvers["visual"], self.options)
        timesteps = solvers["visual"].timesteps[first:]
        if source:
            noise = latents["visual"]
            sigmas = [*map(float, solvers["visual"].sigmas[first:-1]), 0.0]
            solvers["visual"].set_begin_index(first)
            latents = {"visual": source.latents.lerp(noise, sigmas[0])}
        stages = [self.family.stage(float(timestep), self.options) for timestep in timesteps]
        last_predicted = max(step for step, stage in enumerate(stages) if stage.components)
        seeded = "generator" in inspect.signature(solvers["visual"].step).parameters
        extra = {"generator": self._generator} if seeded else {}
        denoiser = None
        yield Step(0, latents)
        for step, (timestep, stage) in enumerate(zip(timesteps, stages, strict=True)):
            if denoiser is None or denoiser.stage != stage or denoiser.loras is not self.weights.setup.loras:
                denoiser = Denoiser(self, stage, conds, timesteps, self.options.step_cache)
            velocity = denoiser.velocity(latents, step, may_skip=step < last_predicted)
            latents = {
                name: solver.step(velocity[name], timestep, latents[name], return_dict=False, **extra)[0]
                for name, solver in solvers.items()
            }
            if source and source.mask is not None:  # What is kept has as much noise as the rest.
                latents["visual"] = source.latents.lerp(noise, sigmas[step + 1]).lerp_(latents["visual"], source.mask)
            yield Step(step + 1, latents)
        return latents

    def clean_pass(self, latents: Latents, conds: Sequence[Any]) -> None:
        Denoiser(self, self.family.stage(0, self.options), conds, torch.zeros(1), None).velocity(latents, 0, False)


class Denoiser:
    """One stage's guided predictions. What it caches is dropped with it, when the stage or the LoRAs change."""

    def __init__(
        self, sampling: Sampling, stage: Stage, conds: Sequence[Any], timesteps: Tensor, threshold: float | None
    ) -> None:
        self.stage = stage
        self.loras = sampling.weights.setup.loras
        self._sampling = sampling
        self._conds = conds
        self._timesteps = timesteps.float().to(sampling.family.device)
        # The step's number is on the device too, so that a CUDA graph can look things up by it.
        self._row = torch.zeros(1, dtype=torch.int64, device=sampling.family.device)
        self._step_cache = StepCache(threshold, sampling.mesh) if threshold else None
        self._versions: list[int] = []

    def velocity(self, latents: Latents, step: int, may_skip: bool) -> Latents:
        if not self.stage.components:
            return {name: torch.zeros_like(tensor) for name, tensor in latents.items()}
        weights = self._sampling.weights
        predict = functools.partial(self._predict, weights.use(*self.stage.components))
        versions = [weights[spec.name].version for spec in self.stage.components]
        if versions != self._versions:
            self._versions = versions
            self._attach()
        self._row.fill_(step)
        for ctx in self._contexts.values():
            ctx.begin_step(step)
        if self._step_cache:
            self._step_cache.begin_step(may_skip)
        return self._graph.run(predict, latents) if self._graph else predict(latents)

    def _attach(self) -> None:
        """Makes what depends on where the weights are. All of it is exact, so making it anew changes no bit."""
        sampling = self._sampling
        guided = self.stage.guidance is not None
        shared = sampling, guided, self._timesteps, self._row, self._step_cache
        self._contexts = {branch: StepContext(branch, *shared) for branch in sampling.mesh.own_branches(guided)}
        self._graph = None
        varies = sampling.options.step_cache or sampling.options.sparse_attention
        if sampling.family.engine.enable_breakable_cuda_graph and not varies:
            # Other obstacles were noted with the request, but only the weights show this one.
            if any(sampling.weights[spec.name].has_packed_weights for spec in self.stage.components):
                note("CUDA graphs are not used, since they cannot go with a quantised file")
            else:
                self._graph = cuda_graph.GraphedStep()

    def _predict(self, nets: list[Any], latents: Latents) -> Latents:
        family = self._sampling.family
        timestep = self._timesteps[self._row]
        branches = []
        for branch, ctx in self._contexts.items():
            branches.append(family.predict(nets, latents, timestep, self._conds[branch], ctx))
        if self.stage.guidance is None:
            return branches[0]
        velocity = {}
        for name in branches[0]:
            cond, uncond = self._sampling.mesh.gather_branches([branch[name] for branch in branches])
            velocity[name] = family.guide(cond, uncond, self.stage.guidance, self._sampling.options)
            if rescale := self._sampling.options.guidance_rescale:
                velocity[name] *= 1 + rescale * (cond.std() / velocity[name].std() - 1)
        return velocity


class StepContext(Context):
    """One branch's."""

    def __init__(
        self, branch: int, sampling: Sampling, guided: bool, timesteps: Tensor, row: Tensor, cache: StepCache | None
    ) -> None:
        super().__init__()
        self._branch = branch
        self._sampling = sampling
        self._guided = guided
        self._table = timesteps if len(timesteps) <= MOST_TABLED_STEPS else None
        self._row = row
        self._step_cache = cache
        self._sparse: list[SparseAttention] = []

    def begin_step(self, step: int) -> None:
        self.step = step
        for attention in self._sparse:
            attention.is_dense = step < (self._sampling.options.dense_steps or 0)

    def sequence(self, *lengths: int, grid: Grid | None = None) -> TokenSequence:
        options = self._sampling.options
        sequence = self._sampling.mesh.sequence(lengths, grid, self._guided, ring=not options.sparse_attention)
        if options.attention_precision:
            sequence.precision = options.attention_precision
            sequence.attend = functools.partial(dense_attention, precision=sequence.precision)
        if options.sparse_attention and grid:
            sparse = SparseAttention(sequence, options.sparse_attention, options.sparsity or 0, self._row.device)
            sequence.attend = sparse
            self._sparse.append(sparse)
            self.begin_step(self.step)
        return sequence

    def timesteps(self, timestep: Tensor) -> Tensor:
        return timestep if self._table is None else self._table

    @torch.compiler.disable
    def per_step(self, layer: Callable[[Tensor], Tensor], time: Tensor) -> Tensor:
        return layer(time) if self._table is None else self.once(layer, layer, time)[self._row]

    def run_blocks(self, blocks: Iterable[T], *streams: Tensor) -> Iterator[T]:
        listed = list(blocks)
        if self._step_cache is None or len(listed) < 2:
            return iter(listed)
        return self._step_cache.run_blocks(self._branch, listed, streams)
