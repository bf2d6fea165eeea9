"""Replays a step as a CUDA graph, for a model that the GPU finishes faster than Python can launch it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import first_line, note

Tensors = dict[str, Tensor]


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream(device)


def capture(work: Callable[[], Tensors], device: torch.device) -> Callable[[], Tensors]:
    """What repeats the work's kernels on the same memory, and returns the same tensors each time."""
    graph = torch.cuda.CUDAGraph()
    # A failed recording would leave its own stream current. Other threads may go on using the GPU meanwhile.
    with (
        torch.cuda.device(device),
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, stream=_capture_stream(device), capture_error_mode="thread_local"),
    ):
        result = work()

    def replay() -> Tensors:
        graph.replay()
        return result

    return replay


class GraphedStep:
    """The first step fills the caches. The second is recorded, and its replay must equal what it gives unrecorded."""

    def __init__(self) -> None:
        self._replay: Callable[[], Tensors] | None = None
        self._inputs: Tensors = {}
        self._failed = False

    def run(self, step: Callable[[Tensors], Tensors], inputs: Tensors) -> Tensors:
        """`step` must be the same function each time."""
        if self._replay is not None:
            for name, tensor in inputs.items():
                self._inputs[name].copy_(tensor)
            return {name: tensor.clone() for name, tensor in self._replay().items()}
        results = step(inputs)
        if not self._inputs:
            # Recording with the first step's values shows up anything that the graph would hold on to.
            self._inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        elif not self._failed and (fault := self._record(step, inputs, results)):
            self._replay = None
            self._failed = True
            note(f"CUDA graphs are not used for this request: {fault}")
        return results

    def _record(self, step: Callable[[Tensors], Tensors], inputs: Tensors, expected: Tensors) -> str | None:
        try:
            self._replay = capture(functools.partial(step, self._inputs), next(iter(inputs.values())).device)
        except RuntimeError as error:
            return f"a step cannot be recorded ({first_line(error)})"
        agrees = all(torch.equal(tensor, expected[name]) for name, tensor in self.run(step, inputs).items())
        return None if agrees else "the replay differs from the step itself"
