"""A CUDA graph's behaviour on the CPU: the recorded ops run again on the same memory, and no Python does."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ditfuse.runtime import cuda_graph


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, result))
        return result


def install(monkeypatch):
    """Returns a list that gets an entry for each replay."""
    replays = []

    def capture(work, device):
        with Recording() as recording:
            result = work()

        def replay():
            for op, args, kwargs, results in recording.calls:
                for old, new in zip(tree_leaves(results), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            replays.append(recording)
            return result

        return replay

    monkeypatch.setattr(cuda_graph, "can_capture", lambda device: True)
    monkeypatch.setattr(cuda_graph, "capture", capture)
    return replays
