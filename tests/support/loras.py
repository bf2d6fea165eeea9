"""Random LoRAs for a diffusers transformer."""

import torch
from safetensors.torch import save_file

from .families import load_diffusers


def pair(layer, rank=2):
    return torch.randn(rank, layer.in_features) / layer.in_features**0.5, torch.randn(layer.out_features, rank) / 4


def save_lora(folder, file, prefix="transformer."):
    """For every linear layer, in PEFT's naming."""
    torch.manual_seed(len(file.name))
    layers = [(n, m) for n, m in load_diffusers(folder).transformer.named_modules() if type(m) is torch.nn.Linear]
    stored = {f"{prefix}{n}.lora_{s}.weight": t for n, m in layers for s, t in zip("AB", pair(m), strict=True)}
    save_file(stored, file)
    return file
