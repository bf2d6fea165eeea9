"""Ming's thinker: a mixture-of-experts language model that reads a prompt and learnt queries in one causal pass.

A released layer has 6 GiB, so it is not one block: its attention, its routers and each of its experts are. A block is
called once for a whole batch, but multiplies each prompt by itself. Rounding that depended on the batch would flip
close choices of experts, and so change the picture.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from .context import Context
from .layers import Rope, grid_positions, rope_table, swiglu_
from .loading import LoadSpec, key_maps, read_config

QUERIES = 256
# Of a head's channels, these turn. Among their first 24 pairs, the odd ones follow the column and not the time.
ROTATED = 64
SPATIAL_PAIRS = 24


@dataclass(frozen=True)
class ThinkerConfig:
    hidden_size: int = 4096
    num_hidden_layers: int = 32
    vocab_size: int = 157184
    num_attention_heads: int = 32
    num_key_value_heads: int = 4
    head_dim: int | None = None
    first_k_dense_replace: int = 1
    intermediate_size: int = 9216
    num_experts: int = 256
    num_shared_experts: int = 1
    moe_intermediate_size: int = 1024
    n_group: int = 8
    topk_group: int = 4
    num_experts_per_tok: int = 8
    routed_scaling_factor: float = 2.5
    rope_theta: float = 2.4e6
    partial_rotary_factor: float = 0.5
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 32768
    image_patch_token: int = 157157

    @staticmethod
    def read(values: Mapping[str, Any]) -> "ThinkerConfig":
        fixed = {"hidden_act": "silu", "router_type": "MultiRouter", "use_bias": False, "use_qkv_bias": False}
        rope = {"rope_scaling": (values.get("rope_scaling") or {}).get("type")}
        config = read_config(ThinkerConfig, {**values, **rope}, **fixed, rope_scaling="video_rope")
        if int(config.head_size * config.partial_rotary_factor) != ROTATED:
            raise ValueError(f"partial_rotary_factor must turn {ROTATED} of a head's {config.head_size} channels")
        group, extra = divmod(config.num_experts, config.n_group)
        kept = config.topk_group * group
        if extra or group < 2 or not 0 < config.num_experts_per_tok <= kept <= config.num_experts:
            raise ValueError("num_experts, n_group, topk_group and num_experts_per_tok do not fit together")
        return config

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def _weight(*shape: int) -> nn.Parameter:
    """Not nn.Linear, since making and initialising 16,000 of those is slow even with no values."""
    return nn.Parameter(torch.empty(shape))


class Glu(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up = _weight(2 * hidden, width)
        self.down = _weight(width, hidden)

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [ops.linear(swiglu_(ops.linear(x, self.up)[None])[0], self.down) for x in inputs]


class CausalAttention(nn.Module):
    def __init__(self, config: ThinkerConfig) -> None:
        super().__init__()
        width = config.hidden_size
        size = config.head_size
        self.eps = config.rms_norm_eps
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.qkv = _weight(sum(self.heads) * size, width)
        self.out = _weight(width, self.heads[0] * size)
        self.q_weight = _weight(size)
        self.k_weight = _weight(size)
        self.before = _weight(width)
        self.after = _weight(width)

    def forward(self, states: Sequence[Tensor], ropes: Sequence[Rope]) -> list[Tensor]:
        """Adds to each state, and returns what the layer's second half reads."""
        return [self._attend(x[None], rope)[0] for x, rope in zip(states, ropes, strict=True)]

    def _attend(self, x: Tensor, rope: Rope) -> Tensor:
        y = ops.norm_modulate(x, weight=self.before, eps=self.eps, rms=True).to(self.qkv.dtype)
        q, k, v = ops.linear(y, self.qkv).unflatten(-1, (sum(self.heads), -1)).split(self.heads, 2)
        ops.qk_norm_rope(q, k, self.q_weight, self.k_weight, *rope, eps=self.eps, interleaved=False, out=(q, k))
        y = ops.linear(ops.attention(q, k, v, causal=True).flatten(2), self.out)
        return ops.residual_norm_modulate(x, y, weight=self.after, eps=self.eps, rms=True, out=(y, x))[0]


class Route(NamedTuple):
    """Each [tokens, experts per token]."""

    experts: Tensor
    weights: Tensor

    def by_expert(self) -> dict[int, tuple[Tensor, Tensor]]:
        """For each expert that was chosen, its tokens and their weights."""
        experts, order = self.experts.flatten().sort(stable=True)
        chosen, counts = (part.tolist() for part in experts.cpu().unique_consecutive(return_counts=True))
        tokens = order // self.experts.shape[1]
        weights = self.weights.flatten()[order, None]
        return dict(zip(chosen, zip(tokens.split(counts), weights.split(counts), strict=True), strict=True))


class Routers(nn.Module):
    """One for the text and one for the queries, over the same experts."""

    def __init__(self, config: ThinkerConfig) -> None:
        super().__init__()
        self.config = config
        self.text_gate, self.image_gate = (_weight(config.num_experts, config.hidden_size) for _ in range(2))
        self.text_bias, self.image_bias = (_weight(config.num_experts) for _ in range(2))

    def forward(self, inputs: Sequence[Tensor]) -> list[Route]:
        routes = []
        for x in inputs:
            text = self._route(x[:-QUERIES], self.text_gate, self.text_bias)
            image = self._route(x[-QUERIES:], self.image_gate, self.image_bias)
            routes.append(Route(*map(torch.cat, zip(text, image, strict=True))))
        return routes

    def _route(self, x: Tensor, gate: Tensor, bias: Tensor) -> Route:
        config = self.config
        scores = ops.linear(x.float(), gate).sigmoid()
        # The bias decides who is chosen, but not how much they count.
        ranks = (scores + bias).unflatten(-1, (config.n_group, -1))
        groups = ranks.topk(2).values.sum(-1)
        excluded = torch.full_like(groups, -torch.inf).scatter_(1, groups.topk(config.topk_group).indices, 0)
        experts = (ranks + excluded[..., None]).flatten(1).topk(config.num_experts_per_tok).indices
        weights = scores.gather(1, experts)
        return Route(experts, weights * (config.routed_scaling_factor / (weights.sum(-1, keepdim=True) + 1e-20)))


class DenseLayer(nn.Module):
    def __init__(self, config: ThinkerConfig) -> None:
        super().__init__()
        self.attention = nn.ModuleList([CausalAttention(config)])
        self.dense = nn.ModuleList([Glu(config.hidden_size, config.intermediate_size)])

    def forward(self, states: Sequence[Tensor], ropes: Sequence[Rope], following: nn.Module, ctx: Context) -> None:
        for x, y in zip(states, self.dense[0](self.attention[0](states, ropes)), strict=True):
            x += y


class ExpertLayer(nn.Module):
    def __init__(self, config: ThinkerConfig) -> None:
        super().__init__()
        width = config.hidden_size
        hidden = config.moe_intermediate_size
        self.attention = nn.ModuleList([CausalAttention(config)])
        self.routers = nn.ModuleList([Routers(config)])
        self.shared = nn.ModuleList([Glu(width, hidden * config.num_shared_experts)])
        self.experts = nn.ModuleList(Glu(width, hidden) for _ in range(config.num_experts))

    def forward(self, states: Sequence[Tensor], ropes: Sequence[Rope], following: nn.Module, ctx: Context) -> None:
        inputs = self.attention[0](states, ropes)
        shares = [route.by_expert() for route in self.routers[0](inputs)]
        chosen = sorted(set().union(*shares))
        ctx.prefetch([self.shared[0], *(self.experts[number] for number in chosen), following])
        for x, y in zip(states, self.shared[0](inputs), strict=True):
            x += y
        for number in chosen:
            jobs = [
                (x, u, *share[number]) for x, u, share in zip(states, inputs, shares, strict=True) if number in share
            ]
            outputs = self.experts[number]([u[tokens] for _, u, tokens, _ in jobs])
            for (x, _, tokens, weights), y in zip(jobs, outputs, strict=True):
                x.index_add_(0, tokens, y * weights)


def positions(length: int) -> tuple[list[int], list[int]]:
    """The times, which are also the rows, and the columns of `length` tokens and of the queries: a centred strip."""
    first = length - (QUERIES - 1) // 2
    return [*range(length), *[length] * QUERIES], [*range(length), *range(first, first + QUERIES)]


_NAMES = {
    "attention.0.before": ("input_layernorm.weight",),
    "attention.0.after": ("post_attention_layernorm.weight",),
    "attention.0.qkv": ("attention.query_key_value.weight",),
    "attention.0.out": ("attention.dense.weight",),
    "attention.0.q_weight": ("attention.q_norm.weight",),
    "attention.0.k_weight": ("attention.k_norm.weight",),
    "routers.0.text_gate": ("mlp.gate.weight",),
    "routers.0.text_bias": ("mlp.gate.expert_bias",),
    "routers.0.image_gate": ("mlp.image_gate.weight",),
    "routers.0.image_bias": ("mlp.image_gate.expert_bias",),
    "dense.0": ("mlp",),
    "shared.0": ("mlp.shared_experts",),
    "experts": ("mlp.experts",),
    "up": ("gate_proj.weight up_proj.weight",),
    "down": ("down_proj.weight",),
}


class Thinker(nn.Module):
    load_spec = LoadSpec(
        key_maps(_NAMES),
        unused=r"^(vision|audio|linear_proj|linear_proj_audio|model\.lm_head)\.|\.audio_gate\.",
        fp32=r"\.routers\.",
    )

    def __init__(self, config: ThinkerConfig) -> None:
        super().__init__()
        self.config = config
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        # Not a list, whose members would be the blocks.
        self.layers = nn.ModuleDict()
        for number in range(config.num_hidden_layers):
            self.layers[str(number)] = (DenseLayer if number < config.first_k_dense_replace else ExpertLayer)(config)
        self.norm = nn.RMSNorm(config.hidden_size)

    def rope(self, length: int, device: torch.device) -> Rope:
        times, columns = (grid_positions(axis) for axis in positions(length))
        cos, sin = rope_table(times, [ROTATED], device, self.config.rope_theta)
        by_column = rope_table(columns, [ROTATED], device, self.config.rope_theta)
        for table, other in zip((cos, sin), by_column, strict=True):
            table[:, 1:SPATIAL_PAIRS:2] = other[:, 1:SPATIAL_PAIRS:2]
        return cos, sin

    @torch.no_grad()
    def forward(self, prompts: Sequence[Tensor], queries: Tensor, ctx: Context) -> list[Tensor]:
        """What becomes of `queries` [256, C] after each prompt's ids, the last of which opens the image.

        The token that closes the image is left out, since nothing before it can see it.
        """
        states = [torch.cat((self.word_embeddings(ids).float(), queries.float())) for ids in prompts]
        ropes = [self.rope(len(ids), queries.device) for ids in prompts]
        layers: list[Any] = list(self.layers.values())
        # What follows the last layer is the next pass.
        for layer, following in zip(layers, layers[1:] + layers[:1], strict=True):
            layer(states, ropes, following.attention[0], ctx)
        weight = self.norm.weight
        eps = self.config.rms_norm_eps
        return [ops.norm_modulate(x[None, -QUERIES:], weight=weight, eps=eps, rms=True)[0] for x in states]
