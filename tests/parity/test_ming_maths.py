"""Ming against its formulas, written out plainly over the checkpoint's own tensors."""

import itertools
import json
import math
import re

import diffusers
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.nn.functional import linear, normalize, pad, rms_norm, silu

import ditfuse
from ditfuse import DitfuseWarning
from ditfuse.pipelines.ming_text import TEMPLATE, glyph_ids, glyph_text
from support.checkpoints import edit_json
from support.inside import dit_of, encode
from support.ming import REQUEST, THINKER, save_ming

PROMPT = "门上写着“福”"


@pytest.fixture(scope="module")
def ming(tmp_path_factory):
    return save_ming(tmp_path_factory.mktemp("ming"))


def thought(folder, queries):
    """In float64, with every expert run on every token."""
    stored = {k: t.double() for file in folder.glob("*.safetensors") for k, t in load_file(file).items()}
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEMPLATE.format(PROMPT) + "<image>").ids
    n, scope = len(ids), "model.model."

    def weight(name):
        return stored[f"{scope}{name}.weight"]

    def rms(x, name):
        return rms_norm(x, x.shape[-1:], weight(name), 1e-6)

    def glu(u, name):
        return (silu(u @ weight(f"{name}.gate_proj").T) * (u @ weight(f"{name}.up_proj").T)) @ weight(
            f"{name}.down_proj"
        ).T

    def rotated(x):
        t, w = torch.tensor([(i, i) for i in range(n)] + [(n, n + j - 127) for j in range(256)]).double().T
        angles = torch.stack([(w if i % 2 and i < 24 else t) * 100 ** (-i / 32) for i in range(32)], 1)
        pairs = torch.complex(x[..., :32], x[..., 32:64]) * (1j * angles).exp()
        return torch.cat((pairs.real, pairs.imag, x[..., 64:]), -1)

    def shares(u, router):
        scores = (weight(router) @ u).sigmoid().tolist()
        rank = [s + b for s, b in zip(scores, stored[f"{scope}{router}.expert_bias"].tolist(), strict=True)]
        groups = sorted(range(4), key=lambda g: sum(sorted(rank[3 * g : 3 * g + 3])[1:]))[2:]
        chosen = sorted((e for e in range(12) if e // 3 in groups), key=rank.__getitem__)[-3:]
        return [2.5 * scores[e] / sum(scores[c] for c in chosen) * (e in chosen) for e in range(12)]

    x = torch.cat((weight("word_embeddings")[ids], queries))
    for layer in range(THINKER["num_hidden_layers"]):
        scope = f"model.model.layers.{layer}."
        heads = (rms(x, "input_layernorm") @ weight("attention.query_key_value").T).view(-1, 8, 72).transpose(0, 1)
        q, k = rotated(rms(heads[:4], "attention.q_norm")), rotated(rms(heads[4:6], "attention.k_norm"))
        logits = q @ k[[0, 0, 1, 1]].mT / 72**0.5 + torch.full((len(x), len(x)), -math.inf).triu(1)
        x = x + (logits.softmax(-1) @ heads[[6, 6, 7, 7]]).transpose(0, 1).flatten(1) @ weight("attention.dense").T
        u = rms(x, "post_attention_layernorm")
        if layer == 0:
            x = x + glu(u, "mlp")
        else:
            mix = torch.tensor([shares(row, "mlp.gate" if i < n else "mlp.image_gate") for i, row in enumerate(u)])
            x = x + glu(u, "mlp.shared_experts") + sum(mix[:, [e]] * glu(u, f"mlp.experts.{e}") for e in range(12))
    scope = "model.model."
    return rms(x[n:], "norm").float()


def drawn(folder):
    """With the padding in place, and masked."""
    config = json.loads((folder / "google__byt5-smal/config.json").read_text()) | {"vocab_size": 391}
    ids = torch.tensor([[*(byte + 3 for byte in 'Text "福". '.encode()), 1]])
    ids = pad(ids, (0, 256 - ids.shape[1]))
    encoder, stack = (
        transformers.T5EncoderModel(transformers.T5Config.from_dict(config | {"num_layers": n})).encoder.eval()
        for n in (1, 2)
    )
    encoder.load_state_dict(torch.load(folder / "byt5_model/byt5_model.pt", weights_only=True))
    mapper = torch.load(folder / "byt5_mapper/byt5_mapper.pt", weights_only=True)
    stack.block.load_state_dict({k.removeprefix("blocks."): t for k, t in mapper.items() if k.startswith("blocks.")})
    stack.final_layer_norm.weight.copy_(mapper["layer_norm.weight"])
    x = stack(inputs_embeds=encoder(ids, ids > 0).last_hidden_state, attention_mask=ids > 0).last_hidden_state
    x = linear(x, mapper["channel_mapper.weight"], mapper["channel_mapper.bias"])
    return (rms_norm(x, x.shape[-1:], mapper["final_layer_norm.weight"], 1e-6) * (ids > 0)[..., None])[0]


@torch.no_grad()
def test_the_condition(ming):
    mlp = load_file(ming / "mlp/model.safetensors")
    x = linear(thought(ming, mlp["query_tokens_dict.16x16"]), mlp["proj_in.weight"], mlp["proj_in.bias"])
    connector = transformers.Qwen2ForCausalLM.from_pretrained(ming / "connector", attn_implementation="eager").model
    x = connector(inputs_embeds=x[None], attention_mask=torch.zeros(1, 1, 256, 256)).last_hidden_state[0]
    expected = torch.cat((normalize(linear(x, mlp["proj_out.weight"], mlp["proj_out.bias"])), drawn(ming / "byt5")))
    ours = encode(ditfuse.load(ming, dit_precision="fp32", device="cpu"), PROMPT)
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=0)
    # In bf16 a few tokens choose other experts, so the typical row is judged. The queries' rows have length 1.
    errors = encode(ditfuse.load(ming, device="cpu"), PROMPT) - expected
    assert errors[:256].norm(dim=1).median() < 0.03 and errors[256:].abs().max() < 0.1


@torch.no_grad()
@pytest.mark.parametrize(("steps", "guidance", "dynamic"), [(4, 2.5, False), (1, 1, False), (3, 0.5, True)])
def test_sampling(ming, steps, guidance, dynamic):
    edit_json(ming / "scheduler/scheduler_config.json", use_dynamic_shifting=dynamic)
    pipeline, calls = ditfuse.load(ming, dit_precision="fp32", device="cpu"), []
    dit_of(pipeline).module.register_forward_hook(lambda _, inputs, __: calls.append(inputs[2]))
    output = pipeline.generate(PROMPT, **REQUEST | {"num_inference_steps": steps}, guidance_scale=guidance, seed=5)

    dit = diffusers.ZImageTransformer2DModel.from_pretrained(ming / "transformer")
    caption, shift = 1000 * normalize(encode(pipeline, PROMPT)), math.exp(0.5 + 0.65 * -241 / 3840) if dynamic else 3
    sigmas = [shift * u / (1 + (shift - 1) * u) for u in np.linspace(1, 0, steps)] + [0]
    z = torch.randn(1, 16, 6, 10, generator=torch.Generator().manual_seed(5))
    for sigma, following in itertools.pairwise(sigmas):
        p, n = (
            dit([z[0, :, None]], torch.tensor([1.0 - sigma]).float(), [c])[0][0][:, 0] for c in (caption, 0 * caption)
        )
        z = z + (sigma - following) * (p + guidance * (p - n) if guidance > 1 else p)
    torch.testing.assert_close(output.latents, z, atol=1e-4, rtol=0)
    torch.testing.assert_close(calls[0][0], caption)
    assert len(calls) == max(steps - 1, 1) * (1 + (guidance > 1)), "the step of no length is skipped"
    assert output.frames.shape == (1, 48, 80, 3)


@pytest.mark.parametrize(
    ("prompt", "chosen"),
    [
        ("a plain wall", None),
        ('"first", then "second"', "second"),
        ('“甲” beside \u2018b\u2019 and "c"', "甲"),
        (f"'{'x' * 19}'", "x" * 19),
        (f"'{'x' * 20}' and 'y'", None),
        ("'天地玄黄宇宙x'", "天地玄黄宇宙x"),
        ("'天地玄黄宇宙xy'", None),
        ("'odd' one's", None),
        ('DELETE "this"', None),
        ('"this" is to delete', "this"),
        ('erase "a", add "b"', "b"),
        ('"full" and ""', None),
    ],
)
def test_which_text_is_drawn(prompt, chosen):
    assert glyph_text(prompt) == (f'Text "{chosen}". ' if chosen else "")


@given(st.text('"\u2018\u2019“”ab\n', max_size=12))
def test_spans_are_the_shortest_within_a_line(prompt):
    spans = [span for pattern in ('"(.*?)"', "\u2018(.*?)\u2019", "“(.*?)”") for span in re.findall(pattern, prompt)]
    assert glyph_text(prompt) == (f'Text "{spans[-1]}". ' if spans and spans[-1] else "")


def test_quoted_text_is_cut_only_with_a_warning():
    assert glyph_ids("a" * 255, 256) == [100] * 255 + [1]
    with pytest.warns(DitfuseWarning, match="256 bytes; .* only the first 255"):
        assert glyph_ids("a" * 256, 256) == [100] * 255 + [1]
