"""Generate all 48 demo prompts and read each clip's colour and direction from its pixels.

python tools/demo/score.py [--seed N] [--sheet sheet.gif]
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import ditfuse
from clips import COLOURS, DIRECTIONS, LABELS, prompt_for


def read_clip(frames: np.ndarray) -> tuple[str, str] | None:
    """(colour, direction), or None unless one small bright thing is in every frame and travels along one axis."""
    bright = frames.max(-1) > 127
    coverage = bright.mean((1, 2))
    if coverage.min() < 0.02 or coverage.max() > 0.25:
        return None
    centres = np.array([np.argwhere(mask).mean(0)[::-1] for mask in bright])
    travel = centres[-1] - centres[0]
    if np.abs(travel).max() < max(frames.shape[1] / 5, 3 * np.abs(travel).min()):
        return None
    mean = frames[bright].mean(0) / 255
    colour = min(COLOURS, key=lambda name: float(np.linalg.norm(mean - COLOURS[name])))
    return colour, max(DIRECTIONS, key=lambda name: float(travel @ DIRECTIONS[name]))


def generate_all(pipeline: ditfuse.Pipeline, seed: int, **options: Any) -> list[np.ndarray]:
    """A clip for each label, each from its own noise."""
    return [pipeline.generate(prompt_for(label), seed=seed + i, **options).frames for i, label in enumerate(LABELS)]


def mistakes(clips: list[np.ndarray]) -> list[str]:
    readings = zip(LABELS, map(read_clip, clips), strict=True)
    return [f"{prompt_for(label)}: saw {seen}" for label, seen in readings if seen != (label[0], label[2])]


def main() -> None:
    parser = argparse.ArgumentParser(description="Score the demo model's clips against their prompts.")
    parser.add_argument("--model-path", default="demo")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sheet", type=Path, help="also save all clips side by side")
    args = parser.parse_args()
    with ditfuse.load(args.model_path) as pipeline:
        clips = generate_all(pipeline, args.seed)
    wrong = mistakes(clips)
    print(*wrong, f"{len(clips) - len(wrong)} of {len(clips)} right", sep="\n")
    if args.sheet:
        framed = np.pad(np.stack(clips), ((0, 0), (0, 0), (1, 1), (1, 1), (0, 0)), constant_values=64)
        rows = [np.concatenate(row, axis=2) for row in np.split(framed, len(COLOURS))]
        ditfuse.Output(np.concatenate(rows, axis=1), fps=16).save(args.sheet)
    raise SystemExit(len(wrong) > 0.1 * len(clips))


if __name__ == "__main__":
    main()
