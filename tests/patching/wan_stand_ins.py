"""Blocks with the names, arguments and maths of the Wan repositories' and MOVA's, written from their description."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, HEAD = 24, 2, 12


class Rms(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(WIDTH)), 1e-6

    def forward(self, x):
        return F.rms_norm(x.float(), (WIDTH,), eps=self.eps).to(x.dtype) * self.weight


class WideLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x.float(), (WIDTH,), self.weight, self.bias, self.eps).to(x.dtype)


def attend(q, k, v, lengths=None):
    mask = None if lengths is None else (torch.arange(k.shape[1]) < lengths[:, None])[:, None, None]
    q, k, v = (t.to(v.dtype).unflatten(2, (HEADS, HEAD)).transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


def turned(x, turns):
    pairs = x.double().unflatten(2, (HEADS, -1, 2))
    return torch.view_as_real(torch.complex(pairs[..., 0], pairs[..., 1]) * turns).flatten(2).to(x.dtype)


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads, self.head_dim, self.window_size = HEADS, HEAD, (-1, -1)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm_q, self.norm_k = Rms(), Rms()


class GridAttention(Projections):
    def forward(self, x, seq_lens, grid_sizes, freqs):
        turns = torch.ones(*x.shape[:2], 1, HEAD // 2, dtype=freqs.dtype)
        axis_of_pair = [0, 0, 1, 1, 2, 2]
        for sample, grid in zip(turns, grid_sizes.tolist(), strict=True):
            points = torch.cartesian_prod(*map(torch.arange, grid))
            sample[: len(points), 0] = freqs.gather(0, points[:, axis_of_pair])
        q, k = turned(self.norm_q(self.q(x)), turns), turned(self.norm_k(self.k(x)), turns)
        return self.o(attend(q, k, self.v(x), seq_lens))


class TextAttention(Projections):
    def __init__(self, split=None):
        super().__init__()
        self.split = split
        if split:
            self.k_img, self.v_img, self.norm_k_img = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), Rms()

    def forward(self, x, context, context_lens):
        q, text = self.norm_q(self.q(x)), context[:, self.split :]
        y = attend(q, self.norm_k(self.k(text)), self.v(text), context_lens)
        if self.split:
            image = context[:, : self.split]
            y = y + attend(q, self.norm_k_img(self.k_img(image)), self.v_img(image))
        return self.o(y)


class Layers(nn.Module):
    def __init__(self, own, cross, norm=WideLayerNorm):
        super().__init__()
        self.self_attn, self.cross_attn = own, cross
        self.norm1, self.norm2, self.norm3 = (norm(WIDTH, 1e-6, affine) for affine in (False, False, True))
        self.ffn = nn.Sequential(nn.Linear(WIDTH, 40), nn.GELU("tanh"), nn.Linear(40, WIDTH))
        self.modulation = nn.Parameter(torch.zeros(1, 6, WIDTH))

    def layers(self, x, rows, own, cross):
        x = x + rows[2] * self.self_attn(torch.addcmul(rows[0], self.norm1(x), rows[1] + 1), *own)
        x = x + self.cross_attn(self.norm3(x), *cross)
        return x + rows[5] * self.ffn(torch.addcmul(rows[3], self.norm2(x), rows[4] + 1))


class Block21(Layers):
    def forward(self, x, e, seq_lens, grid_sizes, freqs, context, context_lens):
        return self.layers(x, (self.modulation + e).split(1, 1), (seq_lens, grid_sizes, freqs), (context, context_lens))


class Block22(Layers):
    def forward(self, x, e, seq_lens, grid_sizes, freqs, context, context_lens):
        return self.layers(x, (self.modulation + e).unbind(2), (seq_lens, grid_sizes, freqs), (context, context_lens))


class ControlBlock(Block21):
    def __init__(self):
        super().__init__(GridAttention(), TextAttention())
        self.block_id, self.before_proj, self.after_proj = 0, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, c, x, **kwargs):
        c = Block21.forward(self, x + self.before_proj(c), **kwargs)
        return c, self.after_proj(c)


class HintedBlock(Block21):
    block_id = 0

    def forward(self, x, hints, context_scale=1.0, **kwargs):
        return Block21.forward(self, x, **kwargs) + context_scale * hints[self.block_id]


class Vace(nn.Module):
    def __init__(self):
        super().__init__()
        self.control, self.block = ControlBlock(), HintedBlock(GridAttention(), TextAttention())

    def forward(self, x, **kwargs):
        return self.block(x, self.control(x.flip(1), x, **kwargs)[1:], 0.5, **kwargs)


class Kernel(nn.Module):
    def forward(self, q, k, v):
        return attend(q, k, v)


class MovaSelf(Projections):
    def forward(self, x, freqs):
        q, k = turned(self.norm_q(self.q(x)), freqs), turned(self.norm_k(self.k(x)), freqs)
        return self.o(self.attn(q, k, self.v(x)))


class MovaCross(Projections):
    def forward(self, x, y):
        return self.o(self.attn(self.norm_q(self.q(x)), self.norm_k(self.k(y)), self.v(y)))


class MovaBlock(Layers):
    def __init__(self):
        super().__init__(MovaSelf(), MovaCross(), nn.LayerNorm)
        self.self_attn.attn, self.cross_attn.attn = Kernel(), Kernel()

    def forward(self, x, context, t_mod, freqs):
        rows = (self.modulation + t_mod).reshape(len(x), -1, 6, WIDTH).unbind(2)
        return self.layers(x, rows, (freqs,), (context,))


def unit_turns(*shape):
    return torch.exp(6j * torch.rand(shape, dtype=torch.float64))


def grid_inputs(*time, text=5):
    grids = torch.tensor([[2, 2, 3], [1, 3, 3]])
    place = {"seq_lens": grids.prod(1), "grid_sizes": grids, "freqs": unit_turns(8, HEAD // 2)}
    context = {"context": torch.randn(2, text, WIDTH), "context_lens": None}
    return {"x": torch.randn(2, 12, WIDTH), "e": torch.randn(2, *time, 6, WIDTH), **place, **context}


def original_21():
    return Block21(GridAttention(), TextAttention()), grid_inputs()


def original_21_image():
    return Block21(GridAttention(), TextAttention(-512)), grid_inputs(text=514)


def original_animate():
    return Block21(GridAttention(), TextAttention(257)), grid_inputs(text=260)


def original_vace():
    return Vace(), grid_inputs()


def original_22():
    return Block22(GridAttention(), TextAttention()), grid_inputs(12)


def mova():
    streams = {"x": torch.randn(2, 12, WIDTH), "context": torch.randn(2, 5, WIDTH)}
    return MovaBlock(), {**streams, "t_mod": torch.randn(2, 6, WIDTH), "freqs": unit_turns(12, 1, HEAD // 2)}


MODELS = [original_21, original_21_image, original_animate, original_vace, original_22, mova]
