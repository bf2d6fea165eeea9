"""The image transformers."""

import torch
import torch.nn.functional as F

from ._sample import (
    BATCH,
    CHANNELS,
    FEED_FORWARD,
    GROUPED_HEADS,
    GROUPED_WIDTH,
    HEAD,
    HEADS,
    KEY_HEADS,
    POOLED_WIDTH,
    TEXT_WIDTH,
    TIME_WIDTH,
    VISION_WIDTH,
    Arguments,
    Sample,
    Table,
)

_TEXT_LAYERS = 3  # How many of its text encoder's layers a model reads, if more than the last.
_VOCABULARY = 50


def _flux_like(s: Sample) -> Arguments:
    return s.call(s.tokens(), 1, img_ids=s.grid().float(), txt_ids=torch.zeros(s.length, 3))


def _flux(s: Sample) -> Arguments:
    return _flux_like(s) | {"pooled_projections": s.pooled(), "guidance": s.times(16)}


def _four_axes(s: Sample) -> Arguments:
    text_ids = F.pad(torch.arange(s.length)[:, None], (3, 0))
    return s.call(s.tokens(), 1, img_ids=F.pad(s.grid(), (0, 1)), txt_ids=text_ids)


def _flux3(s: Sample) -> Arguments:
    reference = F.pad(s.grid()[: s.columns], (0, 1)) + torch.tensor([10, 0, 0, 0])
    return _four_axes(s) | {"image_cond_hidden_states": s.tokens(s.columns), "image_cond_ids": reference}


def _fibo(s: Sample) -> Arguments:
    layers = [s.text(VISION_WIDTH) for _ in range(4)]
    mask = {"attention_mask": s.joint_mask()[:, None, None]}
    return _flux_like(s) | {"text_encoder_layers": layers, "joint_attention_kwargs": mask}


def _fibo2(s: Sample) -> Arguments:
    layers = s(BATCH, _TEXT_LAYERS, s.length, TEXT_WIDTH)
    return s.call(s.picture(), 1, encoder_hidden_states=layers, encoder_attention_mask=s.mask().bool())


def _sizes_and_crop() -> Arguments:
    return {"target_size": torch.tensor([[64.0, 96.0]] * BATCH), "crop_coords": torch.zeros(BATCH, 2)}


def _cogview(s: Sample) -> Arguments:
    return s.call(s.picture(), **_sizes_and_crop(), original_size=torch.tensor([[128.0, 192.0]] * BATCH))


def _glm(s: Sample) -> Arguments:
    prior = s.integers(_VOCABULARY, BATCH, s.area)
    dropped = torch.tensor([[False], [True]]).repeat(1, s.area)
    return s.call(s.picture(), **_sizes_and_crop(), prior_token_id=prior, prior_token_drop=dropped)


def _dit(s: Sample) -> Arguments:
    side = 2 * s.columns  # It takes only squares.
    return {
        "hidden_states": s(BATCH, CHANNELS, side, side),
        "timestep": s.times(),
        "class_labels": s.integers(9, BATCH),
    }


def _pixart(s: Sample) -> Arguments:
    return s.masked_call(s.picture(), added_cond_kwargs={"resolution": None, "aspect_ratio": None})


def _in_unet(s: Sample) -> Arguments:
    return {"hidden_states": s.picture(1, 3 * HEAD), "encoder_hidden_states": s.text()}


def _ernie(s: Sample) -> Arguments:
    return {"hidden_states": s.picture(1), "timestep": s.times(), "text_bth": s.text(), "text_lens": s.mask().sum(1)}


def _hidream(s: Sample) -> Arguments:
    texts = {"encoder_hidden_states_t5": s.text(), "pooled_embeds": s.pooled()}
    texts["encoder_hidden_states_llama3"] = s(_TEXT_LAYERS, BATCH, s.length + 2, VISION_WIDTH)
    side = 2 * s.columns  # The pipeline leaves only squares to the model to cut up.
    return {"hidden_states": s(BATCH, CHANNELS, side, side), "timesteps": s.times(), **texts}


def _hunyuan_dit(s: Sample) -> Arguments:
    from diffusers.models.embeddings import get_2d_rotary_pos_embed

    size = (s.rows, s.columns)
    # The two texts' lengths are settings of the model.
    clip = s(BATCH, s.model.config.text_len, TEXT_WIDTH)
    t5 = s(BATCH, s.model.config.text_len_t5, TIME_WIDTH)
    return s.call(
        s.picture(),
        encoder_hidden_states=clip,
        text_embedding_mask=s.mask(clip.shape[1]),
        encoder_hidden_states_t5=t5,
        text_embedding_mask_t5=s.mask(t5.shape[1]),
        image_rotary_emb=get_2d_rotary_pos_embed(HEAD, ((0, 0), size), size, output_type="pt"),
    )


def _hunyuan_image(s: Sample) -> Arguments:
    return s.masked_call(s.picture(1), encoder_hidden_states_2=s.text(VISION_WIDTH), encoder_attention_mask_2=s.mask())


def _ideogram(s: Sample) -> Arguments:
    total = s.length + s.area
    # Prompts are padded on the left. The roles are 0 for padding, 3 for text and 2 for the picture.
    roles = F.pad(3 * s.mask().flip(1), (0, s.area), value=2)
    return s.call(
        s.tokens(total),
        1,
        encoder_hidden_states=s.tokens(total, TEXT_WIDTH),
        position_ids=s.positions().repeat(BATCH, 1, 1),
        segment_ids=torch.where(roles > 0, 1, -1),
        indicator=roles,
    )


def _joy_plus(s: Sample) -> Arguments:
    shapes = [[(1, s.rows, s.columns), (1, 1, 3)]] * BATCH
    return s.call(s(BATCH, s.area + 3, CHANNELS, 1, 2, 2), encoder_hidden_states_mask=s.mask(), shape_list=shapes)


def _krea(s: Sample) -> Arguments:
    return s.call(
        s.tokens(),
        1,
        encoder_hidden_states=s(BATCH, s.length, _TEXT_LAYERS, 3 * HEAD),
        position_ids=F.pad(s.grid(), (0, 0, s.length, 0)),
        encoder_attention_mask=s.mask().bool(),
    )


def _lumina(s: Sample) -> Arguments:
    from diffusers.models.embeddings import get_2d_rotary_pos_embed_lumina

    turns = get_2d_rotary_pos_embed_lumina(HEAD, 24, 24)
    return s.call(s.picture(), 1, encoder_mask=s.mask(), image_rotary_emb=turns, cross_attention_kwargs={})


def _minimax(s: Sample) -> Arguments:
    is_text = (torch.arange(s.length + s.area) < s.length).long()
    return s.call(
        s.tokens(channels=4 * CHANNELS),
        1,
        timestep_indices=is_text,
        token_tags=is_text,
        position_ids=s.positions(),
        text_indices=torch.arange(s.length),
        image_indices=torch.arange(s.area) + s.length,
        pdd_step_index=1,
    )


def _omnigen(s: Sample) -> Arguments:
    total = s.length + 1 + s.area  # The timestep is a token.
    mask = torch.ones(total, total).tril()
    mask[-s.area :] = 1
    return {
        "hidden_states": s.picture(),
        "timestep": s.times(1),
        "input_ids": s.integers(_VOCABULARY, BATCH, s.length),
        "input_img_latents": [],
        "input_image_sizes": {},
        "attention_mask": mask.repeat(BATCH, 1, 1),
        "position_ids": torch.arange(total).repeat(BATCH, 1),
    }


def _qwen(s: Sample) -> Arguments:
    return s.call(s.tokens(), 1, encoder_hidden_states_mask=s.mask(), img_shapes=[[(1, s.rows, s.columns)]] * BATCH)


def _qwen21(s: Sample) -> Arguments:
    slots = torch.arange(s.length + s.area // 4) >= s.length  # Each stands for 2 x 2 tokens.
    return _qwen(s) | {"img_mask": slots.repeat(BATCH, 1)}


def _nucleus(s: Sample) -> Arguments:
    return _qwen(s) | {"img_shapes": [(1, s.rows, s.columns)] * BATCH}


def _z_image(s: Sample) -> Arguments:
    # It pads each to a multiple of 32 tokens, which must not hide the difference between two lengths.
    captions = [s(6 * s.length, TEXT_WIDTH), s(s.length, TEXT_WIDTH)]
    return {"x": list(s.video(frames=1)), "t": s.times(1), "cap_feats": captions}


_PACKED = {"out_channels": CHANNELS // 4}  # For models that count their input's channels by the patch, but not these.
_FOUR_AXES = {"axes_dims_rope": (8, 8, 8, 8)}
_GROUPED = {"num_attention_heads": GROUPED_HEADS, "num_key_value_heads": KEY_HEADS}
_LUMINA = {"num_attention_heads": GROUPED_HEADS, "num_kv_heads": KEY_HEADS, "hidden_size": GROUPED_WIDTH}
_LUMINA |= {"multiple_of": 16}
_IN_UNET = {"in_channels": 3 * HEAD, "out_channels": None, "cross_attention_dim": TEXT_WIDTH}
_IN_UNET |= {"use_linear_projection": True}
_LONG_ROPE = {"type": "su", "short_factor": [1.05] * (HEAD // 2), "long_factor": [2.0] * (HEAD // 2)}

TABLE: Table = {
    "AuraFlowTransformer2DModel": (lambda s: s.call(s.picture(), 1), {}),
    "BriaFibo2Transformer2DModel": (
        _fibo2,
        {
            "n_layers": 4,
            "injection_layer_ids": (1, 3),
            "min_num_gist_tokens": 6,
            "max_num_gist_tokens": 14,
            "gist_step": 2,
            "gist_min_text_len": 4,
            "gist_max_text_len": 12,
        },
    ),
    "BriaFiboTransformer2DModel": (_fibo, {"text_encoder_dim": VISION_WIDTH}),
    "BriaTransformer2DModel": (_flux_like, {"pooled_projection_dim": None}),
    "ChromaTransformer2DModel": (
        lambda s: _flux_like(s) | {"attention_mask": s.joint_mask().float()},
        {"approximator_hidden_dim": FEED_FORWARD, "approximator_layers": 2},
    ),
    "CogView3PlusTransformer2DModel": (_cogview, {"pos_embed_max_size": 24}),
    "CogView4Transformer2DModel": (_cogview, {"rope_axes_dim": (24, 24)}),
    "DiTTransformer2DModel": (_dit, {"out_channels": 2 * CHANNELS, "num_embeds_ada_norm": _VOCABULARY}),
    "DreamLiteTransformer2DModel": (
        lambda s: _in_unet(s) | {"encoder_attention_mask": s.mask()},
        _IN_UNET | {"qk_norm": "rms_norm", "ff_mult": 6},  # Only its UNet's processor takes fewer heads of keys.
    ),
    "ErnieImageTransformer2DModel": (_ernie, {"text_in_dim": TEXT_WIDTH}),
    "Flux2Transformer2DModel": (lambda s: _four_axes(s) | {"guidance": s.times(16)}, _FOUR_AXES),
    "Flux3Transformer2DModel": (_flux3, _FOUR_AXES | {"cond_in_channels": CHANNELS}),
    "FluxTransformer2DModel": (_flux, {"guidance_embeds": True}),
    "GlmImageTransformer2DModel": (_glm, {"prior_vq_quantizer_codebook_size": _VOCABULARY}),
    "HiDreamImageTransformer2DModel": (
        _hidream,
        {
            "patch_size": 2,
            "caption_channels": [TEXT_WIDTH, VISION_WIDTH],
            "text_emb_dim": POOLED_WIDTH,
            "axes_dims_rope": (16, 8, 8),
            "max_resolution": (32, 32),
            "llama_layers": [0, 1, 2, 2],
        },
    ),
    "HunyuanDiT2DModel": (
        _hunyuan_dit,
        {
            "patch_size": 2,
            "num_layers": 6,  # Only the last third have a skip connection.
            "cross_attention_dim": TEXT_WIDTH,
            "cross_attention_dim_t5": TIME_WIDTH,
            "text_len": 7,
            "text_len_t5": 11,
            "use_style_cond_and_image_meta_size": False,
        },
    ),
    "HunyuanImageTransformer2DModel": (_hunyuan_image, {"text_embed_2_dim": VISION_WIDTH, "rope_axes_dim": (16, 16)}),
    "Ideogram4Transformer2DModel": (
        _ideogram,
        {"adaln_dim": TIME_WIDTH, "llm_features_dim": TEXT_WIDTH, "mrope_section": (6, 5, 5)},
    ),
    "JoyImageEditPlusTransformer3DModel": (_joy_plus, {}),
    "JoyImageEditTransformer3DModel": (lambda s: s.call(s.video(frames=1)), {}),
    "Krea2Transformer2DModel": (
        _krea,
        _GROUPED
        | {
            "text_hidden_dim": 3 * HEAD,
            "num_text_layers": _TEXT_LAYERS,
            "text_num_attention_heads": 4,
            "text_num_key_value_heads": 4,
            "text_intermediate_size": 112,
        },
    ),
    "LongCatImageTransformer2DModel": (_flux_like, {}),
    "Lumina2Transformer2DModel": (lambda s: s.masked_call(s.picture(), 1), _LUMINA),
    "LuminaNextDiT2DModel": (_lumina, _LUMINA | {"cross_attention_dim": TEXT_WIDTH}),
    # Its heads are together wider than the model, and RoPE turns three quarters of each.
    "MiniMaxH3ImageTransformer2DModel": (_minimax, {"hidden_size": 112, "rope_freq_dim": 4}),
    "NucleusMoEImageTransformer2DModel": (
        _nucleus,
        _GROUPED
        | _PACKED
        | {
            "num_layers": 5,
            "dense_moe_strategy": "leave_first_three_blocks_dense",
            "num_experts": 4,
            "moe_intermediate_dim": 80,
            "capacity_factors": 2.0,
        },
    ),
    "OmniGenTransformer2DModel": (
        _omnigen,
        {
            "num_key_value_heads": HEADS,
            "vocab_size": _VOCABULARY,
            "pad_token_id": 0,
            "rope_scaling": _LONG_ROPE,
            "pos_embed_max_size": 24,
        },
    ),
    "OvisImageTransformer2DModel": (_flux_like, {}),
    "PRXTransformer2DModel": (lambda s: s.call(s.picture(), 1, attention_mask=s.mask().bool()), {"axes_dim": [16, 16]}),
    "PixArtTransformer2DModel": (_pixart, {"out_channels": 2 * CHANNELS, "use_additional_conditions": False}),
    "QwenImage21Transformer2DModel": (_qwen21, {}),
    "QwenImageTransformer2DModel": (_qwen, _PACKED),
    # SD3.5 Medium, which has every kind of block: two with a second attention, two without, and the last.
    "SD3Transformer2DModel": (
        lambda s: s.call(s.picture(), pooled_projections=s.pooled()),
        {"num_layers": 5, "dual_attention_layers": (0, 1), "qk_norm": "rms_norm", "pos_embed_max_size": 24},
    ),
    "SanaTransformer2DModel": (lambda s: s.masked_call(s.picture(1)), {"qk_norm": "rms_norm_across_heads"}),
    "Transformer2DModel": (_in_unet, _IN_UNET),
    "ZImageTransformer2DModel": (_z_image, {}),
}
