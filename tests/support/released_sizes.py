"""Each family's networks at their released sizes, as configs over a tiny checkpoint and weights that are only names."""

import shutil
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ditfuse.io import key_map
from ditfuse.io.state_dict import StateDict
from ditfuse.io.stored import Stored
from ditfuse.runtime.component import ComponentSpec

from .checkpoints import UMT5_XXL, edit_json
from .real_configs import REAL

WAN_VAE = {"base_dim": 96, "num_res_blocks": 2}
WAN_22_VAE = {"base_dim": 160, "decoder_base_dim": 256, "num_res_blocks": 2}
IMAGE_VAE = {"block_out_channels": [128, 256, 512, 512], "norm_num_groups": 32, "layers_per_block": 2}
CLIP_H = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16}
CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
WAN = {"text_encoder": UMT5_XXL, "vae": WAN_VAE}
AUDIO_TOWER = {"dim": 1536, "num_heads": 12, "num_layers": 30, "ffn_dim": 8960, "in_dim": 128, "out_dim": 128}
VIDEO_TOWER = {"dim": 5120, "num_heads": 40, "num_layers": 40, "ffn_dim": 13824}


def _language(width, hidden, layers, heads, kv_heads, **more):
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers, "vocab_size": 151936}
    return {**sizes, "num_attention_heads": heads, "num_key_value_heads": kv_heads, "layer_types": None, **more}


def _dit(name):
    with torch.device("meta"):
        return dict(REAL[name].theirs(**REAL[name].sizes).config)


def _configs(name):
    """The tiny checkpoint to start from, and what changes in each of its folders."""
    mrope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    ti2v = {**WAN, "vae": WAN_22_VAE}
    text = {"text_dim": 4096, "freq_dim": 256}
    match name:
        case "wan-1.3b" | "wan-14b":
            return "wan2.1-t2v", {**WAN, "transformer": _dit(name)}
        case "wan2.1-i2v":
            return name, {**WAN, "transformer": _dit(name), "image_encoder": {**CLIP_H, "image_size": 224}}
        case "wan2.2-i2v":
            return name, {**WAN, "transformer": _dit(name), "transformer_2": _dit(name)}
        case "wan2.2-ti2v" | "longlive":
            return name, {**ti2v, "transformer": _dit("wan2.2-ti2v")}
        case "mova":
            bridge = {"visual_layers": 40, "audio_layers": 30, "visual_hidden_dim": 5120, "audio_hidden_dim": 1536}
            return name, {
                **dict.fromkeys(("video_dit", "video_dit_2"), VIDEO_TOWER | text),
                "audio_dit": AUDIO_TOWER | text,
                "dual_tower_bridge": {**bridge, "head_dim": 128},
                "audio_vae": {"latent_dim": 128, "decoder_dim": 2048},
                "video_vae": WAN_VAE,
                "text_encoder": UMT5_XXL,
            }
        case "qwen-image":
            encoder = {"text_config": _language(3584, 18944, 28, 28, 4, rope_parameters=mrope)}
            return name, {"transformer": _dit(name), "vae": WAN_VAE, "text_encoder": encoder}
        case "z-image":
            encoder = _language(2560, 9728, 36, 32, 8, head_dim=128)
            return name, {"transformer": _dit(name), "vae": IMAGE_VAE, "text_encoder": encoder}
        case "flux.1-dev":
            encoders = {"text_encoder": CLIP_L, "text_encoder_2": {**UMT5_XXL, "vocab_size": 32128}}
            return name, {"transformer": _dit(name), "vae": IMAGE_VAE, **encoders}
        case "flux.2-dev":
            encoder = {"text_config": _language(5120, 32768, 40, 32, 8, head_dim=128, model_type="mistral")}
            return name, {
                "transformer": _dit(name),
                "vae": {**IMAGE_VAE, "latent_channels": 32},
                "text_encoder": encoder,
            }
        case "ming":
            thinker = {
                "llm_config": {"rope_scaling": {"type": "video_rope"}, "num_experts": 16, "image_patch_token": 259}
            }
            connector = _language(1536, 8960, 28, 12, 2)
            others = {"mlp": {"diffusion_c_input_dim": 2560}, "connector": connector, "": thinker}
            return name, {"transformer": _dit("z-image"), "vae": IMAGE_VAE, **others}


def released_folder(name, tiny, folder):
    source, configs = _configs(name)
    shutil.copytree(tiny(source), folder, ignore=shutil.ignore_patterns("byt5"))
    for component, changes in configs.items():
        edit_json(folder / component / "config.json", **changes)
    for file in folder.glob("image_processor/*.json"):
        edit_json(file, size={"height": 224, "width": 224})
    return folder


def without_files(monkeypatch, kind="BF16"):
    """Every network finds its tensors, of this kind if they are a DiT's matrices, and reading them reads nothing."""

    def state_dict(spec, model):
        stored = {}
        for name, tensor in model.state_dict().items():
            for piece in key_map.pieces(model.load_spec.key_maps[0], name, len(tensor) if tensor.ndim else 1):
                shape = piece.rows, *tensor.shape[1:]
                own = kind if spec.is_dit and tensor.ndim == 2 else "BF16"
                size = torch.Size(shape).numel() * (1 if own.startswith("F8") else 2)
                stored[piece.key] = Stored(None, shape, own, nbytes=size)
        return StateDict(model, model.load_spec.key_maps, stored, spec.name)

    monkeypatch.setattr(ComponentSpec, "state_dict", state_dict)
    monkeypatch.setattr(Stored, "check_unchanged", lambda stored: None)


class LiveBytes(TorchDispatchMode):
    """Counts the bytes of the meta tensors alive at once. It cannot see a library's workspace, or fragmentation."""

    def __init__(self):
        super().__init__()
        self.alive = {}
        self.now = self.peak = 0

    def _forget(self, key):
        self.now -= self.alive.pop(key)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return False  # transformers asks whether it may leave a mask out.
        if op is torch.ops.aten.batch_norm_update_stats.default:  # It has no meta kernel.
            return torch.empty_like(args[1]), torch.empty_like(args[1])
        results = op(*args, **kwargs or {})
        inputs = {id(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        for storage in (t.untyped_storage() for t in tree_leaves(results) if isinstance(t, torch.Tensor) and t.is_meta):
            if id(storage) not in self.alive and id(storage) not in inputs:
                self.alive[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._forget, id(storage))
        self.peak = max(self.peak, self.now)
        return results
