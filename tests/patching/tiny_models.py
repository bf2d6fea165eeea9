"""A tiny random model of each kind that `patch` knows, with inputs that reach its special cases."""

import contextlib
import sys

import diffusers
import pytest
import torch
import wan_stand_ins
from torch.utils._pytree import tree_leaves, tree_map_only

from ditfuse.patching._instance import fused_forward
from support.checkpoints import randomized

WAN = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 40, "num_layers": 2, "text_dim": 16}
WAN |= {"freq_dim": 16, "in_channels": 4, "out_channels": 4, "rope_max_seq_len": 16}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "joint_attention_dim": 12, "in_channels": 8}
randn = torch.randn
# Timesteps here stay exact in bf16 when a model multiplies them by 1,000. Their rounding would drown every other.


def wan_inputs(channels=4, text=5):
    latents, states = randn(2, channels, 2, 4, 6), randn(2, text, 16)
    return {"hidden_states": latents, "timestep": torch.tensor([700, 30]), "encoder_hidden_states": states}


def wan():
    return diffusers.WanTransformer3DModel(**WAN), wan_inputs()


def wan_image():
    model = diffusers.WanTransformer3DModel(**WAN, image_dim=8, added_kv_proj_dim=24)
    return model, {**wan_inputs(text=512), "encoder_hidden_states_image": randn(2, 3, 8)}


def wan_per_token():
    model = diffusers.WanTransformer3DModel(**WAN, cross_attn_norm=False)
    return model, {**wan_inputs(), "timestep": torch.randint(1000, (2, 12))}


def wan_vace():
    model = diffusers.WanVACETransformer3DModel(**WAN, vace_layers=[0, 1], vace_in_channels=6)
    return model, {**wan_inputs(), "control_hidden_states": randn(2, 6, 2, 4, 6)}


def wan_animate():
    sizes = {"in_channels": 12, "latent_channels": 4, "image_dim": 8, "added_kv_proj_dim": 24}
    face = {"motion_encoder_channel_sizes": {"4": 8, "8": 8}, "motion_encoder_size": 8, "motion_style_dim": 8}
    face |= {"motion_dim": 4, "motion_encoder_dim": 8, "face_encoder_hidden_dim": 8, "face_encoder_num_heads": 2}
    model = diffusers.WanAnimateTransformer3DModel(**WAN | sizes, **face, inject_face_latents_blocks=2)
    videos = {"pose_hidden_states": randn(2, 4, 1, 4, 6), "face_pixel_values": randn(2, 3, 1, 8, 8)}
    return model, {**wan_inputs(12, text=512), **videos, "encoder_hidden_states_image": randn(2, 3, 8)}


def wan_animate_2():
    from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache

    sizes = {"dim": 24, "ffn_dim": 40, "freq_dim": 16, "text_dim": 16, "text_len": 5, "in_dim": 8, "out_dim": 4}
    model = diffusers.WanAnimate2Transformer3DModel(**sizes, num_heads=2, num_layers=2, refer_stride=2)
    cache = {"kv_cache": WanAnimate2KVCache(2), "kv_cache_mode": "extract", "seq_len": 12}
    images = {"condition_latents": randn(2, 4, 2, 4, 6), "encoder_hidden_states_image": randn(2, 3, 1280)}
    return model, {**wan_inputs(), **cache, **images, "offset_grid_sizes": torch.tensor([[2, 2, 3]])}


def flux_inputs(axes):
    streams = {"hidden_states": randn(2, 6, 8), "encoder_hidden_states": randn(2, 5, 12)}
    ids = {"img_ids": torch.randint(9, (6, axes)), "txt_ids": torch.randint(9, (5, axes))}
    return {**streams, **ids, "timestep": torch.tensor([0.25, 0.125])}


def flux():
    sizes = {"num_layers": 2, "num_single_layers": 2, "pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)}
    return diffusers.FluxTransformer2DModel(**HEADS, **sizes), {**flux_inputs(3), "pooled_projections": randn(2, 8)}


def flux_double():
    """A third of the tracing, for tests that are about attention."""
    model, inputs = flux()
    del model.single_transformer_blocks[:]
    return model, inputs


def flux2():
    sizes = {"num_layers": 2, "num_single_layers": 2, "timestep_guidance_channels": 16, "axes_dims_rope": (4, 4, 4, 4)}
    return diffusers.Flux2Transformer2DModel(**HEADS, **sizes), {**flux_inputs(4), "guidance": torch.tensor([4.0, 2.0])}


def qwen_image(shapes=((1, 2, 3),), **options):
    model = diffusers.QwenImageTransformer2DModel(
        **HEADS, out_channels=2, num_layers=2, axes_dims_rope=(4, 6, 6), **options
    )
    mask = torch.arange(5) < torch.tensor([[5], [2]])
    inputs = {name: value for name, value in flux_inputs(3).items() if not name.endswith("_ids")}
    return model, {**inputs, "encoder_hidden_states_mask": mask, "img_shapes": [list(shapes)] * 2}


def qwen_image_edit():
    return qwen_image(((1, 2, 2), (1, 1, 2)), zero_cond_t=True)


def z_image():
    sizes = {"in_channels": 4, "dim": 32, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
    model = diffusers.ZImageTransformer2DModel(**sizes, cap_feat_dim=12, axes_dims=[4, 6, 6], axes_lens=[160, 16, 16])
    pictures, captions = [randn(4, 1, 4, 6), randn(4, 1, 12, 12)], [randn(5, 12), randn(35, 12)]
    return model, {"x": pictures, "t": torch.tensor([0.25, 0.125]), "cap_feats": captions}


def z_image_omni():
    model, inputs = z_image()
    pictures, captions = ([[randn(*t.shape), t] for t in inputs[name]] for name in ("x", "cap_feats"))
    extras = {"image_noise_mask": [[0, 1], [0, 1]], "siglip_feats": [None, None]}
    return model, {**inputs, "x": pictures, "cap_feats": captions, **extras}


FAMILIES = [wan, qwen_image, z_image, flux, flux2]
MOSTLY_SLOW = [wan, *(pytest.param(make, marks=pytest.mark.slow) for make in FAMILIES[1:])]
VARIANTS = [wan_image, wan_per_token, wan_vace, wan_animate, qwen_image_edit, z_image_omni]
if hasattr(diffusers, "WanAnimate2Transformer3DModel"):
    VARIANTS.append(wan_animate_2)
EVERY = [*FAMILIES, *(pytest.param(make, marks=pytest.mark.slow) for make in VARIANTS), *wan_stand_ins.MODELS]


def build(make, dtype=torch.float32):
    """The model, and a function that runs a model like it and joins all that it returns."""
    model, inputs = make()

    def run(model, dtype=dtype, **changes):
        arguments = tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, inputs)
        result = model(**arguments | changes)
        return torch.cat([t.flatten() for t in tree_leaves(getattr(result, "sample", result))])

    return torch.nn.Module.to(randomized(model), dtype), run


def distance(result, expected):
    return ((result.double() - expected.double()).norm() / expected.double().norm()).item()


@contextlib.contextmanager
def originals_run():
    """The class names of the patched modules whose own `forward` runs, since a right result alone proves no fusion."""
    names, modules = set(), set()

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_name == "forward" and frame.f_code.co_varnames[0] == "self":
            module = frame.f_locals["self"]
            if isinstance(module, torch.nn.Module) and fused_forward(module):
                modules.add(module)

    # Watching the tracer at work would take three times as long.
    tracer = torch._dynamo.callback_handler
    pause = tracer.register_start_callback(lambda _: sys.setprofile(None))
    resume = tracer.register_end_callback(lambda _: sys.setprofile(watch))
    sys.setprofile(watch)
    try:
        yield names
    finally:
        sys.setprofile(None)
        tracer.remove_start_callback(pause)
        tracer.remove_end_callback(resume)
    # What is traced in parts has its own code between its graphs.
    names.update(type(m).__name__ for m in modules if not (fused_forward(m).split and fused_forward(m).outcomes))


def check_fused(run, model, expected, unfused=(), **changes):
    """The result is the expected one, and only the classes named ran their own code."""
    with originals_run() as names:
        result = run(model, **changes)
    assert distance(result, expected) < 5e-6
    assert names == set(unfused)
