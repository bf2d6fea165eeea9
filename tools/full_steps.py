"""Times Wan 1.3B and Z-Image Turbo at full size on random weights, and masked attention. Needs no diffusers.

python tools/full_steps.py --output steps.json [--rehearse]
"""

import argparse
import functools
import json
import re
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ditfuse import ops
from ditfuse.models.wan import WanConfig, WanDiT, WanText
from ditfuse.models.z_image import Caption, ZImageConfig, ZImageDiT
from ditfuse.runtime.graphs import Replayed, can_capture
from ditfuse.runtime.sparse import SparseAttention

# what was timed, its seconds, and the goal on an H100
Figure = tuple[str, float, str]


def seconds(work: Callable[[], Tensor]) -> float:
    """The median of three, after two that fill the caches and record any graph."""
    times = []
    for _ in range(5):
        started = time.perf_counter()
        if not work().isfinite().all():  # This also waits for the device.
            raise SystemExit("a result is not finite")
        times.append(time.perf_counter() - started)
    return statistics.median(times[2:])


def in_bf16(model: Any) -> nn.Module:
    for name, parameter in model.named_parameters():
        if not re.search(model.fp32_names, name):
            parameter.data = parameter.data.bfloat16()
    return model


def wan(device: torch.device, small: bool) -> Iterator[Figure]:
    with device:  # Not round the timing, since this mode keeps the ops off their cached path.
        model: Any = in_bf16(WanDiT(WanConfig(2, 128, 512, 2) if small else WanConfig(12, 128, 8960, 30)))
        latents, timestep = torch.randn(1, 16, *((3, 8, 12) if small else (21, 60, 104))), torch.tensor([700.0])
        texts = [WanText(torch.randn(1, rows, 4096).bfloat16(), torch.zeros(1, rows)) for rows in (41, 127)]
    layout = model.layout(latents.shape, device)

    def step() -> Tensor:
        return torch.lerp(model(latents, timestep, texts[1], layout), model(latents, timestep, texts[0], layout), 3.0)

    yield "Wan 1.3B, a guided step of 480 x 832 x 81", seconds(step), "0.90 s"
    for kind in ("tile", "topk"):
        layout.tokens.attend = SparseAttention(layout.tokens, kind, 0.8, device)
        yield f"The same with {kind} at a sparsity of 0.8", seconds(step), ""


def z_image(device: torch.device, small: bool) -> Iterator[Figure]:
    with device:
        model: Any = in_bf16(ZImageDiT(ZImageConfig(384, 3, 2, 1) if small else ZImageConfig()))
        noise, caption = torch.randn(1, 16, *[16 if small else 128] * 2), Caption(torch.randn(1, 32, 2560).bfloat16())
        timesteps, layout = torch.linspace(1000, 100, 9)[:, None], model.layout(noise.shape, 32, device)

    def sample(predict: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return functools.reduce(lambda latents, timestep: latents - predict(latents, timestep) / 9, timesteps, noise)

    plain = functools.partial(model, caption=caption, layout=layout)
    yield "Z-Image Turbo, 9 steps of 1024 x 1024", seconds(functools.partial(sample, plain)), "0.70 s"
    if can_capture(device):
        yield "The same as a CUDA graph", seconds(functools.partial(sample, Replayed(plain))), ""


def attention(device: torch.device, small: bool) -> Iterator[Figure]:
    blocks = 4 if small else 128
    q, k, v = torch.randn(1, 128 * blocks, 3, 12, 128, device=device).bfloat16().unbind(2)
    mask = torch.rand(1, 12, blocks, blocks, device=device).argsort(-1) < max(round(blocks / 10), 1)
    yield "Dense attention on 16k tokens", seconds(functools.partial(ops.attention, q, k, v)), ""
    for backend in ops.backend_order("norm_modulate", device)[:-1]:
        masked = functools.partial(ops.attention, q, k, v, block_mask=mask, backend=backend)
        yield f"The same with 90% masked, {backend}", seconds(masked), "a fifth of that"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description="Time whole steps of the full-size models.")
    parser.add_argument("--output", type=Path, required=True, help="a JSON file")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at small sizes")
    args = parser.parse_args()
    device, figures = torch.device("cpu" if args.rehearse else "cuda:0"), []
    for case in (wan, z_image, attention):
        for name, taken, goal in case(device, args.rehearse):
            name += " (shrunk for a rehearsal)" * args.rehearse
            print(f"{name}: {taken:.4g} s" + f" (goal: {goal})" * bool(goal), flush=True)
            figures.append({"name": name, "seconds": taken, "goal": goal})
            args.output.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
