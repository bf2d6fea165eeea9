"""Run by test_offload.py in a process of its own, with a pickled list of (folder, engine options, request)."""

import pickle
import sys

import numpy as np
import pytest
import torch

import ditfuse.pipelines
from ditfuse.runtime import device as devices
from support import stand_in_device

MOVED = dict.fromkeys(("text_encoder_cpu_offload", "image_encoder_cpu_offload", "vae_cpu_offload"), True)
# The engine options, and the host's free memory.
MODES = {
    "resident": ({"dit_cpu_offload": False}, 2**34),
    "whole, from RAM": ({"dit_cpu_offload": True, **MOVED}, 2**34),
    "layerwise, from RAM": ({"dit_layerwise_offload": True, **MOVED}, 2**34),
    "layerwise, from disk": ({"dit_layerwise_offload": True, **MOVED}, 0),
}

stand_in_device.install()
with pytest.raises(RuntimeError, match="on both"):
    torch.ones(2, device=stand_in_device.DEVICE) + torch.ones(2)
ditfuse.pipelines.choose_device = lambda *_: stand_in_device.DEVICE
devices.free_device_bytes = lambda _: 2**40
for folder, engine, request in pickle.load(sys.stdin.buffer):
    outputs = []
    for mode, (offload, free) in MODES.items():
        print(folder, mode, flush=True)
        devices.free_host_bytes = lambda free=free: free
        with ditfuse.load(folder, **engine, **offload) as pipeline:
            assert mode.partition(", ")[2] in pipeline.memory_plan
            outputs.append(pipeline.generate('a cat named "Fu"', **request))
    for output in outputs[1:]:
        assert torch.equal(output.latents, outputs[0].latents) and np.array_equal(output.frames, outputs[0].frames)
print("all equal")
