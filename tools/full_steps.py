"""Times Wan 1.3B and Z-Image Turbo at full size on random weights, and masked attention. Needs no diffusers.

python tools/full_steps.py --output steps.json [wan] [z-image] [attention] [--alone] [--hopper] [--rehearse]

Each model's step is checked and timed against the `torch` backend with SDPA, which is what plain PyTorch would run.
"""

import argparse
import functools
import json
import re
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ditfuse import ops
from ditfuse.errors import BackendError, FaultyBackendError
from ditfuse.models.context import Context, Grid, TokenSequence
from ditfuse.models.wan import WanCond, WanConfig, WanDiT
from ditfuse.models.z_image import ZImageConfig, ZImageDiT
from ditfuse.runtime.cuda_graph import GraphedStep, can_capture
from ditfuse.runtime.request import SPARSITY
from ditfuse.runtime.sparse_attention import SparseAttention

# A guided step through 30 blocks in bf16 ends about 0.035 from fp32's, so two such end about 0.05 apart.
MAX_DISTANCE = 0.1


class Case(NamedTuple):
    name: str
    work: Callable[[], Tensor]
    goal: str = ""  # on an H100
    is_checked: bool = False  # against plain PyTorch


def timed(work: Callable[[], Tensor]) -> tuple[float, Tensor]:
    """The median of three, after two that fill the caches and record any graph."""
    times = []
    for _ in range(5):
        started, result = time.perf_counter(), work()
        if result.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    if not result.isfinite().all():
        raise SystemExit("a result is not finite")
    return statistics.median(times[2:]), result


def in_bf16(model: Any) -> nn.Module:
    for name, parameter in model.named_parameters():
        if not re.search(model.load_spec.fp32, name):
            parameter.data = parameter.data.bfloat16()
    return model


class SparseContext(Context):
    def __init__(self, kind: str | None, device: torch.device) -> None:
        super().__init__()
        self._kind = kind
        self._device = device

    def sequence(self, *lengths: int, grid: Grid | None = None) -> TokenSequence:
        sequence = super().sequence(*lengths, grid=grid)
        if self._kind:
            sequence.attend = SparseAttention(sequence, self._kind, SPARSITY, self._device)
        return sequence


def wan(device: torch.device, args: argparse.Namespace) -> Iterator[Case]:
    with device:  # Not round the timing, since this mode keeps the ops off their cached path.
        model = in_bf16(WanDiT(WanConfig(2, 128, 512, 2) if args.rehearse else WanConfig(12, 128, 8960, 30)))
        latents = torch.randn(1, 16, *((3, 8, 12) if args.rehearse else (21, 60, 104)))
        timestep = torch.tensor([700.0])
        conds = [WanCond(torch.randn(1, rows, 4096).bfloat16(), torch.zeros(1, rows)) for rows in (41, 127)]

    def stepper(kind: str | None) -> Callable[[], Tensor]:
        branches = [functools.partial(model, latents, timestep, cond, SparseContext(kind, device)) for cond in conds]
        return lambda: torch.lerp(branches[1](), branches[0](), 3.0)

    yield Case("Wan 1.3B, a guided step of 480 x 832 x 81", stepper(None), "0.90 s", is_checked=True)
    for kind in ("tile", "topk"):
        yield Case(f"The same with {kind} at a sparsity of {SPARSITY}", stepper(kind))


def z_image(device: torch.device, args: argparse.Namespace) -> Iterator[Case]:
    with device:
        model = in_bf16(ZImageDiT(ZImageConfig(384, 3, 2, 1) if args.rehearse else ZImageConfig()))
        noise = torch.randn(1, 16, *[16 if args.rehearse else 128] * 2)
        caption = torch.randn(1, 32, 2560).bfloat16()
        timesteps = torch.linspace(1000, 100, 9)[:, None]
    ctx = Context()

    def predict(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"velocity": model(inputs["latents"], inputs["timestep"], caption, ctx)}

    def sample(step: Callable[[dict[str, Tensor]], dict[str, Tensor]]) -> Tensor:
        latents = noise
        for timestep in timesteps:
            latents = latents - step({"latents": latents, "timestep": timestep})["velocity"] / 9
        return latents

    yield Case("Z-Image Turbo, 9 steps of 1024 x 1024", functools.partial(sample, predict), "0.70 s", is_checked=True)
    if can_capture(device):
        yield Case("The same as a CUDA graph", functools.partial(sample, functools.partial(GraphedStep().run, predict)))


def attention(device: torch.device, args: argparse.Namespace) -> Iterator[Case]:
    blocks = 4 if args.rehearse else 128
    q, k, v = torch.randn(1, 128 * blocks, 3, 12, 128, device=device).bfloat16().unbind(2)
    ranks = torch.rand(1, 12, blocks, blocks, device=device).argsort(-1)
    yield Case("Dense attention on 16k tokens", functools.partial(ops.attention, q, k, v))
    for backend in [*ops.backend_order("norm_modulate", device)[:-1], *["hopper"] * args.hopper]:
        for masked, goal in ((SPARSITY, "1.7 times as fast"), (0.9, "5 times as fast")):
            mask = ranks < max(round(blocks * (1 - masked)), 1)
            work = functools.partial(ops.attention, q, k, v, block_mask=mask, backend=backend)
            yield Case(f"The same with {masked:.0%} masked, {backend}", work, goal)


def measured(case: Case, alone: bool) -> dict[str, Any]:
    seconds, result = timed(case.work)
    figure = {"name": case.name, "seconds": seconds, "goal": case.goal}
    if case.is_checked and not alone:
        with ops.use_backend("torch", attention="sdpa"):
            plain_seconds, expected = timed(case.work)
        figure |= {"speedup": plain_seconds / seconds, "distance": float((result - expected).norm() / expected.norm())}
    return figure


CASES = {"wan": wan, "z-image": z_image, "attention": attention}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description="Time whole steps of the full-size models.")
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--output", type=Path, required=True, help="a JSON file")
    parser.add_argument("--alone", action="store_true", help="without the run in plain PyTorch")
    parser.add_argument("--hopper", action="store_true", help="time masked attention on that kernel too")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at small sizes")
    args = parser.parse_intermixed_args()
    if not set(args.cases) <= CASES.keys():
        parser.error(f"the cases are {', '.join(CASES)}")
    device, figures, wrong = torch.device("cpu" if args.rehearse else "cuda:0"), [], False
    for name in args.cases or CASES:
        for case in CASES[name](device, args):
            label = case.name + " (shrunk for a rehearsal)" * args.rehearse
            try:
                figure = measured(case._replace(name=label), args.alone)
            except BackendError as refusal:
                print(f"{label}: {refusal}", flush=True)
                wrong |= isinstance(refusal, FaultyBackendError)
                continue
            line = f"{figure['name']}: {figure['seconds']:.4g} s" + f" (goal: {case.goal})" * bool(case.goal)
            if "speedup" in figure:
                line += (
                    f"; {figure['speedup']:.2f} times as fast as plain PyTorch, and {figure['distance']:.1e} from it"
                )
            print(line, flush=True)
            figures.append(figure)
            args.output.write_text(json.dumps(figures))
    if wrong or any(figure.get("distance", 0) > MAX_DISTANCE for figure in figures):
        raise SystemExit("a result differs from plain PyTorch's")


if __name__ == "__main__":
    main()
