"""A video DiT block made of ditfuse.nn layers. It trains as usual, and runs the fused kernels under no_grad."""

import torch
from torch import Tensor, nn

import ditfuse
from ditfuse import ops


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = ditfuse.nn.AdaLayerNormZero(width)
        self.attention = ditfuse.nn.Attention(width, heads=heads, dim_head=width // heads, qk_norm="rms_norm")
        self.norm2 = ditfuse.nn.LayerNorm(width, elementwise_affine=False)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, time: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        y, gate, mlp_shift, mlp_scale, mlp_gate = self.norm1(x, emb=time)
        x = ops.gated_residual(x, self.attention(y, rotation=rotation), gate)
        return ops.gated_residual(x, self.mlp(self.norm2(x, mlp_scale, mlp_shift)), mlp_gate)


block = Block(width=128, heads=2)
# Of each head's 64 channels, 16 turn with time, 24 with height and 24 with width.
rotation = ditfuse.nn.RotaryEmbedding((16, 24, 24)).grid(3, 4, 4)
x, time = torch.randn(2, 3 * 4 * 4, 128), torch.randn(2, 128)

trained = block(x, time, rotation)
trained.square().mean().backward()
with torch.no_grad():
    fused = block(x, time, rotation)
print(f"Largest difference between the training and the fused pass: {(fused - trained).abs().max():.1e}")
torch.testing.assert_close(fused, trained)
