"""Rewrite the forward pass of a block that you already have with ditfuse.ops. Its layers and weights stay."""

import torch
from torch import Tensor, nn

from ditfuse import ops


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.q_norm, self.k_norm = nn.RMSNorm(width // heads, eps=1e-6), nn.RMSNorm(width // heads, eps=1e-6)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, tables: Tensor, turns: Tensor) -> Tensor:
        """As it was."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = tables.chunk(6, 1)
        q, k, v = self.qkv(self.norm(x) * (1 + scale) + shift).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q, k = (torch.view_as_complex(t.unflatten(-1, (-1, 2))) * turns for t in (self.q_norm(q), self.k_norm(k)))
        q, k = (torch.view_as_real(t).flatten(-2) for t in (q, k))
        x = x + gate * self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + mlp_gate * self.mlp(self.norm(x) * (1 + mlp_scale) + mlp_shift)

    def fused(self, x: Tensor, tables: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """The same in five ops. q and k are normed and rotated where the projection left them."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = tables.chunk(6, 1)
        q, k, v = self.qkv(ops.norm_modulate(x, scale, shift)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        ops.qk_norm_rope(q, k, self.q_norm.weight, self.k_norm.weight, cos, sin, out=(q, k))
        y = self.out(ops.attention(q, k, v).flatten(2))
        y, x = ops.residual_norm_modulate(x, y, gate, mlp_scale, mlp_shift)
        return ops.gated_residual(x, self.mlp(y), mlp_gate, out=x)


block = Block(width=128, heads=2)
x, tables = torch.randn(2, 48, 128), torch.randn(2, 6, 128)
angles = torch.arange(48)[:, None] * 10000 ** -(torch.arange(32) / 32)
with torch.no_grad():
    before = block(x, tables, torch.polar(torch.ones_like(angles), angles))
    after = block.fused(x, tables, angles.cos(), angles.sin())
print(f"Largest difference: {(after - before).abs().max():.1e}")
torch.testing.assert_close(after, before, rtol=1e-4, atol=1e-4)
