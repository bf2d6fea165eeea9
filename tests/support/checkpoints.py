"""Random Wan checkpoints, saved by diffusers in the released layout."""

import json
import string

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

TINY_DIT = {
    "num_attention_heads": 3,
    "attention_head_dim": 20,
    "ffn_dim": 72,
    "num_layers": 2,
    "text_dim": 24,
    "freq_dim": 32,
}
WAN_1_3B = {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960, "num_layers": 30}
WAN_14B = {"num_attention_heads": 40, "attention_head_dim": 128, "ffn_dim": 13824, "num_layers": 40}
UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
SMALL = {"height": 48, "width": 80, "num_frames": 9, "num_inference_steps": 3}


def randomized(module):
    """Every parameter, since default norms of one and biases of zero would hide a mix-up."""
    for name, parameter in module.named_parameters():
        if name.endswith("gamma") or ("norm" in name and name.endswith("weight") and parameter.ndim == 1):
            parameter.data.normal_(1, 0.3)
        else:
            parameter.data.normal_(0, 0.2 if parameter.ndim == 1 else parameter[0].numel() ** -0.5)
    return module.eval()


def letter_tokenizer():
    pieces = ["▁", *string.ascii_letters, *string.punctuation, *"é猫"]
    return T5Tokenizer(vocab=[("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((p, -1.0) for p in pieces)], extra_ids=0)


def wan_parts(dit=TINY_DIT, scheduler=None, vae=None):
    tokenizer, transformer = letter_tokenizer(), WanTransformer3DModel(**dit)
    sizes = {"d_model": transformer.config.text_dim, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    text_encoder = UMT5EncoderModel(UMT5Config(vocab_size=len(tokenizer), **sizes))
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    return {
        "vae": randomized(AutoencoderKLWan(base_dim=4, num_res_blocks=1, **vae or {})),
        "tokenizer": tokenizer,
        "text_encoder": randomized(text_encoder),
        "scheduler": scheduler or UniPCMultistepScheduler(**flow),
        "transformer": randomized(transformer),
    }


def save_wan(folder, dit=TINY_DIT, scheduler=None, **save_options):
    torch.manual_seed(0)
    WanPipeline(**wan_parts(dit, scheduler)).save_pretrained(folder, **save_options)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
