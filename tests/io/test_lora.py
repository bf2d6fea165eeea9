import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import ditfuse
from ditfuse import DitfuseWarning, InputError
from support.families import FAMILIES, assert_parity, guided_request, load_diffusers
from support.inside import dit_of
from support.loras import save_lora
from support.single_files import copied, respelled, same_weights

WIDTH = 60


@pytest.fixture
def wan(tiny):
    return ditfuse.load(tiny("wan2.1-t2v"), dit_precision="fp32")


def changes(pipeline, tensors, tmp_path, metadata=None, **settings):
    """What the file adds to each weight that it touches."""
    save_file({key: torch.as_tensor(t).clone() for key, t in tensors.items()}, tmp_path / "lora.safetensors", metadata)
    before = copied(dit_of(pipeline).load())
    pipeline.set_lora(tmp_path / "lora.safetensors", **settings)
    after = copied(dit_of(pipeline).load())
    pipeline.remove_lora()
    same_weights(dit_of(pipeline).load(), before)
    return {name: after[name] - before[name] for name in before if not torch.equal(after[name], before[name])}


@pytest.mark.parametrize("name", ["wan2.1-t2v", "qwen-image", "z-image", "flux.1-dev", "flux.2-klein"])
def test_two_loras_against_diffusers_and_peft(tiny, tmp_path, name):
    files, scales = [save_lora(tiny(name), tmp_path / f"{n}.safetensors") for n in ("a", "bb")], [0.3, -0.2]

    def adapt(pipeline):
        for file in files:
            pipeline.transformer.load_lora_adapter(load_file(file), adapter_name=file.stem)
        pipeline.transformer.set_adapters([file.stem for file in files], scales)

    options = {**FAMILIES[name].request, "guidance_scale": 0.0 if name == "z-image" else 1.0}
    output, _ = assert_parity(tiny(name), "cat", {"lora_path": files, "lora_scale": scales}, adapt, **options)
    assert [(lora["path"], lora["scale"]) for lora in output.settings["loras"]] == [
        *zip(map(str, files), scales, strict=True)
    ]


@pytest.mark.parametrize(
    ("layer", "down", "up"),
    [
        ("transformer.blocks.1.attn1.to_k", "lora_A.weight", "lora_B.weight"),
        ("base_model.model.blocks.1.self_attn.k", "lora_A.default.weight", "lora_B.default.weight"),
        ("diffusion_model.blocks.1.self_attn.k", "lora_down.weight", "lora_up.weight"),
        ("diffusion_model.blocks.1.attn1.to_k", "lora_A.weight", "lora_B.weight"),
        ("lora_unet_blocks_1_self_attn_k", "lora_down.weight", "lora_up.weight"),
        ("lora_transformer_blocks_1_attn1_to_k", "lora_down.weight", "lora_up.weight"),
        ("blocks.1.attn1.to_k", "lora.down.weight", "lora.up.weight"),
    ],
)
def test_every_naming_changes_only_k(wan, tmp_path, layer, down, up):
    a, b, expected = torch.randn(2, WIDTH), torch.randn(WIDTH, 2), torch.zeros(3, WIDTH, WIDTH)
    expected[1] = 0.7 * 0.5 / 2 * b @ a
    found = changes(wan, {f"{layer}.{down}": a, f"{layer}.{up}": b, f"{layer}.alpha": 0.5}, tmp_path, lora_scale=0.7)
    torch.testing.assert_close(found, {"blocks.1.self_attention.qkv.weight": expected.flatten(0, 1)})


@pytest.mark.parametrize(
    ("alphas", "metadata", "settings", "factors"),
    [
        ({}, None, {}, (1, 1)),
        ({0: 0.5}, None, {}, (0.25, 1)),
        ({0: 0.5}, None, {"lora_alpha": 4}, (0.25, 0.5)),
        ({}, {"lora_alpha": 4, "alpha_pattern": {"blocks.1.attn1.to_out.0": 24}}, {}, (2, 3)),
        ({}, {"lora_alpha": 2, "use_rslora": True}, {}, (2**0.5, 2**-0.5)),
    ],
)
def test_scale_is_alpha_over_each_layers_own_rank(wan, tmp_path, alphas, metadata, settings, factors):
    tensors, expected = {f"transformer.blocks.{i}.attn1.to_out.0.alpha": a for i, a in alphas.items()}, {}
    for i, (rank, factor) in enumerate(zip((2, 8), factors, strict=True)):
        a, b, layer = torch.randn(rank, WIDTH), torch.randn(WIDTH, rank), f"transformer.blocks.{i}.attn1.to_out.0"
        tensors |= {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}
        expected[f"blocks.{i}.self_attention.out.weight"] = factor * b @ a
    header = metadata and {"lora_adapter_metadata": json.dumps({f"transformer.{k}": v for k, v in metadata.items()})}
    torch.testing.assert_close(changes(wan, tensors, tmp_path, header, **settings), expected)


def test_a_folder_that_peft_saved(tiny, wan, tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_v", "proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(load_diffusers(tiny("wan2.1-t2v")).transformer, config)
    adapted.save_pretrained(tmp_path)
    wan.set_lora(tmp_path)
    torch.testing.assert_close(respelled(dit_of(wan).load(), spelling=0), adapted.merge_and_unload().state_dict())


def test_plain_deltas(wan, tmp_path):
    places = {
        "blocks.0.self_attn.norm_k.diff": "blocks.0.self_attention.k_weight",
        "blocks.0.norm3.diff": "blocks.0.cross_norm.weight",
        "blocks.0.cross_attn.q.diff_b": "blocks.0.cross_attention.q.bias",
        "blocks.0.diff_m": "blocks.0.modulation",
        "blocks.1.modulation.diff": "blocks.1.modulation",
        "head.diff_m": "head_modulation",
        "head.head.diff": "proj_out.weight",
        "patch_embedding.diff": "patch_embedding.weight",
    }
    deltas = {name: torch.randn_like(dit_of(wan).load().get_parameter(name)) for name in places.values()}
    found = changes(
        wan, {f"diffusion_model.{key}": deltas[name] for key, name in places.items()}, tmp_path, lora_scale=2
    )
    torch.testing.assert_close(found, {name: 2 * delta for name, delta in deltas.items()})


def test_flux_layers_that_its_authors_fuse_or_order_differently(tiny, tmp_path):
    flux, a = ditfuse.load(tiny("flux.1-dev"), dit_precision="fp32"), torch.randn(2, 48)
    ups = {"single_blocks_1_linear1": torch.randn(336, 2), "final_layer_adaLN_modulation_1": torch.randn(96, 2)}
    tensors = {f"lora_unet_{n}.lora_{s}.weight": t for n, b in ups.items() for s, t in (("down", a), ("up", b))}
    fused, (shift, scale) = ups["single_blocks_1_linear1"] @ a, (ups["final_layer_adaLN_modulation_1"] @ a).chunk(2)
    expected = {"single_blocks.1.qkv_up.weight": fused, "head_modulation.weight": torch.cat((scale, shift))}
    torch.testing.assert_close(changes(flux, tensors, tmp_path), expected)


@pytest.mark.parametrize("name", ["qwen-image", "flux.1-dev"])
def test_kohya_names_whose_layers_start_like_a_prefix(tiny, tmp_path, name):
    pipeline = ditfuse.load(tiny(name))
    for prefix in ("lora_unet_", "lora_transformer_"):
        layer = prefix + "transformer_blocks_0_attn_to_add_out"
        tensors = {f"{layer}.lora_down.weight": torch.randn(2, 48), f"{layer}.lora_up.weight": torch.randn(48, 2)}
        assert list(changes(pipeline, tensors, tmp_path)) == ["double_blocks.0.text.out.weight"]


Q = "blocks.0.self_attn.q"
GOOD = {f"{Q}.lora_A.weight": torch.ones(2, WIDTH), f"{Q}.lora_B.weight": torch.ones(WIDTH, 2)}


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"double_blocks.0.img_attn.qkv.lora_A.weight": torch.ones(2, 2)}, {}, "nothing in .* matches a layer"),
        ({**GOOD, f"{Q}.lora_A.weight": torch.ones(2, 99)}, {}, r"is \[2, 99\], and this model needs \[2, 60\]"),
        ({**GOOD, f"{Q}.lora_B.weight": torch.ones(WIDTH, 3)}, {}, "made for another model"),
        ({**GOOD, f"{Q}.lora_B.weight": torch.full((WIDTH, 2), torch.nan)}, {}, "not finite"),
        ({f"{Q}.lora_B.weight": torch.ones(WIDTH, 2)}, {}, "not the other half"),
        ({**GOOD, f"{Q}.lokr_w1": torch.ones(2, 2)}, {}, "is a LoKr adapter"),
        ({**GOOD, f"{Q}.dora_scale": torch.ones(WIDTH)}, {}, "is a DoRA adapter"),
        (GOOD, {"lora_target": "transformer_2"}, "one of all, transformer$"),
        (GOOD, {"lora_scale": [1, 2]}, "2 values for 1 file"),
    ],
)
def test_a_refused_file_changes_nothing(tiny, wan, tmp_path, tensors, settings, message):
    wan.set_lora(first := save_lora(tiny("wan2.1-t2v"), tmp_path / "first.safetensors"))
    before = copied(dit_of(wan).load())
    with pytest.raises(InputError, match=message):
        changes(wan, tensors, tmp_path, **settings)
    same_weights(dit_of(wan).load(), before)
    assert [lora.path for lora in wan.loras] == [str(first)]


def test_unused_keys_are_listed(wan, tmp_path):
    with pytest.warns(DitfuseWarning, match="1 tensor.* unused: lora_te1_text_model.lora_up.weight"):
        assert changes(wan, {**GOOD, "lora_te1_text_model.lora_up.weight": torch.ones(1)}, tmp_path)


def test_each_expert_takes_its_own(tiny, tmp_path):
    folder, options = tiny("wan2.2-t2v"), guided_request("wan2.2-t2v")
    high, low = (save_lora(folder, tmp_path / f"{name}.safetensors") for name in ("high", "low"))

    def adapt(pipeline):
        pipeline.transformer.load_lora_adapter(load_file(high))
        pipeline.transformer_2.load_lora_adapter(load_file(low))

    engine = {"lora_path": [high, low], "lora_target": ["transformer", "transformer_2"]}
    expected, _ = assert_parity(folder, "cat", engine, adapt, **options)
    second = {key.replace("transformer.", "transformer_2."): t for key, t in load_file(low).items()}
    save_file(load_file(high) | second, both := tmp_path / "both.safetensors")
    output = ditfuse.load(folder, dit_precision="fp32", lora_path=both).generate("cat", seed=7, **options)
    assert torch.equal(output.latents, expected.latents)


def test_on_quantised_weights(tiny, wan, tmp_path):
    folder, options, stored = tiny("wan2.1-t2v"), guided_request("wan2.1-t2v"), respelled(dit_of(wan).load())
    stored = {key: t.to(torch.float8_e4m3fn) if t.ndim == 2 else t for key, t in stored.items()}
    save_file(stored, tmp_path / "fp8.safetensors")
    save_file({key: t.float() for key, t in stored.items()}, tmp_path / "wide.safetensors")
    packed, wide = (ditfuse.load(folder, transformer_path=tmp_path / f"{n}.safetensors") for n in ("fp8", "wide"))
    plain, lora = packed.generate("cat", **options).latents, save_lora(folder, tmp_path / "lora.safetensors")
    adapted = [p.set_lora(lora) or p.generate("cat", **options).latents for p in (packed, wide)]
    packed.remove_lora()
    assert torch.equal(*adapted) and not torch.equal(adapted[0], plain)
    assert torch.equal(packed.generate("cat", **options).latents, plain)
