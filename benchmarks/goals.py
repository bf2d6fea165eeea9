"""Measures every speed goal, and writes goals.json and goals.svg.

    python benchmarks/goals.py [--output folder] [--only name ...]

Contenders take turns. The peer runs twice in each round, and the ratio of its two times is the noise floor.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock
from xml.sax.saxutils import escape

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "tools/demo")]

import numpy as np  # noqa: E402
import torch  # noqa: E402

import contests  # noqa: E402
import ditfuse  # noqa: E402
from clips import LABELS, prompt_for  # noqa: E402
from ditfuse.cli.machine import describe_device, versions  # noqa: E402
from ditfuse.ops import _linear  # noqa: E402
from score import mistakes  # noqa: E402

FORMAT_VERSION = 1
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
# What makes torch, its libraries and our kernels behave as on a processor that has only AVX2.
AVX2_ONLY = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "DITFUSE_CPU_ISA": "avx2",
}
WITHOUT_BF16 = "Wan 1.3B, bf16 without its instructions"
# name: (contest, its arguments, times faster than eager that is wanted)
CPU_RACES = {
    "Wan 1.3B, fp32": (contests.wan, ("fp32", 2, 480, 832, 5), 1.15),
    "Wan 1.3B, bf16": (contests.wan, ("bf16", 2, 480, 832, 5), None),
    WITHOUT_BF16: (contests.wan, ("bf16", 1, 240, 416, 5), 5),
    "Z-Image Turbo, fp32": (contests.z_image, ("fp32", 1, 0, 384), 1.1),
    "Z-Image Turbo, bf16": (contests.z_image, ("bf16", 1, 0, 512), 1.1),
    "Wan VAE": (contests.vae, ("wan", (3, 12, 20)), 1.3),
    "Qwen-Image VAE": (contests.vae, ("qwen", (1, 32, 32)), 2),
    "FLUX and Z-Image VAE": (contests.vae, ("picture", (32, 32)), None),
    "Attention, dense, fp32": (contests.attention, (torch.float32, 6, 4096, 0), None),
    "Attention, dense, bf16": (contests.attention, (torch.bfloat16, 6, 4096, 0), None),
    "Attention, 90% masked, fp32": (contests.attention, (torch.float32, 2, 16384, 0.9), 6),
}
GPU_RACES = {
    "Wan 1.3B, bf16": (contests.wan, ("bf16", 30, 480, 832, 81), None),
    "Z-Image Turbo, bf16": (contests.z_image, ("bf16", 30, 2, 1024), None),
    "Wan VAE": (contests.vae, ("wan", (21, 60, 104)), 1.5),
    "Qwen-Image VAE": (contests.vae, ("qwen", (1, 128, 128)), 2),
    "FLUX and Z-Image VAE": (contests.vae, ("picture", (128, 128)), None),
    "Attention, 90% masked, bf16": (contests.attention, (torch.bfloat16, 12, 16384, 0.9), 5),
}
RACES = GPU_RACES if GPU else CPU_RACES
SPARSE = {
    f"{kind} {sparsity}": {"sparse_attention": kind, "sparsity": sparsity}
    for kind in ("tile", "topk")
    for sparsity in (0.5, 0.8)
}
CACHED = {f"step cache {threshold}": {"step_cache": threshold} for threshold in (0.1, 0.3, 0.5)}
EIGHT_BITS = {
    "fp8": {"quantization": "fp8"},
    "int8": {"quantization": "int8"},
    "int8 attention": {"attention_precision": "int8"},
    "both in int8": {"quantization": "int8", "attention_precision": "int8"},
}


def spread(slower, faster):
    """Of the ratios of times that were taken side by side."""
    ratios = [a / b for a, b in zip(slower, faster, strict=True)]
    return {"median": statistics.median(ratios), "low": min(ratios), "high": max(ratios)}


@torch.no_grad()
def in_turns(contenders, rounds):
    """Each one's seconds, after a round that compiles and warms up, and its result."""
    seconds, results, order = {name: [] for name in contenders}, {}, list(contenders)
    for number in range(1 + rounds):
        for name in order[:: -1 if number % 2 else 1]:
            started = time.perf_counter()
            results[name] = contenders[name]().float().cpu()
            seconds[name] += [time.perf_counter() - started] * (number > 0)
    return seconds, results


def race(name, folder, rounds):
    contest, arguments, goal = RACES[name]
    contenders = contest(folder, DEVICE, *arguments)
    seconds, results = in_turns({**contenders, "eager again": contenders["eager"]}, rounds)
    error = float((results["ours"] - results["eager"]).norm() / results["eager"].norm())
    allowed = 0.05 if "bf16" in name else 0.004 if "VAE" in name else 1e-4  # Frames are rounded to whole levels.
    if not error < allowed:
        raise SystemExit(f"{name}: our result differs from the peer's by {error:.2g}")
    ratios = {peer: spread(seconds[peer], seconds["ours"]) for peer in contenders if peer != "ours"}
    noise = spread(seconds["eager again"], seconds["eager"])
    return {"seconds": seconds, "times_faster": ratios, "noise": noise, "goal": goal, "error": error}


def approximations_at_real_width(folder, rounds):
    contenders = contests.wan_approximately(folder, DEVICE, *((30, 81) if GPU else (1, 33)), SPARSE | EIGHT_BITS)
    seconds, _ = in_turns({**contenders, "exact again": contenders["exact"]}, rounds)
    return {"seconds": seconds, "times_faster": {n: spread(seconds["exact"], s) for n, s in seconds.items()}}


def approximations_on_the_demo(folder, rounds):
    variants = {"exact": {}, "exact again": {}, **CACHED, **SPARSE, **EIGHT_BITS}
    pipelines = {name: ditfuse.load("demo", **options) for name, options in variants.items()}
    if not GPU:  # torch's CPU has the product that a GPU would run, though not its speed.
        with mock.patch.object(_linear, "multiplies_fp8", lambda device: True):
            pipelines["fp8 products, simulated"] = ditfuse.load("demo", quantization="fp8")
    outputs = {name: [] for name in pipelines}
    for seed, label in enumerate(LABELS):
        for name, pipeline in pipelines.items():
            products = (lambda device: True) if "simulated" in name else _linear.multiplies_fp8
            with mock.patch.object(_linear, "multiplies_fp8", products):
                outputs[name].append(pipeline.generate(prompt_for(label), seed=seed))
    clips = {name: np.stack([output.frames for output in made]) for name, made in outputs.items()}
    seconds = {name: [output.timings["denoising"] for output in made] for name, made in outputs.items()}
    rows = {}
    for name in pipelines:
        squared = np.square(clips[name].astype(np.float32) - clips["exact"]).mean(dtype=np.float64)
        ratios = np.divide(seconds["exact"], seconds[name])
        rows[name] = {
            "times_faster": dict(zip(("low", "median", "high"), np.percentile(ratios, (25, 50, 75)), strict=True)),
            "psnr": float(10 * np.log10(255**2 / squared)) if squared else None,
            "right_of_48": len(LABELS) - len(mistakes(list(clips[name]))),
        }
    return rows


OTHERS = {"Approximations, Wan 1.3B": approximations_at_real_width, "Approximations, demo": approximations_on_the_demo}


def shown(ratio):
    return f"{ratio['median']:.2f} ({ratio['low']:.2f} to {ratio['high']:.2f})"


def described(name, result):
    if name in RACES:
        peers = ", ".join(f"{peer} {shown(ratio)}" for peer, ratio in result["times_faster"].items())
        met = result["goal"] and result["times_faster"]["eager"]["median"] >= result["goal"]
        goal = f"; goal {result['goal']} {'met' if met else 'MISSED'}" if result["goal"] else ""
        ours = statistics.median(result["seconds"]["ours"])
        return f"{name}: {ours:.3g} s; times faster than {peers}; noise {shown(result['noise'])}{goal}"
    if "times_faster" in result:
        return "\n  ".join([name, *(f"{variant}: {shown(r)}" for variant, r in result["times_faster"].items())])
    lines = (
        f"{variant}: {shown(row['times_faster'])}, PSNR {row['psnr'] or np.inf:.1f} dB, {row['right_of_48']} of 48"
        for variant, row in result.items()
    )
    return "\n  ".join([name, *lines])


def chart(results, heading):
    """Bars on a logarithmic scale, each with its spread."""
    left, y, shapes = 270, 62, [f'<text x="10" y="20" font-size="14">{escape(heading)}</text>']

    def x(ratio):
        return left + 40 + 110 * np.log2(max(ratio, 0.8))

    for name in filter(results.__contains__, RACES):
        shapes.append(f'<text x="10" y="{y + 10}">{escape(name)}</text>')
        for peer in filter(results[name]["times_faster"].__contains__, ("eager", "compiled")):
            ratio = results[name]["times_faster"][peer]
            (start, end), colour = sorted((x(1), x(ratio["median"]))), "#54aeff" if peer == "eager" else "#d0d7de"
            shapes += [
                f'<rect x="{start:.0f}" y="{y}" width="{end - start:.0f}" height="12" fill="{colour}"/>',
                f'<path d="M{x(ratio["low"]):.0f} {y + 6}H{x(ratio["high"]):.0f}" stroke="black"/>',
                f'<text x="{max(x(ratio["high"]), x(1)) + 6:.0f}" y="{y + 10}">{ratio["median"]:.2f}</text>',
            ]
            y += 14
        y += 10
    key = "Times faster than the peer: eager in blue, compiled in grey. The black line is the spread."
    shapes += [f'<text x="10" y="40">{key}</text>', f'<path d="M{x(1):.0f} 54V{y}" stroke="black"/>']
    shapes += [f'<text x="{x(tick) - 3:.0f}" y="{y + 14}">{tick}</text>' for tick in (1, 2, 4, 8, 16)]
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="820" height="{y + 24}" font-family="sans-serif" '
    return "\n".join([opening + 'font-size="12"><rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description="Measure the speed goals against diffusers and SDPA.")
    parser.add_argument("--output", type=Path, default=Path("outputs"), help="earlier results there are kept")
    parser.add_argument("--only", nargs="+", choices=[*RACES, *OTHERS], default=[*RACES, *OTHERS], metavar="NAME")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    file = args.output / "goals.json"
    args.output.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        capped = AVX2_ONLY if name == WITHOUT_BF16 and _linear.multiplies_natively(torch.bfloat16) else {}
        if len(args.only) > 1 or capped:  # A process of its own, so that no contest inherits another's memory.
            command = [sys.executable, __file__, "--output", args.output, "--rounds", str(args.rounds), "--only", name]
            subprocess.run(command, env=os.environ | capped, check=True)
            continue
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            run = OTHERS.get(name) or (lambda folder, rounds, name=name: race(name, folder, rounds))
            result = run(Path(folder), args.rounds)
        print(described(name, result), flush=True)
        results = (json.loads(file.read_text())["results"] if file.exists() else {}) | {name: result}
        record = {"format_version": FORMAT_VERSION, "device": describe_device(DEVICE), "versions": versions()}
        file.write_text(json.dumps({**record, "results": results}, indent=1))
        file.with_suffix(".svg").write_text(chart(results, record["device"]))


if __name__ == "__main__":
    main()
