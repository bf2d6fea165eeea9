"""Replays a step as a CUDA graph, for a model that the GPU finishes faster than Python can launch it."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import DitfuseWarning, first_line

# (latents, the timestep as [1] on their device) -> the prediction
Step = Callable[[Tensor, Tensor], Tensor]


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream(device)


def capture(work: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """What repeats the work's kernels on the same memory, and returns the same tensor each time."""
    graph = torch.cuda.CUDAGraph()
    # A failed recording would leave its own stream current. Other threads may go on using the GPU meanwhile.
    with (
        torch.cuda.device(device),
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, stream=_capture_stream(device), capture_error_mode="thread_local"),
    ):
        result = work()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


class Replayed:
    """The first step fills the caches. The second is recorded, and its replay must equal what it gives unrecorded."""

    def __init__(self, step: Step) -> None:
        self._step, self._failed = step, False
        self.forget()

    def forget(self) -> None:
        self._replay: Callable[[], Tensor] | None = None
        self._inputs: tuple[Tensor, ...] = ()

    def __call__(self, latents: Tensor, timestep: Tensor) -> Tensor:
        if self._replay is not None:
            self._inputs[0].copy_(latents)
            self._inputs[1].copy_(timestep)
            return self._replay().clone()
        result = self._step(latents, timestep)
        if not self._inputs:
            # Recording with the first step's values shows up anything that the graph would hold on to.
            self._inputs = latents.clone(), timestep.clone()
        elif not self._failed and (fault := self._record(latents, timestep, result)):
            self._replay, self._failed = None, True
            warnings.warn(f"CUDA graphs are not used for this request: {fault}", DitfuseWarning, 2)
        return result

    def _record(self, latents: Tensor, timestep: Tensor, expected: Tensor) -> str | None:
        try:
            self._replay = capture(lambda: self._step(*self._inputs), latents.device)
        except RuntimeError as error:
            return f"a step cannot be recorded ({first_line(error)})"
        return None if torch.equal(self(latents, timestep), expected) else "the replay differs from the step itself"
