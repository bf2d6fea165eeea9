"""Adapters' layers for text encoders, and the prompts that were encoded with or without them."""

import peft
import pytest
import torch

import ditfuse
from ditfuse import DitfuseWarning, InputError
from ditfuse.options import EngineOptions, parse_options
from ditfuse.pipelines import open_pipeline
from support.families import FAMILIES, VIDEO, assert_parity, load_diffusers
from support.inside import encode, place_encoders
from support.loras import changes, linear_layers, lora_of, save_every_method, saved

pytestmark = pytest.mark.filterwarnings("error::ditfuse.DitfuseWarning")
QUICK = {**VIDEO, "num_frames": 1, "num_inference_steps": 1, "guidance_scale": 1}
KOHYA = {"down": "lora_down.weight", "up": "lora_up.weight"}
CLIP = "encoder.layers.1.self_attn.q_proj"
T5 = "encoder.block.1.layer.1.DenseReluDense.wi_0"
LLM = "layers.1.mlp.up_proj"
OUT = "blocks.0.attn1.to_out.0"


def flat(name):
    return name.replace(".", "_")


def text_lora(pipeline, prefix="text_encoder.", layer=T5, network="text_encoder"):
    return lora_of(prefix + layer, *pipeline.weights[network].module.get_submodule(layer).weight.shape)


@pytest.mark.parametrize(
    ("name", "key", "network", "layer"),
    [
        ("flux.1-dev", f"lora_te1_text_model_{flat(CLIP)}", "text_encoder", CLIP),
        ("flux.1-dev", f"lora_te_text_model_{flat(CLIP)}", "text_encoder", CLIP),
        ("flux.1-dev", f"text_encoder.text_model.{CLIP}", "text_encoder", CLIP),
        ("flux.1-dev", f"text_encoder.{CLIP}", "text_encoder", CLIP),
        ("flux.1-dev", "text_encoder.text_model.encoder.layers.1.self_attn.to_q_lora", "text_encoder", CLIP),
        ("flux.1-dev", f"text_encoders.clip_l.transformer.text_model.{CLIP}", "text_encoder", CLIP),
        ("flux.1-dev", f"lora_te2_{flat(T5)}", "text_encoder_2", T5),
        ("flux.1-dev", f"lora_te3_{flat(T5)}", "text_encoder_2", T5),
        ("flux.1-dev", f"text_encoder_2.base_model.model.{T5}", "text_encoder_2", T5),
        ("flux.1-dev", f"text_encoders.t5xxl.transformer.{T5}", "text_encoder_2", T5),
        ("wan2.1-t2v", f"lora_te_{flat(T5)}", "text_encoder", T5),
        ("wan2.1-t2v", f"text_encoders.umt5xxl.transformer.{T5}", "text_encoder", T5),
        ("qwen-image", f"lora_te_model_language_model_{flat(LLM)}", "text_encoder", LLM),
        ("qwen-image", f"text_encoders.qwen25_7b.transformer.model.{LLM}", "text_encoder", LLM),
        ("z-image", f"lora_te_{flat(LLM)}", "text_encoder", LLM),
        ("z-image", f"text_encoders.transformer.model.{LLM}", "text_encoder", LLM),
        ("flux.2-dev", f"text_encoder.language_model.model.{LLM}", "text_encoder", LLM),
    ],
)
def test_every_naming_finds_its_layer(opened, tmp_path, name, key, network, layer):
    pipeline = opened(name)
    shape = pipeline.weights[network].module.get_submodule(layer).weight.shape
    tensors, product = lora_of(key, *shape, alpha=0.5, **KOHYA)
    found = changes(pipeline, tensors, tmp_path, network=network, lora_scale=0.7)
    torch.testing.assert_close(found, {f"{layer}.weight": 0.7 * 0.25 * product})


def test_a_kohya_file_with_clip_layers_gives_diffusers_picture(tiny, tmp_path):
    folder, tensors = (
        tiny("flux.1-dev"),
        lora_of("lora_unet_double_blocks_0_img_attn_proj", 48, 48, alpha=1.0, **KOHYA)[0],
    )
    for name, weight in linear_layers(load_diffusers(folder).text_encoder).items():
        key = "lora_te1_text_model_" + flat(name.removeprefix("text_model."))
        tensors |= lora_of(key, *weight.shape, alpha=3.0, **KOHYA)[0]
    file = saved(tensors, tmp_path / "lora.safetensors")

    def adapt(pipeline):
        pipeline.load_lora_weights(tmp_path, weight_name=file.name)
        assert pipeline.get_list_adapters().keys() == {"transformer", "text_encoder"}

    assert_parity(folder, "cat", {"lora_path": file}, adapt, **FAMILIES["flux.1-dev"].request, guidance_scale=1.0)


@pytest.mark.parametrize("name", ["wan2.1-t2v", "qwen-image"])
def test_a_dora_that_peft_saved_for_the_encoder_alone(tiny, tmp_path, name):
    config = peft.LoraConfig(r=2, lora_alpha=5, use_dora=True, init_lora_weights=False)
    config.target_modules = r"(?!.*visual).*\.(q|wo|q_proj|down_proj)"

    def adapt(pipeline):
        adapted = peft.get_peft_model(pipeline.text_encoder, config)
        for key, parameter in adapted.named_parameters():
            parameter.data *= 1.3 if "magnitude" in key else 1
        adapted.save_pretrained(tmp_path, save_embedding_layers=False)
        adapted.merge_and_unload()

    engine = {"lora_path": tmp_path, "lora_target": "text_encoder"}
    assert_parity(tiny(name), "cat", engine, adapt, **FAMILIES[name].request, guidance_scale=1.0)


def test_a_target_confines_a_file_to_one_network(opened, tmp_path):
    wan = opened("wan2.1-t2v")
    (text, text_change), (dit, dit_change) = text_lora(wan), lora_of(OUT, 60, 60)
    with pytest.warns(DitfuseWarning, match="2 tensor.* no layer of transformer, and are unused: text_encoder"):
        assert not changes(wan, text | dit, tmp_path, network="text_encoder", lora_target="transformer")
    weights = {"transformer": "blocks.0.self_attention.out.weight", "text_encoder": f"{T5}.weight"}
    before = [wan.weights[network].load().get_parameter(name).clone() for network, name in weights.items()]
    wan.set_lora([tmp_path / "lora.safetensors"] * 2, [0.5, 2], list(weights))
    after = [wan.weights[network].load().get_parameter(name) for network, name in weights.items()]
    torch.testing.assert_close(after, [before[0] + 0.5 * dit_change, before[1] + 2 * text_change])


def test_a_file_for_another_model_with_the_same_encoder_is_refused(opened, tmp_path):
    flux = opened("flux.1-dev")
    tensors = text_lora(flux, layer=CLIP)[0] | lora_of("lora_unet_mid_block_attentions_0_proj_in", 8, 8)[0]
    with pytest.raises(InputError, match="matches a layer of this model's transformer"):
        changes(flux, tensors, tmp_path)


def test_layers_of_another_encoder_are_left_out_with_a_note(opened, tmp_path):
    tensors = lora_of(OUT, 60, 60)[0] | lora_of(f"text_encoder.{T5}", 7, 7)[0]
    with pytest.warns(DitfuseWarning, match="2 tensor.* another size"):
        assert not changes(opened("wan2.1-t2v"), tensors, tmp_path, network="text_encoder")


def test_a_vocabulary_that_stays_in_its_file_is_adapted_too(tiny, opened, tmp_path, monkeypatch):
    wan = opened("wan2.1-t2v")
    table = wan.weights["text_encoder"].load().shared.weight.clone()
    tensors, change = lora_of("text_encoders.umt5xxl.transformer.shared", *table.shape)
    plain = encode(wan, "cat")
    wan.set_lora(file := saved(tensors, tmp_path / "lora.safetensors"))
    torch.testing.assert_close(wan.weights["text_encoder"].load().shared.weight, table + change)
    expected = encode(wan, "cat")
    place_encoders(monkeypatch, "layerwise")
    streamed = ditfuse.load(tiny("wan2.1-t2v"), dit_precision="fp32", device="cpu", lora_path=file)
    assert torch.equal(encode(streamed, "cat"), expected) and not torch.equal(expected, plain)


def test_a_quantised_encoder_is_adapted_before_it_is_rounded(tiny, opened, tmp_path):
    wan, file = opened("wan2.1-t2v"), save_every_method(tiny("wan2.1-t2v"), tmp_path / "lora.safetensors")
    plain = encode(wan, "cat")
    wan.set_lora(file)
    exact = encode(wan, "cat")
    rounded = ditfuse.load(tiny("wan2.1-t2v"), dit_precision="fp32", text_encoder_quantization="int8", lora_path=file)
    assert 0 < (encode(rounded, "cat") - exact).norm() < 0.1 * (plain - exact).norm()


def test_prompts_are_encoded_again_only_when_an_encoder_changes(tiny, tmp_path, monkeypatch):
    wan, encoded = ditfuse.load(tiny("wan2.1-t2v"), device="cpu"), []
    real = wan.family.encode
    monkeypatch.setattr(wan.family, "encode", lambda *arguments: encoded.append(1) or real(*arguments))
    dit, text = saved(lora_of(OUT, 60, 60)[0], tmp_path / "dit.safetensors"), tmp_path / "text.safetensors"
    saved(text_lora(wan)[0], text)

    def encodes(*choice):
        encoded.clear()
        wan.set_lora(*choice)
        wan.generate("cat", **QUICK)
        return bool(encoded)

    assert encodes(None) and not encodes(dit)
    assert encodes(text) and not encodes([text, dit]) and encodes(text, 0.5)
    assert not encodes(None) and not encodes(text, 0) and not encodes(text)
    saved(text_lora(wan)[0], text)
    assert encodes(text)


def test_only_a_file_with_text_layers_opens_an_encoder(tiny, opened, tmp_path):
    files = {"transformer": lora_of(OUT, 60, 60)[0], "text_encoder": text_lora(opened("wan2.1-t2v"))[0]}
    for network, tensors in files.items():
        pipeline = open_pipeline(tiny("wan2.1-t2v"), parse_options(EngineOptions(), {}))
        pipeline.set_lora(saved(tensors, tmp_path / "lora.safetensors"))
        assert [component.spec.name for component in pipeline.weights] == [network]


def test_requests_that_interleave_each_encode_with_their_own(tiny, opened, tmp_path):
    wan = opened("wan2.1-t2v")
    files = [None, *(saved(text_lora(wan)[0], tmp_path / f"{name}.safetensors") for name in "ab")]
    alone = [
        ditfuse.load(tiny("wan2.1-t2v"), dit_precision="fp32", device="cpu", lora_path=file).generate("owl", **QUICK)
        for file in files
    ]
    assert len({output.latents.numpy().tobytes() for output in alone}) == 3
    streams = [wan.set_lora(file) or wan.stream("owl", **QUICK) for file in files]
    for stream, expected in zip(streams, alone, strict=True):
        assert torch.equal(next(stream).latents, expected.latents)


def test_after_set_lora_in_on_step_the_next_output_is_encoded_with_it(opened, tmp_path):
    wan = opened("wan2.1-t2v")
    file = saved(text_lora(wan)[0], tmp_path / "lora.safetensors")
    outputs = wan.generate_many(["cat", "dog"], on_step=lambda *_: wan.set_lora(file), **QUICK)
    assert torch.equal(outputs[1].latents, wan.generate("dog", **QUICK).latents)
