"""Where a layer's alpha comes from."""

import copy
import json

import diffusers
import peft
import pytest
import torch
from safetensors.torch import save_file

from ditfuse import DitfuseWarning, InputError
from support.families import load_diffusers
from support.inside import dit_of
from support.loras import changes, lora_of, lycoris_of
from support.single_files import respelled

pytestmark = pytest.mark.filterwarnings("error::ditfuse.DitfuseWarning")
RANKS = 2, 8
FITTING = {"r": 2, "rank_pattern": {"blocks.1.attn1.to_out.0": 8}, "lora_alpha": 4}


def header(**fields):
    return {"lora_adapter_metadata": json.dumps({f"transformer.{key}": value for key, value in fields.items()})}


def assert_strengths(pipeline, tmp_path, expected, metadata=None, config=None, alphas=(None, None), **settings):
    """Of two layers, of ranks 2 and 8."""
    tensors, products = {}, {}
    for number, (rank, alpha, strength) in enumerate(zip(RANKS, alphas, expected, strict=True)):
        own, product = lora_of(f"transformer.blocks.{number}.attn1.to_out.0", 60, 60, rank, alpha=alpha)
        tensors |= own
        products[f"blocks.{number}.self_attention.out.weight"] = strength * product
    if config is not None:
        (tmp_path / "adapter_config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    torch.testing.assert_close(changes(pipeline, tensors, tmp_path, metadata, **settings), products)


@pytest.mark.parametrize(
    ("given", "strengths"),
    [
        ({}, (1, 1)),
        ({"alphas": (0.5, None)}, (0.25, 1)),
        ({"alphas": (0.5, None), "lora_alpha": 4}, (0.25, 0.5)),
        ({"alphas": (0.5, None), "metadata": {"alpha": "4"}, "config": FITTING}, (0.25, 1)),
        ({"metadata": {"lora_alpha": "4"}}, (2, 0.5)),
        ({"metadata": {"network_alpha": "4.0"}}, (2, 0.5)),
        ({"metadata": {"alpha": "4", "lora_alpha": "4"}}, (2, 0.5)),
        ({"metadata": {"ss_network_alpha": "4"}}, (1, 1)),  # It outlives conversions that fold the alpha in.
        ({"metadata": {"alpha": "4"}, "lora_alpha": 1}, (0.5, 0.125)),
        ({"metadata": header(lora_alpha=4, alpha_pattern={"blocks.1.attn1.to_out.0": 24})}, (2, 3)),
        ({"metadata": header(lora_alpha=4, alpha_pattern={"to_out.0": 24}), "lora_alpha": 2}, (1, 0.25)),
        ({"metadata": header(lora_alpha=2, use_rslora=True)}, (2**0.5, 2**-0.5)),
        ({"metadata": header(lora_alpha=2) | {"alpha": "16"}, "config": FITTING}, (1, 0.25)),
        ({"metadata": {"lora_adapter_metadata": '{"lora_alpha": 4}'}}, (2, 0.5)),
        ({"metadata": {"lora_adapter_metadata": "{}", "lora_alpha": "4"}}, (2, 0.5)),
        ({"config": {**FITTING, "peft_type": "LORA", "target_modules": ["to_out.0"]}}, (2, 0.5)),
        ({"config": FITTING}, (2, 0.5)),
        ({"config": {"lora_alpha": 4}}, (2, 0.5)),
        ({"config": {**FITTING, "alpha_pattern": {r"^blocks\.[1-9]\..*": 24}}}, (2, 3)),
        ({"config": {**FITTING, "alpha_pattern": {"to_out.0": 24}}, "lora_alpha": 2}, (1, 0.25)),
    ],
)
def test_strength_is_alpha_over_each_layers_own_rank(opened, tmp_path, given, strengths):
    assert_strengths(opened("wan2.1-t2v"), tmp_path, strengths, **given)


@pytest.mark.parametrize(
    ("given", "strengths", "message"),
    [
        ({"metadata": {"alpha": "high"}}, (1, 1), "is 'high', not a positive number"),
        ({"metadata": {"lora_alpha": "nan", "alpha": "4"}}, (2, 0.5), "not a positive number"),
        ({"metadata": {"lora_alpha": "4", "alpha": "16"}}, (2, 0.5), "two alphas; 4 is used"),
        ({"config": {"r": 16, "lora_alpha": 4}}, (1, 1), "is ignored, since its rank or alpha"),
        ({"config": FITTING, "metadata": {"alpha": "2"}}, (1, 0.25), "is ignored, since its rank or alpha"),
        ({"config": {**FITTING, "target_modules": ["q_proj"]}}, (1, 1), "its method or its layers"),
        ({"config": {**FITTING, "peft_type": "LOKR"}}, (1, 1), "its method or its layers"),
        ({"config": "{"}, (1, 1), "not valid JSON.* it is ignored"),
        ({"config": {**FITTING, "init_lora_weights": "pissa_niter_4"}}, (2, 0.5), "began with pissa"),
        ({"alphas": (1, 1), "lora_alpha": 4}, (0.5, 0.125), "--lora-alpha has no effect"),
    ],
)
def test_what_is_passed_over_gets_a_note(opened, tmp_path, given, strengths, message):
    with pytest.warns(DitfuseWarning, match=message):
        assert_strengths(opened("wan2.1-t2v"), tmp_path, strengths, **given)


def test_a_config_that_may_be_a_neighbours_gets_a_note(opened, tmp_path):
    (tmp_path / "adapter_model.bin").touch()
    with pytest.warns(DitfuseWarning, match="takes its alpha from"):
        assert_strengths(opened("wan2.1-t2v"), tmp_path, (2, 0.5), config=FITTING)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"lora_adapter_metadata": "[1]"}, "not a JSON object"),
        (header(lora_alpha="high"), "is not usable"),
        (header(lora_alpha=1, alpha_pattern={"(": 2}), "is not usable"),
        (header(lora_alpha=1, alpha_pattern=["to_q"]), "is not usable"),
        (header(lora_alpha=float("inf")), "not finite"),
    ],
)
def test_damaged_metadata_is_refused(opened, tmp_path, metadata, message):
    with pytest.raises(InputError, match=message):
        assert_strengths(opened("wan2.1-t2v"), tmp_path, (1, 1), metadata)


def test_the_flag_serves_lycoris_layers_that_have_a_rank(opened, tmp_path):
    tensors, expected = {}, {}
    for number, method in enumerate(("loha", "lokr")):
        own, result = lycoris_of(f"blocks.{number}.attn1.to_out.0", torch.zeros(60, 60), method, alpha=3)
        tensors |= {key: tensor for key, tensor in own.items() if not key.endswith("alpha")}
        expected[f"blocks.{number}.self_attention.out.weight"] = result
    torch.testing.assert_close(changes(opened("wan2.1-t2v"), tensors, tmp_path, lora_alpha=3), expected)


@pytest.mark.filterwarnings("ignore:The following alpha_pattern")
def test_patterns_mean_what_they_do_in_peft_however_it_is_saved(tiny, opened, tmp_path):
    patterns = {r"^blocks\.0\.attn2\.to_[qv]": 1, "attn2.to_q": 16, "ttn1.to_q": 99, "^to_v": 99, r"net\.\d\.proj": 2}
    config = peft.LoraConfig(
        r=4,
        lora_alpha=6,
        target_modules=["to_q", "to_v", "proj"],
        init_lora_weights=False,
        alpha_pattern=dict(sorted(patterns.items())),  # Both libraries save them sorted.
        rank_pattern={"to_v": 2},
    )
    dit = load_diffusers(tiny("wan2.1-t2v")).transformer
    adapted = peft.get_peft_model(copy.deepcopy(dit), copy.deepcopy(config))
    for name in ("peft", "renamed"):
        adapted.save_pretrained(tmp_path / name)
    (tmp_path / "renamed/adapter_model.safetensors").rename(tmp_path / "renamed/my-style.safetensors")
    dit.add_adapter(config)
    dit.load_state_dict(adapted.base_model.model.state_dict())
    dit.save_lora_adapter(tmp_path / "model")
    layers = peft.get_peft_model_state_dict(dit)
    diffusers.WanPipeline.save_lora_weights(
        tmp_path / "pipeline", layers, transformer_lora_adapter_metadata=config.to_dict()
    )
    expected, wan = adapted.merge_and_unload().state_dict(), opened("wan2.1-t2v")
    for name in ("peft", "renamed", "model", "pipeline"):
        wan.set_lora(tmp_path / name)
        torch.testing.assert_close(respelled(dit_of(wan).load(), spelling=0), expected)


def test_the_second_expert_takes_the_firsts_fields_if_it_has_none(opened, tmp_path):
    wan = opened("wan2.2-t2v")
    tensors, product = lora_of("transformer_2.blocks.0.attn1.to_out.0", 60, 60, 2)
    before = wan.weights["transformer_2"].load().blocks[0].self_attention.out.weight.clone()
    save_file(tensors, tmp_path / "second.safetensors", header(lora_alpha=6))
    wan.set_lora(tmp_path / "second.safetensors")
    after = wan.weights["transformer_2"].load().blocks[0].self_attention.out.weight
    torch.testing.assert_close(after - before, 3 * product)


def test_each_network_has_its_own_fields(opened, tmp_path):
    wan, tensors, expected = opened("wan2.2-t2v"), {}, {}
    layers = {
        "transformer": ("blocks.0.attn1.to_out.0", "blocks.0.self_attention.out.weight", 1),
        "transformer_2": ("blocks.0.attn1.to_out.0", "blocks.0.self_attention.out.weight", 6),
        "text_encoder": (
            "encoder.block.0.layer.0.SelfAttention.q",
            "encoder.block.0.layer.0.SelfAttention.q.weight",
            3,
        ),
    }
    for network, (layer, weight, alpha) in layers.items():
        own, product = lora_of(f"{network}.{layer}", *wan.weights[network].module.get_parameter(weight).shape)
        tensors |= own
        expected[network] = {weight: alpha / 2 * product}
    fields = json.dumps({f"{network}.lora_alpha": alpha for network, (*_, alpha) in layers.items()})
    found = {name: changes(wan, tensors, tmp_path, {"lora_adapter_metadata": fields}, name) for name in layers}
    torch.testing.assert_close(found, expected)
