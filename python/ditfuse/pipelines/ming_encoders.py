"""The networks that turn prompts into Ming's conditions: thinker, connector, and ByT5 with its mapper."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from .. import ops
from ..errors import InputError
from ..io.checkpoint import Part
from ..io.tensors import read_headers
from ..models.loading import LoadSpec, key_maps
from ..models.ming_thinker import QUERIES, Thinker, ThinkerConfig
from ..runtime.component import ComponentSpec
from ..runtime.family import Family
from ..runtime.weights import WeightStore
from . import encoders
from .ming_text import MingTokens, glyph_ids

# Prompts share a pass of the thinker up to this many tokens, about a hundred short prompts, to bound its activations.
TOKENS_A_PASS = 32768
_SETTINGS = {"img_gen_scales": [16], "dit_type": "zimage", "use_identity_mlp": True, "text_encoder_norm": True}


class Projections(nn.Module):
    """The mlp folder: the learnt queries, and the ways into the connector and out of it."""

    load_spec = LoadSpec(key_maps({"queries": ["query_tokens_dict.16x16"]}))

    def __init__(self, config: dict[str, Any], thinker_width: int, connector_width: int) -> None:
        super().__init__()
        for key in sorted({*config, *_SETTINGS} - {"diffusion_c_input_dim"}):
            if key not in _SETTINGS:
                raise ValueError(f"it sets {key}, which is not supported")
            if config.get(key) != _SETTINGS[key]:
                raise ValueError(f"{key} is {config.get(key)}, and only {_SETTINGS[key]} is supported")
        self.queries = nn.Parameter(torch.empty(QUERIES, thinker_width))
        self.proj_in = nn.Linear(thinker_width, connector_width)
        self.proj_out = nn.Linear(connector_width, config["diffusion_c_input_dim"])


def build_connector(config: dict[str, Any]) -> nn.Module:
    if config.get("model_type") != "qwen2":
        raise ValueError(f"its model_type is {config.get('model_type')}, and not qwen2")
    model = transformers.Qwen2Model(transformers.Qwen2Config.from_dict(config))
    model.embed_tokens = None
    model.load_spec = LoadSpec(unused=r"(^|\.)(embed_tokens|lm_head)\.")
    return model


def build_byt5(config: dict[str, Any]) -> Any:
    stack = encoders.t5_encoder({**config, "model_type": "t5"}).encoder
    stack.load_spec = LoadSpec(fp32_in_fp16=encoders.T5_WIDE)
    return stack


class GlyphMapper(nn.Module):
    """More T5 blocks, then a projection to the condition's width."""

    load_spec = LoadSpec(
        key_maps({"stack.block": ["blocks"], "stack.final_layer_norm": ["layer_norm"]}), fp32_in_fp16=encoders.T5_WIDE
    )

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.stack = build_byt5(config)
        self.stack.embed_tokens = None
        self.channel_mapper = nn.Linear(self.stack.config.d_model, config["sdxl_channels"])
        self.final_layer_norm = nn.RMSNorm(config["sdxl_channels"])

    def forward(self, x: Tensor) -> Tensor:
        x = self.channel_mapper(self.stack(inputs_embeds=x).last_hidden_state)
        return ops.norm_modulate(x.float(), weight=self.final_layer_norm.weight, eps=1e-6, rms=True)


class Encoders:
    """It declares them in `family`. They take turns on the device."""

    def __init__(self, family: Family, config: ThinkerConfig) -> None:
        self._device = family.device
        self.connector = family.add("connector", "text_encoder", build_connector)
        widths = config.hidden_size, self.connector.model.config.hidden_size
        self.projections = family.add("mlp", "text_encoder", lambda values: Projections(values, *widths))
        taken = family.dit.model.config.cap_feat_dim
        family.require_fit(text=(taken, self.projections.model.proj_out.out_features))
        self.thinker = family.add("thinker", "text_encoder", lambda _: Thinker(config), family.checkpoint.part(""))
        self.byt5: ComponentSpec | None = None
        family.checkpoint.download("byt5/byt5.json")
        if (family.checkpoint.folder / "byt5").is_dir():
            self._add_glyph_path(family)
            family.require_fit(glyph=(taken, self.mapper.model.channel_mapper.out_features))

    def _add_glyph_path(self, family: Family) -> None:
        checkpoint = family.checkpoint
        settings = checkpoint.config("byt5", "byt5.json")
        try:
            inner = settings["byt5_config"]["byt5_ckpt_path"]
            self._glyph_rows = int(settings["byt5_max_length"])
            sizes = {key: settings["byt5_mapper_config"][key] for key in ("num_layers", "sdxl_channels")}
            folder = PurePosixPath("byt5", inner).as_posix()
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{checkpoint.folder}/byt5/byt5.json lacks a setting, or has a bad one: {error}") from None
        names = [f"byt5/{name}/{name}.pt" for name in ("byt5_model", "byt5_mapper")]
        checkpoint.download(f"{folder}/config.json", *names)
        config = checkpoint.config(folder)
        encoder, mapper = (checkpoint.folder / name for name in names)
        # Markers for fonts and colours have grown the vocabulary past what the config says.
        if table := read_headers([encoder]).get("embed_tokens.weight"):
            config["vocab_size"] = table.shape[0]
        self.byt5 = family.add("byt5", "text_encoder", build_byt5, _pickled(encoder, config))
        self.mapper = family.add("byt5_mapper", "text_encoder", GlyphMapper, _pickled(mapper, {**config, **sizes}))

    def glyph_ids(self, text: str) -> tuple[int, ...]:
        return tuple(glyph_ids(text, self._glyph_rows)) if text and self.byt5 else ()

    def conditions(self, weights: WeightStore, prompts: Sequence[MingTokens]) -> list[Tensor]:
        """Each prompt's fp32 rows, on the CPU: the queries', then any glyphs'."""
        batches = _passes([prompt.ids for prompt in prompts])
        rows = [row for batch in batches for row in self._connect(weights, self._think(weights, batch))]
        pairs = zip(rows, (prompt.glyph_ids for prompt in prompts), strict=True)
        return [torch.cat((x, self._encode_glyphs(weights, ids))) if ids else x for x, ids in pairs]

    def _think(self, weights: WeightStore, batch: list[tuple[int, ...]]) -> list[Tensor]:
        thinker, projections = weights.use(self.thinker, self.projections)
        ids = [torch.tensor(prompt, device=self._device) for prompt in batch]
        states = thinker(ids, projections.queries, weights.context_for(self.thinker))
        return [projections.proj_in(x[None].to(self.projections.dtype)) for x in states]

    def _connect(self, weights: WeightStore, states: list[Tensor]) -> list[Tensor]:
        connector, projections = weights.use(self.connector, self.projections)
        rope = connector.rotary_emb(states[0], torch.arange(QUERIES, device=self._device)[None])
        # Attention is causal unless it is given a mask.
        mask = torch.zeros(1, 1, QUERIES, QUERIES, dtype=self.connector.dtype, device=self._device)
        for layer in connector.layers:  # Outermost, so that a streamed layer is read once for all the prompts.
            states = [layer(x, attention_mask=mask, position_embeddings=rope) for x in states]
        outputs = (projections.proj_out(connector.norm(x))[0] for x in states)
        return [nn.functional.normalize(x.float(), dim=-1).cpu() for x in outputs]

    def _encode_glyphs(self, weights: WeightStore, ids: tuple[int, ...]) -> Tensor:
        """The authors mask their padding and then zero its rows, so it need not be computed."""
        assert self.byt5 is not None
        byt5, mapper = weights.use(self.byt5, self.mapper)
        rows = mapper(byt5(input_ids=torch.tensor([ids], device=self._device)).last_hidden_state)[0].cpu()
        return nn.functional.pad(rows, (0, 0, 0, self._glyph_rows - len(rows)))


def _pickled(file: Path, config: dict[str, Any]) -> Part:
    return Part(str(file), config, lambda: [file])


def _passes(prompts: list[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
    first = tokens = 0
    for number, ids in enumerate(prompts):
        if tokens and tokens + len(ids) + QUERIES > TOKENS_A_PASS:
            yield prompts[first:number]
            first = number
            tokens = 0
        tokens += len(ids) + QUERIES
    if tokens:
        yield prompts[first:]
