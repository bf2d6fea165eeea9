"""A random Ming checkpoint in the released layout, under the released names."""

import json

import diffusers
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from .checkpoints import randomized
from .families import picture_vae

SPECIAL = ["<|role_end|>", "<role>", "</role>", "<imagePatch>", "<image>", "</image>"]
THINKER = {
    "hidden_size": 14,
    "num_hidden_layers": 3,
    "vocab_size": 264,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 72,
    "partial_rotary_factor": 0.9,
    "first_k_dense_replace": 1,
    "intermediate_size": 20,
    "num_experts": 12,
    "num_shared_experts": 1,
    "moe_intermediate_size": 6,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "rope_theta": 100,
    "rope_scaling": {"type": "video_rope"},
    "max_position_embeddings": 1024,
    "image_patch_token": 259,
}
CONDITION_WIDTH = 16  # As the tiny Z-Image has, so that its LoRAs fit.
REQUEST = {"height": 48, "width": 80, "num_inference_steps": 3}


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def thinker_shards(config):
    """Each layer's names and shapes, then the others', with some of those that text to image has no use for."""
    width, size, experts = config["hidden_size"], config["head_dim"], config["num_experts"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]

    def glu(name, hidden):
        shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
        return {f"{name}.{part}_proj.weight": shape for part, shape in shapes.items()}

    for layer in range(config["num_hidden_layers"]):
        shapes = {
            "input_layernorm.weight": (width,),
            "post_attention_layernorm.weight": (width,),
            "attention.query_key_value.weight": ((heads + 2 * kv_heads) * size, width),
            "attention.q_norm.weight": (size,),
            "attention.k_norm.weight": (size,),
            "attention.dense.weight": (width, heads * size),
        }
        if layer < config["first_k_dense_replace"]:
            shapes |= glu("mlp", config["intermediate_size"])
        else:
            for name in ("shared_experts", *(f"experts.{number}" for number in range(experts))):
                shapes |= glu(f"mlp.{name}", config["moe_intermediate_size"])
            for name in ("gate", "image_gate", "audio_gate"):
                shapes |= {f"mlp.{name}.weight": (experts, width), f"mlp.{name}.expert_bias": (experts,)}
        yield {f"model.model.layers.{layer}.{name}": shape for name, shape in shapes.items()}
    table = config["vocab_size"], width
    unused = dict.fromkeys(("vision.norm.weight", "audio.conv1.bias", "linear_proj.0.bias"), (2,))
    used = {"model.model.word_embeddings.weight": table, "model.model.norm.weight": (width,)}
    yield {**used, **unused, "linear_proj_audio.0.bias": (2,), "model.lm_head.weight": table}


def write_random(shapes, path):
    def values(name, shape):
        spread = 1.0 if "embeddings" in name else 0.2 if len(shape) == 1 else shape[1] ** -0.5
        return torch.empty(shape).normal_(float("norm" in name), spread).bfloat16()

    save_file({name: values(name, shape) for name, shape in shapes.items()}, path)


def save_tokenizer(folder):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))


def save_connector(folder, thinker_width):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen2Config(vocab_size=4, num_hidden_layers=2, **sizes)
    randomized(transformers.Qwen2ForCausalLM(config)).save_pretrained(folder / "connector")
    settings = {"img_gen_scales": [16], "dit_type": "zimage", "use_identity_mlp": True, "text_encoder_norm": True}
    write_json(folder / "mlp/config.json", {**settings, "diffusion_c_input_dim": CONDITION_WIDTH})
    layers = {"proj_in": torch.nn.Linear(thinker_width, 8), "proj_out": torch.nn.Linear(8, CONDITION_WIDTH)}
    tensors = randomized(torch.nn.ModuleDict(layers)).state_dict()
    save_file({**tensors, "query_tokens_dict.16x16": torch.randn(256, thinker_width)}, folder / "mlp/model.safetensors")


def save_byt5(folder):
    sizes = {"d_model": 6, "d_kv": 4, "d_ff": 8, "num_heads": 2, "feed_forward_proj": "gated-gelu"}
    write_json(
        folder / "google__byt5-smal/config.json", {"model_type": "t5", "vocab_size": 384, "num_layers": 1, **sizes}
    )
    settings = {"byt5_max_length": 256, "byt5_config": {"byt5_ckpt_path": "google__byt5-smal"}}
    mapper_sizes = {"num_layers": 2, "sdxl_channels": CONDITION_WIDTH}
    write_json(folder / "byt5.json", {**settings, "byt5_mapper_config": mapper_sizes})
    encoder, stack = (
        randomized(transformers.T5EncoderModel(transformers.T5Config(vocab_size=391, num_layers=n, **sizes))).encoder
        for n in (1, 2)
    )
    ends = {
        "channel_mapper": torch.nn.Linear(6, CONDITION_WIDTH),
        "final_layer_norm": torch.nn.RMSNorm(CONDITION_WIDTH),
    }
    mapper = randomized(torch.nn.ModuleDict({"blocks": stack.block, "layer_norm": stack.final_layer_norm, **ends}))
    for name, module in (("byt5_model", encoder), ("byt5_mapper", mapper)):
        (folder / name).mkdir()
        torch.save(module.state_dict(), folder / name / f"{name}.pt")


def save_ming(folder, write_shard=write_random, **thinker):
    """`thinker` overrides its sizes."""
    torch.manual_seed(0)
    config, weight_map = {**THINKER, **thinker}, {}
    write_json(folder / "config.json", {"llm_config": config})
    for number, shapes in enumerate(thinker_shards(config), 1):
        name = f"model-{number:05}-of-{config['num_hidden_layers'] + 1:05}.safetensors"
        write_shard(shapes, folder / name)
        weight_map |= dict.fromkeys(shapes, name)
    write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})
    save_tokenizer(folder)
    save_connector(folder, config["hidden_size"])
    save_byt5(folder / "byt5")
    sizes = {"dim": 48, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3, "axes_dims": [4, 6, 6]}
    dit = diffusers.ZImageTransformer2DModel(**sizes, cap_feat_dim=CONDITION_WIDTH)
    randomized(dit).save_pretrained(folder / "transformer")
    picture_vae(latent_channels=16).save_pretrained(folder / "vae")
    diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0).save_pretrained(folder / "scheduler")
    return folder
