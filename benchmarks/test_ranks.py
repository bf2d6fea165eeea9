"""CPU ranks of one thread each against one such rank, and the bytes that each split sends."""

import collections
import contextlib
import functools
import itertools
import json
import math
import statistics
import sys
import time

import pytest
import torch
import torch.distributed as dist

import ditfuse
from large_files import save_large_wan
from support.checkpoints import TINY_DIT, WAN_1_3B, save_wan
from support.ranks import torchrun

SPLITS = {
    "one": {},
    "cfg": {"enable_cfg_parallel": True},
    "ulysses": {"ulysses_degree": 2},
    "ring": {"ring_degree": 2},
    "tp": {"tp_size": 2},
    # Two whole samples that never talk: the most that these cores can give.
    "apart": {"dp_size": 2},
}


def test_two_ranks_against_one(tmp_path, report, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    save_large_wan(tmp_path, {**WAN_1_3B, "num_layers": 1}, torch.float32)
    options, times, latents = {"height": 384, "width": 512, "num_frames": 1, "num_inference_steps": 2}, {}, {}
    with contextlib.ExitStack() as stack:
        engine = {"dit_precision": "fp32", "device": "cpu"}
        pipelines = {n: stack.enter_context(ditfuse.load(tmp_path, **engine, **split)) for n, split in SPLITS.items()}
        for _, (name, pipeline) in itertools.product(range(7), pipelines.items()):
            clock = []
            latents[name] = pipeline.generate(
                "cat", on_step=lambda *_, c=clock: c.append(time.perf_counter()), **options
            ).latents
            times.setdefault(name, []).append((clock[2] - clock[1]) / (1 + (name == "apart")))
    seconds = {name: statistics.median(each) for name, each in times.items()}
    speedups = {name: seconds["one"] / seconds[name] for name in SPLITS}
    report("  ".join(f"{name} {seconds[name]:.2f} s a step ({speedups[name]:.2f}x)" for name in seconds))
    torch.testing.assert_close(latents, dict.fromkeys(SPLITS, latents["one"]), rtol=0, atol=1e-4)
    assert min(speedups[name] for name in ("cfg", "ulysses", "ring", "tp")) >= 1.8


def values_sent_in_attention(tokens, width, layers, cfg, ring, ulysses):
    """By one rank in one guided step."""
    held = tokens * width / (ring * ulysses)
    return 2 / cfg * layers * held * (4 * (ulysses - 1) / ulysses + 2 * (ring - 1))


def values_reduced(tokens, width, layers):
    """By each rank of a --tp-size group in one guided step of Wan: three results a block, and the norms' sums."""
    return 2 * layers * (3 * tokens * width), 2 * layers * (3 * tokens)


COUNTED = [(1, 1, 4), (1, 4, 1), (1, 2, 2), (2, 1, 2), (2, 2, 1)]


def count_bytes(folder):
    """On each of four ranks."""
    sent, counts, all_to_all, batch = [0], [], dist.all_to_all_single, dist.batch_isend_irecv

    def counted_all_to_all(received, send, incoming, outgoing, group):
        sent[0] += (sum(outgoing) - outgoing[dist.get_rank(group)]) * send.itemsize
        return all_to_all(received, send, incoming, outgoing, group=group)

    def counted_batch(operations):
        sent[0] += sum(operation.tensor.nbytes for operation in operations if operation.op is dist.isend)
        return batch(operations)

    dist.all_to_all_single, dist.batch_isend_irecv = counted_all_to_all, counted_batch
    for cfg, ring, ulysses in COUNTED:
        split, sent[0] = {"enable_cfg_parallel": cfg == 2, "ring_degree": ring, "ulysses_degree": ulysses}, 0
        with ditfuse.load(folder, device="cpu", **split) as pipeline:
            pipeline.generate("cat", height=64, width=64, num_frames=5, num_inference_steps=1)
        counts.append(sent[0])
    reduced = count_reduced(folder)
    if dist.get_rank() == 0:
        print(json.dumps([counts, reduced]))


def count_reduced(folder):
    """The bytes of a step's all-reduces in bf16, and in fp32. The first step also norms the text's keys."""
    reduced, all_reduce = collections.Counter(), dist.all_reduce

    def counted(values, *arguments, **options):
        reduced[values.dtype] += values.nbytes
        return all_reduce(values, *arguments, **options)

    dist.all_reduce = counted
    request = {"height": 64, "width": 64, "num_frames": 5, "num_inference_steps": 2}
    with ditfuse.load(folder, device="cpu", tp_size=4) as pipeline:
        pipeline.generate("cat", on_step=lambda done, *_: done == 1 and reduced.clear(), **request)
    return reduced[torch.bfloat16], reduced[torch.float32]


def test_bytes_sent_in_a_step(tmp_path, report):
    """Counted on a tiny model, which checks the formula. The figures for Wan 14B at 720p are calculated from it."""
    folder = save_wan(tmp_path / "wan", {**TINY_DIT, "num_attention_heads": 4})
    counts, reduced = json.loads(torchrun(4, __file__, folder).stdout)
    assert counts == pytest.approx([2 * values_sent_in_attention(32, 80, 2, *split) for split in COUNTED])
    report(f"counted for (cfg, ring, ulysses): {dict(zip(COUNTED, counts, strict=True))}")
    results, sums = values_reduced(32, 80, 2)
    assert reduced == [2 * results, 4 * sums]
    tokens, width, ffn, layers = 75600, 5120, 13824, 40
    flops = 2 * layers * tokens * (4 * tokens * width + 12 * width**2 + 4 * width * ffn)
    for split in ((2, 1, 1), (1, 1, 8), (1, 8, 1), (2, 1, 4), (2, 4, 8), (1, 8, 8)):
        # 600 TFLOP/s a GPU; Ulysses within a machine at 300 GB/s; the ring at 40 GB/s, hidden behind the attention.
        gpus, (cfg, ring, ulysses) = math.prod(split), split
        sent = 2 * values_sent_in_attention(tokens, width, layers, *split)
        inside = 2 * values_sent_in_attention(tokens / ring, width, layers, cfg, 1, ulysses)
        attention, link = 8 * layers * tokens**2 * width / 600e12 / gpus, 300e9 if gpus <= 8 else 40e9
        step = flops / 600e12 / gpus + inside / 300e9 + max((sent - inside) / link - attention * (ring - 1) / ring, 0)
        report(f"calculated, {split}: {sent / 1e9:.1f} GB a rank, {step:.2f} s a step, {flops / 600e12 / step:.1f}x")
    for tp in (2, 8):
        sent = 2 * values_reduced(tokens, width, layers)[0] * 2 * (tp - 1) / tp  # A ring all-reduce, in bf16.
        step = flops / 600e12 / tp + sent / 300e9
        report(f"calculated, tp {tp}: {sent / 1e9:.1f} GB a rank, {step:.2f} s a step, {flops / 600e12 / step:.1f}x")


if __name__ == "__main__":
    count_bytes(sys.argv[1])
