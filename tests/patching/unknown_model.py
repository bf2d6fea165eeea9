"""A small DiT that no recipe knows."""

import copy

import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

import ditfuse
from support.checkpoints import randomized

WIDTH, HEADS = 32, 2
EVERYTHING = "norm + modulate, gated residual, QK-norm + RoPE, attention, activation"


def rotated(x, cos, sin):
    return x * cos + x.roll(x.shape[-1] // 2, -1) * sin


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.q_norm, self.k_norm = nn.RMSNorm(WIDTH // HEADS), nn.RMSNorm(WIDTH // HEADS)

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    def forward(self, x, cos, sin):
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k = (rotated(t, cos, sin) for t in (self.q_norm(q), self.k_norm(k)))
        return self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.Linear(WIDTH, 3 * WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.attn = Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))

    def forward(self, x, time, cos, sin):
        shift, scale, gate = self.tables(time)[:, None].chunk(3, -1)
        x = x + gate * self.attn(self.norm(x) * (1 + scale) + shift, cos, sin)
        return x + gate * self.mlp(self.norm(x) * (1 + scale))


class Model(nn.Module):
    def __init__(self, kind=Block):
        super().__init__()
        self.blocks = nn.ModuleList(kind() for _ in range(3))

    def forward(self, x, *others):
        for block in self.blocks:
            x = block(x, *others)
        return x


def run(model, tokens=9, dtype=torch.float32):
    generator = torch.Generator().manual_seed(tokens)
    shapes = (2, tokens, WIDTH), (2, WIDTH), *[(tokens, WIDTH // HEADS)] * 2
    return model(*(torch.randn(shape, generator=generator).to(dtype) for shape in shapes))


def pair(change=lambda model: None, patch_first=True, kind=Block):
    """A patched model and a plain one that have had the same change."""
    plain = randomized(Model(kind))
    patched = copy.deepcopy(plain)
    if patch_first:
        ditfuse.patch(patched)
    for model in (plain, patched):
        torch.manual_seed(1)
        change(model)
    ditfuse.patch(patched)
    return patched, plain


def details(model):
    report = ditfuse.patch(model)
    return {entry.path: entry.detail for entry in (*report.fused, *report.skipped)}


def add_lora(model):
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["qkv", "tables", "mlp.0"], init_lora_weights=False), model)
