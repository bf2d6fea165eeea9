"""Frames and sound from what a diffusers pipeline returns."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...errors import RunError, note

# Where pipelines keep the rate of their sound.
_RATES = ("vocoder.config.output_sampling_rate", "audio_sample_rate", "sound_tokenizer.config.sampling_rate")


def _first(result: Mapping[str, Any], *names: str) -> Any:
    return next((result[name] for name in names if result.get(name) is not None), None)


def frames_of(result: Mapping[str, Any], model: str) -> np.ndarray:
    """uint8 [T, H, W, 3 or 4]"""
    pictures = _first(result, "frames", "videos", "video", "images")
    while isinstance(pictures, list) and len(pictures) == 1 and isinstance(pictures[0], list):
        pictures = pictures[0]
    if not (isinstance(pictures, list) and pictures and all(isinstance(each, Image.Image) for each in pictures)):
        raise RunError(f"{model} has returned something other than one picture or video")
    if result.get("images") is not None and len(pictures) > 1:
        note(f"{model} has made {len(pictures)} pictures, of which the first is kept")
        pictures = pictures[:1]
    return np.stack([np.asarray(each if each.mode == "RGBA" else each.convert("RGB")) for each in pictures])


def sound_of(result: Mapping[str, Any], pipe: Any, model: str) -> tuple[np.ndarray | None, int | None]:
    """float32 [channels, samples], and their rate."""
    sound = _first(result, "audio", "sound")
    if sound is None:
        return None, None
    rates = (functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), pipe) for path in _RATES)
    rate = result.get("sampling_rate") or next(filter(None, rates), None)
    if rate is None:
        note(f"{model} does not say the rate of its sound, which is left out")
        return None, None
    samples = torch.as_tensor(sound).float().cpu()
    return samples.reshape(-1, samples.shape[-1]).numpy(), int(rate)
