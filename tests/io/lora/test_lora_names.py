"""The names that adapters have for layers, and which network gets which."""

import re

import pytest
import torch
from diffusers.loaders import lora_conversion_utils as converters
from safetensors.torch import load_file, save_file

import ditfuse
from ditfuse import DitfuseWarning, InputError
from support.families import FAMILIES, assert_parity, guided_request
from support.inside import dit_of
from support.loras import changes, lora_of, save_lora, saved
from support.single_files import copied, respelled, same_weights

WIDTH = 60


@pytest.fixture
def wan(opened):
    return opened("wan2.1-t2v")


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
        ("lora_unet__blocks_1_self_attn_k", "lora_down.weight", "lora_up.weight"),
        ("lycoris_blocks_1_attn1_to_k", "lora_down.weight", "lora_up.weight"),
        ("pipe.dit.blocks.1.self_attn.k", "lora_A.my-style.weight", "lora_B.my-style.weight"),
        ("module.peft_model.base_model.model.blocks.1.attn1.to_k", "lora_A", "lora_B"),
        ("_orig_mod.blocks.1._checkpoint_wrapped_module.attn1.to_k", "lora_A.weight", "lora_B.weight"),
        ("generator.model._fsdp_wrapped_module.blocks.1.self_attn.k", "lora_down", "lora_up"),
        ("lora_unet_blocks_1__orig_mod_self_attn_k", "lora_down.weight", "lora_up.weight"),
    ],
)
@pytest.mark.filterwarnings("error::ditfuse.DitfuseWarning")
def test_every_naming_changes_only_k(wan, tmp_path, layer, down, up):
    a, b, expected = torch.randn(2, WIDTH), torch.randn(WIDTH, 2), torch.zeros(3, WIDTH, WIDTH)
    expected[1] = 0.7 * 0.5 / 2 * b @ a
    found = changes(wan, {f"{layer}.{down}": a, f"{layer}.{up}": b, f"{layer}.alpha": 0.5}, tmp_path, lora_scale=0.7)
    torch.testing.assert_close(found, {"blocks.1.self_attention.qkv.weight": expected.flatten(0, 1)})


def test_plain_deltas(wan, tmp_path):
    places = {
        "blocks.0.self_attn.norm_k.diff": "blocks.0.self_attention.k_weight",
        "blocks.1.norm3.w_norm": "blocks.1.cross_norm.weight",
        "blocks.1.norm3.b_norm": "blocks.1.cross_norm.bias",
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


def test_flux_layers_that_its_authors_fuse_or_order_differently(opened, tmp_path):
    flux, a = opened("flux.1-dev"), torch.randn(2, 48)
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
        ({f"{Q}.lora_B.bias": torch.ones(WIDTH)}, {}, "not the other half"),
        ({**GOOD, f"{Q}.lokr_w1": torch.ones(2, 2)}, {}, "more than one adapter"),
        ({**GOOD, f"{Q}.lora_A.other.weight": torch.ones(2, WIDTH)}, {}, "more than one adapter"),
        ({**GOOD, f"{Q}.dora_scale": torch.ones(7, 1)}, {}, r"dora_scale in .* is \[7, 1\]"),
        ({**GOOD, f"{Q}.dora_scale": torch.full((WIDTH, 1), torch.inf)}, {}, "not finite"),
        ({**GOOD, f"{Q}.alpha": torch.ones(2)}, {}, "must be one number"),
        ({f"{Q}.lokr_w1": torch.ones(2, 2)}, {}, "not the other half"),
        ({f"{Q}.lokr_w1": torch.ones(7, 2), f"{Q}.lokr_w2": torch.ones(9, 30)}, {}, "does not divide"),
        ({f"{Q}.lokr_w1": torch.ones(2, 2), f"{Q}.lokr_w2": torch.ones(30, 31)}, {}, r"needs \[30, 30\]"),
        ({f"{Q}.hada_w1_a": torch.ones(WIDTH, 2), f"{Q}.hada_w1_b": torch.ones(2, WIDTH)}, {}, "not the other half"),
        ({f"{Q}.oft_blocks": torch.ones(2, 2)}, {}, "has OFT layers"),
        ({**GOOD, f"{Q}.lora_mid.weight": torch.ones(2, 2)}, {}, "has Tucker layers"),
        (lora_of("vace_blocks.0.self_attn.q", WIDTH, WIDTH)[0], {}, "nothing in .* matches a layer"),
        (lora_of("transformer_blocks.0.attn1.to_q", WIDTH, WIDTH)[0], {}, "nothing in .* matches a layer"),
        (lora_of(f"transformer_2.{Q}", WIDTH, WIDTH)[0], {}, "nothing in .* matches a layer"),
        (GOOD, {"lora_target": "transformer_2"}, "one of all, transformer, text_encoder$"),
        (GOOD, {"lora_target": "text_encoder"}, "matches a layer of text_encoder"),
        (GOOD, {"lora_scale": [1, 2]}, "2 values for 1 file"),
    ],
)
def test_a_refused_file_changes_nothing(wan, tmp_path, tensors, settings, message):
    wan.set_lora(first := saved(GOOD, tmp_path / "first.safetensors"))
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


@pytest.mark.filterwarnings("error::ditfuse.DitfuseWarning")
@pytest.mark.parametrize(
    ("name", "prefixes"),
    [
        (
            "wan2.2-t2v",
            {"transformer": "diffusion_model.transformer_1.", "transformer_2": "diffusion_model.transformer_2."},
        ),
        ("wan2.2-t2v", {"transformer": "high_noise_model.", "transformer_2": "low_noise_model."}),
        ("wan2.2-t2v", {"transformer": "pipe.dit.", "transformer_2": "pipe.dit2."}),
        ("wan2.2-t2v", {"transformer": "transformer_1."}),
        ("wan2.2-t2v", {"transformer_2": "transformer_2."}),
        ("mova", {"video_dit": "transformer.", "video_dit_2": "transformer_2."}),
        ("mova", {"video_dit_2": "video_dit_2.", "audio_dit": "audio_dit."}),
    ],
)
def test_a_prefix_names_the_expert(opened, tmp_path, name, prefixes):
    pipeline, tensors, expected = opened(name), {}, {}
    for network, prefix in prefixes.items():
        width = pipeline.weights[network].module.width
        own, change = lora_of(f"{prefix}blocks.0.self_attn.o", width, width)
        tensors |= own
        expected[network] = {"blocks.0.self_attention.out.weight": change}
    for spec in pipeline.family.components:
        if spec.is_dit:
            found = changes(pipeline, tensors, tmp_path, network=spec.name)
            torch.testing.assert_close(found, expected.get(spec.name, {}))


@pytest.mark.parametrize(("name", "channels"), [("wan2.1-i2v", 16), ("wan2.1-t2v", 36)])
@pytest.mark.parametrize("is_pair", [False, True])
def test_a_patch_embedding_for_other_inputs_is_left_out(opened, tmp_path, name, channels, is_pair):
    shape = channels, 1, 2, 2
    pair = {"lora_down.weight": torch.ones(2, *shape), "lora_up.weight": torch.ones(WIDTH, 2, 1, 1, 1)}
    misfits = {f"patch_embedding.{k}": t for k, t in (pair if is_pair else {"diff": torch.ones(WIDTH, *shape)}).items()}
    with pytest.warns(DitfuseWarning, match=f"another size, and are unused: {', '.join(misfits)}$"):
        found = changes(opened(name), {**GOOD, **misfits, "patch_embedding.diff_b": torch.ones(WIDTH)}, tmp_path)
    assert found.keys() == {"patch_embedding.bias", "blocks.0.self_attention.qkv.weight"}


def test_an_unknown_prefix_that_all_layers_share_is_dropped_with_a_note(wan, tmp_path):
    tensors, change = lora_of("trainer.student.diffusion_model.blocks.1.self_attn.o", WIDTH, WIDTH)
    with pytest.warns(DitfuseWarning, match=r"under trainer\.student\.\* in"):
        torch.testing.assert_close(changes(wan, tensors, tmp_path), {"blocks.1.self_attention.out.weight": change})


def assert_as_converted(pipeline, tensors, converter, tmp_path):
    """The file changes what diffusers' conversion of it does, whose names are checked against PEFT above."""
    converted = converter({key: torch.as_tensor(tensor).clone() for key, tensor in tensors.items()})
    torch.testing.assert_close(changes(pipeline, tensors, tmp_path), changes(pipeline, converted, tmp_path))


KOHYA = {"down": "lora_down.weight", "up": "lora_up.weight", "alpha": 0.5}


@pytest.mark.filterwarnings("error::ditfuse.DitfuseWarning")
def test_xlabs_names(opened, tmp_path):
    layers = {f"double_blocks.1.processor.qkv_lora{n}": (144, 48) for n in "12"}
    layers |= {f"double_blocks.0.processor.proj_lora{n}": (48, 48) for n in "12"}
    layers |= {"single_blocks.1.processor.qkv_lora": (144, 48), "single_blocks.0.processor.proj_lora": (48, 240)}
    tensors = {}
    for layer, shape in layers.items():
        tensors |= lora_of(layer, *shape, down="down.weight", up="up.weight")[0]
    assert_as_converted(opened("flux.1-dev"), tensors, converters._convert_xlabs_flux_lora_to_diffusers, tmp_path)


@pytest.mark.parametrize(
    ("name", "layer", "width", "weight", "rows"),
    [
        ("flux.1-dev", "transformer.transformer_blocks.0.attn.to_qkv", 48, "double_blocks.0.image.qkv.weight", 144),
        ("flux.2-klein", "transformer_blocks.0.attn.to_added_qkv", 48, "double_blocks.0.text.qkv.weight", 144),
        ("flux.1-dev", "diffusion_model.single_blocks.1.linear1_qkv", 48, "single_blocks.1.qkv_up.weight", 144),
        ("wan2.1-t2v", "blocks.1.attn2.to_kv", WIDTH, "blocks.1.cross_attention.contexts.0.kv.weight", 120),
        ("wan2.1-i2v", "blocks.1.attn2.to_added_kv", WIDTH, "blocks.1.cross_attention.contexts.1.kv.weight", 120),
    ],
)
def test_layers_that_were_fused_for_training(opened, tmp_path, name, layer, width, weight, rows):
    tensors, change = lora_of(layer, rows, width)
    found = changes(opened(name), tensors, tmp_path)
    assert list(found) == [weight] and not found[weight][rows:].any()
    torch.testing.assert_close(found[weight][:rows], change)


@pytest.mark.parametrize("split", ["to_q to_k to_v to_out_0", "to_k to_out_0"])
def test_fused_keys_give_way_to_split_ones_as_in_diffusers(opened, tmp_path, split):
    tensors = {}
    for layer in (
        "0_attention_qkv",
        "0_attention_out",
        "1_attention_qkv",
        *(f"0_attention_{s}" for s in split.split()),
    ):
        tensors |= lora_of(f"lora_unet_layers_{layer}", 144 if "qkv" in layer else 48, 48, **KOHYA)[0]
    with pytest.warns(DitfuseWarning, match="^6 tensor.* under other names") as notes:
        assert_as_converted(
            opened("z-image"), tensors, converters._convert_non_diffusers_z_image_lora_to_diffusers, tmp_path
        )
    assert set(re.findall(r"lora_unet_layers_(\w+)", str(notes[0].message))) == {"0_attention_qkv", "0_attention_out"}


@pytest.mark.parametrize(
    "other", ["lora_unet_double_blocks_0_img_attn_proj", "diffusion_model.transformer_blocks.0.attn.to_out.0"]
)
def test_a_layer_under_two_names_is_applied_once(opened, tmp_path, other):
    tensors = lora_of(other, 48, 48, **KOHYA)[0] | lora_of("transformer.transformer_blocks.0.attn.to_out.0", 48, 48)[0]
    with pytest.warns(DitfuseWarning, match=f"^3 tensor.* under other names.*{other}"):
        assert_as_converted(opened("flux.1-dev"), tensors, converters._convert_kohya_flux_lora_to_diffusers, tmp_path)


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
