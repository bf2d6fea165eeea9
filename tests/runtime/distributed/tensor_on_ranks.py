"""Run by test_tensor.py under torchrun. Starting ranks is slow, so one start serves many cases."""

import functools
import os
import pickle
import sys
from pathlib import Path

import torch

import ditfuse
from support.inside import dit_of

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
PROMPT = "a cat"


def load(model, **engine):
    return ditfuse.load(model, **{"dit_precision": "fp32", "device": "cpu", **engine})


def run(case):
    """Its latents for each of its LoRAs in turn, and the DiT's size as the plan has it and as it is held."""
    compiles = case["compiled_on"] == RANK
    with load(case["model"], **case["engine"], **case["split"], enable_torch_compile=compiles) as pipeline:
        latents = each_loras_latents(pipeline, case)
        dit = dit_of(pipeline)
        held = sum(getattr(p, "_local_tensor", p).nbytes for p in dit.module.parameters() if not p.is_meta)
        return {"latents": latents, "plan": pipeline.memory_plan, "held": held}


def each_loras_latents(pipeline, case):
    latents = []
    for lora in case["loras"]:
        pipeline.set_lora(lora)
        latents += [output.latents for output in pipeline.generate_many([PROMPT], **case["request"])]
    return torch.cat(latents)


def on_one_rank(case):
    pipeline = load(case["model"], **case["engine"])
    results = {"expected": each_loras_latents(pipeline, case)}
    if case["exact"] is not None:
        request = {name: value for name, value in case["request"].items() if name != "attention_precision"}
        results["exact"] = each_loras_latents(load(case["model"], **case["exact"]), case | {"request": request})
    return results


if __name__ == "__main__":
    torch.compile = functools.partial(torch.compile, backend="aot_eager")
    folder = Path(sys.argv[1])
    cases = pickle.loads((folder / "cases").read_bytes())
    results = {name: run(case) for name, case in cases.items()}
    for name in list(cases)[RANK::WORLD]:
        results[name] |= on_one_rank(cases[name])
    (folder / f"rank{RANK}").write_bytes(pickle.dumps(results))
