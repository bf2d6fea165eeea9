"""Generated training clips: one bright shape crossing a black frame."""

import itertools
import random

import torch

SIZE, FRAMES = 64, 17
COLOURS = {"red": (1.0, 0.0, 0.0), "green": (0.0, 1.0, 0.0), "blue": (0.0, 0.0, 1.0), "yellow": (1.0, 1.0, 0.0)}
SHAPES = ("circle", "square", "triangle")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
Label = tuple[str, str, str]
LABELS: list[Label] = list(itertools.product(COLOURS, SHAPES, DIRECTIONS))


def prompt_for(label: Label) -> str:
    return "a {} {} moving {}".format(*label)


def _distance_to_edge(shape: str, x: torch.Tensor, y: torch.Tensor, radius: float) -> torch.Tensor:
    """Negative inside the shape, in pixels."""
    if shape == "circle":
        return torch.hypot(x, y) - radius
    if shape == "square":
        return torch.maximum(x.abs(), y.abs()) - 0.9 * radius
    return torch.maximum(0.866 * x.abs() - 0.5 * (y + 1.1 * radius), y - 0.85 * radius)


def draw_clip(label: Label, rng: random.Random) -> torch.Tensor:
    """A [3, FRAMES, SIZE, SIZE] clip in [-1, 1], with a random size, lane and speed."""
    colour, shape, direction = label
    step_x, step_y = DIRECTIONS[direction]
    radius, lane = rng.uniform(9, 12), rng.uniform(-14, 14)
    along = torch.linspace(rng.uniform(-18, -13), rng.uniform(13, 18), FRAMES).view(-1, 1, 1)
    pixels = torch.arange(SIZE) - (SIZE - 1) / 2
    x = pixels.view(1, 1, -1) - (along * step_x + lane * abs(step_y))
    y = pixels.view(1, -1, 1) - (along * step_y + lane * abs(step_x))
    coverage = (0.5 - _distance_to_edge(shape, x, y, radius)).clamp(0, 1)
    return torch.tensor(COLOURS[colour]).view(3, 1, 1, 1) * coverage * 2 - 1


def draw_crop(rng: random.Random, size: int = 32, frames: int = 9) -> torch.Tensor:
    """A small piece of a random clip, near the shape: crops of plain black teach nothing."""
    start = rng.randrange(FRAMES - frames + 1)
    clip = draw_clip(rng.choice(LABELS), rng)[:, start : start + frames]
    centre = (clip[:, frames // 2].amax(0) > 0).nonzero().float().mean(0)
    top, left = (min(max(int(c + rng.uniform(-12, 12)) - size // 2, 0), SIZE - size) for c in centre)
    return clip[..., top : top + size, left : left + size]
