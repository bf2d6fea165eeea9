"""Run by test_splits.py under torchrun. Starting ranks is slow, so one start serves many cases."""

import os
import pickle
import sys
from pathlib import Path

import pytest
import torch

import ditfuse
from support import libraries
from support.inside import dit_of

folder = Path(sys.argv[1])
results = []
for model, engine, prompts, request in pickle.loads((folder / "cases").read_bytes()):
    with ditfuse.load(model, **{"dit_precision": "fp32", "device": "cpu", **engine}) as pipeline:
        outputs = pipeline.generate_many(prompts, **request)
        held = [p for c in pipeline.weights if c.spec.name != "vae" for p in c.module.parameters() if not p.is_meta]
        encodes = any(c.is_loaded for c in pipeline.weights if "encoder" in c.spec.role)
        results.append((outputs, encodes, sum(getattr(p, "_local_tensor", p).nbytes for p in held)))
        if engine.get("use_fsdp_inference") and "lora_path" in engine:
            pipeline.remove_lora()
            pipeline.weights.unload_all_but(pipeline.family.vae)
            dit_of(pipeline).load()
            pipeline.set_lora(engine["lora_path"])
            assert torch.equal(pipeline.generate_many(prompts, **request)[0].latents, outputs[0].latents)
        if engine.get("use_fsdp_inference"):
            groups = pipeline._runner.mesh.shard_mesh.get_all_groups()
            timeouts = {group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups}
            assert timeouts == {pipeline.family.engine.dist_timeout}
        if not results[:-1]:  # One rank leaves a stream early.
            next(stream := pipeline.stream(prompts[0], **request))
            if os.environ["RANK"] != "0":
                with pytest.raises(ditfuse.RunError, match="rank 0 has left this request"):
                    list(stream)
            assert torch.equal(pipeline.generate_many(prompts, **request)[0].latents, outputs[0].latents)
        if "mask_path" in request:
            own = {"mask_path": request["mask_path"].rotate(180 * int(os.environ["RANK"]))}
            with pytest.raises(ditfuse.InputError, match="every rank must be given the same prompts, images"):
                pipeline.generate(prompts[0], **request | own)
        if "dp_size" in engine:  # As the command line asks: only the first rank is sent the others' frames.
            chunks = pipeline.run(pipeline.check(prompts, **request)._replace(for_every_rank=False))
            frames = [len(chunk.frames) for chunk in chunks]
            assert all(frames) if os.environ["RANK"] == "0" else not all(frames)
(folder / f"rank{os.environ['RANK']}").write_bytes(pickle.dumps(results))

# In int8, a last bit's difference can tip a rounding, so a split is held to the size of one rank's error.
wan, request = pickle.loads((folder / "ring").read_bytes())
alone = ditfuse.load(wan, device="cpu", dit_precision="fp32")
exact = alone.generate("cat", **request).latents
for split in pickle.loads((folder / "splits").read_bytes()):
    with ditfuse.load(wan, device="cpu", dit_precision="fp32", **split) as pipeline:
        for option in ({"quantization": "int8"}, {"attention_precision": "int8"}):
            errors = [(each.generate("cat", **request, **option).latents - exact).norm() for each in (pipeline, alone)]
            assert 0.5 < errors[0] / errors[1] < 1.5, (split, option, errors)

# A ring on a library's attention, which must be asked for its log-sum-exp.
expected = ditfuse.load(wan, device="cpu").generate("cat", **request).latents
used = libraries.install(pytest.MonkeyPatch(), "sm_80", libraries.EXTRAS)
ring = {"ring_degree": int(os.environ["WORLD_SIZE"]), "enable_cfg_parallel": False}
with ditfuse.load(wan, device="cpu", kernel_backend="cpu", attention_backend="flash", **ring) as pipeline:
    latents = pipeline.generate("cat", **request).latents
assert "flash 2" in used and (latents - expected).norm() < 0.03 * expected.norm()
