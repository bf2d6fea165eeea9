"""Run by test_splits.py under torchrun. Starting ranks is slow, so one start serves many cases."""

import os
import pickle
import sys
from pathlib import Path

import torch

import ditfuse

folder, results = Path(sys.argv[1]), []
for model, engine, prompts, request in pickle.loads((folder / "cases").read_bytes()):
    with ditfuse.load(model, **{"dit_precision": "fp32", "device": "cpu", **engine}) as pipeline:
        encoders = [c.module for c in pipeline.components if "encoder" in c.role]
        outputs = pipeline.generate_many(prompts, **request)
        weights = [
            getattr(p, "_local_tensor", p)
            for c in pipeline.components
            if c.name != "vae"
            for p in c.module.parameters()
        ]
        encodes = any(not p.is_meta for encoder in encoders for p in encoder.parameters())
        results.append((outputs, encodes, sum(p.nbytes for p in weights if not p.is_meta)))
        if engine.get("use_fsdp_inference") and "lora_path" in engine:
            pipeline.remove_lora()
            pipeline.unload_all_but(pipeline.vae)
            pipeline.dit.load()
            pipeline.set_lora(engine["lora_path"])
            assert torch.equal(pipeline.generate_many(prompts, **request)[0].latents, outputs[0].latents)
(folder / f"rank{os.environ['RANK']}").write_bytes(pickle.dumps(results))
