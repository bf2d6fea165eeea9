"""The video transformers."""

import torch
from torch import Tensor

from ._sample import (
    BATCH,
    CHANNELS,
    GROUPED_HEADS,
    GROUPED_WIDTH,
    HEAD,
    HEADS,
    KEY_HEADS,
    TEXT_WIDTH,
    TIME_WIDTH,
    VISION_WIDTH,
    WIDTH,
    Arguments,
    Sample,
    Table,
)

_AUDIO_CHANNELS = 10
_AUDIO_TOKENS = 13
_VOCABULARY = 50


def _plain(s: Sample) -> Arguments:
    return s.call(s.video())


def _masked(s: Sample) -> Arguments:
    return s.masked_call(s.video())


def _each_frame(s: Sample) -> Tensor:
    """Timesteps that halve from frame to frame."""
    return s.times()[:, None] / 2 ** torch.arange(s.frames)


def _from_picture(s: Sample, channels: int = CHANNELS) -> Arguments:
    # Wan's attention takes the last 512 tokens for the text, and the rest for the picture.
    text = s.tokens(512, TEXT_WIDTH)
    return s.call(s.video(channels=channels), encoder_hidden_states=text, encoder_hidden_states_image=s.vision())


def _wan_animate(s: Sample) -> Arguments:
    faces = s(BATCH, 3, 4 * s.frames - 7, 8, 8)
    poses = s.video(frames=s.frames - 1)
    return _from_picture(s, 2 * CHANNELS + 4) | {"pose_hidden_states": poses, "face_pixel_values": faces}


def _wan_animate_2(s: Sample) -> Arguments:
    """The pass over the reference. The denoising steps need compiled flex attention."""
    from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache

    return s.call(
        s.video(),
        condition_latents=s.video(),
        encoder_hidden_states_image=s.vision(1280),
        kv_cache=WanAnimate2KVCache(len(s.model.blocks)),
        kv_cache_mode="extract",
        seq_len=s.volume,
        offset_grid_sizes=torch.tensor([[s.frames, s.rows, s.columns]]),
    )


def _anyflow(s: Sample) -> Arguments:
    return s.call(s.video().transpose(1, 2), timestep=_each_frame(s), r_timestep=_each_frame(s) / 2)


def _anyflow_far(s: Sample) -> Arguments:
    """A step of the second chunk, after a first of one frame."""

    def cache() -> Arguments:
        return {name: s(2, BATCH, HEADS, s.area + s.volume, HEAD) for name in ("full_cache", "compressed_cache")}

    return _anyflow(s) | {
        "chunk_partition": [1, s.frames],
        "kv_cache": {number: cache() for number in range(len(s.model.blocks))},
        "kv_cache_flag": {"num_cached_chunks": 1, "is_cache_step": False},
    }


def _frame_numbers(start: int, count: int) -> Tensor:
    return torch.arange(start, start + count)


def _helios(s: Sample) -> Arguments:
    arguments = s.call(s.video(), indices_hidden_states=_frame_numbers(8, s.frames).repeat(BATCH, 1))
    for name, start, count in (("long", 0, 4), ("mid", 4, 2), ("short", 6, 2)):
        arguments[f"latents_history_{name}"] = s.video(frames=count)
        arguments[f"indices_latents_history_{name}"] = _frame_numbers(start, count).repeat(BATCH, 1)
    return arguments


def _allegro(s: Sample) -> Arguments:
    from diffusers.models.embeddings import get_3d_rotary_pos_embed_allegro

    size = (s.rows, s.columns)
    *tables, _, _, _ = get_3d_rotary_pos_embed_allegro(
        s.model.config.attention_head_dim, ((0, 0), size), size, s.frames
    )
    return _masked(s) | {"image_rotary_emb": (tuple(tables), tuple(s.grid(s.frames).T[:, None].contiguous()))}


def _cogvideox(s: Sample) -> Arguments:
    from diffusers.models.embeddings import get_3d_rotary_pos_embed

    size = (s.rows, s.columns)
    rope = get_3d_rotary_pos_embed(HEAD, ((0, 0), size), size, s.frames)
    return s.call(s.video().transpose(1, 2), image_rotary_emb=rope)


def _consisid(s: Sample) -> Arguments:
    return _cogvideox(s) | {
        "id_cond": s(BATCH, VISION_WIDTH),
        "id_vit_hidden": [s.vision(TIME_WIDTH) for _ in range(2)],
    }


def _cosmos(s: Sample) -> Arguments:
    """As Predict2.5, whose first frame is given."""
    given = torch.zeros_like(s.video(channels=1))
    given[:, :, 0] = 1
    times = _each_frame(s).view(BATCH, 1, -1, 1, 1) / 1000
    return s.call(s.video(), timestep=times, condition_mask=given)


def _cosmos3(s: Sample) -> Arguments:
    """It takes one sample at a time."""
    places = torch.arange(s.volume) + s.length
    return {
        "input_ids": s.integers(_VOCABULARY, s.length),
        "text_indexes": torch.arange(s.length),
        "position_ids": s.positions(s.frames).T,
        "und_len": s.length,
        "sequence_length": s.length + s.volume,
        "vision_tokens": [s.video()[:1]],
        "vision_token_shapes": [(s.frames, s.rows, s.columns)],
        "vision_sequence_indexes": places,
        "vision_mse_loss_indexes": places,
        "vision_timesteps": s.times()[0].repeat(s.volume),
        "vision_noisy_frame_indexes": [torch.arange(s.frames)],
    }


def _hunyuan(s: Sample) -> Arguments:
    return _masked(s) | {"pooled_projections": s.pooled(), "guidance": s.times(16000)}


def _hunyuan15(s: Sample) -> Arguments:
    glyphs = {"encoder_hidden_states_2": s.tokens(s.length + 2, 36), "encoder_attention_mask_2": s.mask(s.length + 2)}
    return s.masked_call(s.video(1), image_embeds=s.vision()) | glyphs


def _framepack(s: Sample) -> Arguments:
    arguments = _hunyuan(s) | {"image_embeds": s.vision(), "indices_latents": _frame_numbers(8, s.frames)}
    for name, start, count in (("history_4x", 0, 4), ("history_2x", 4, 2), ("clean", 6, 2)):
        arguments[f"latents_{name}"] = s.video(frames=count)
        arguments[f"indices_latents_{name}"] = _frame_numbers(start, count)
    return arguments


def _axes(*sizes: int) -> list[Tensor]:
    return [torch.arange(size) for size in sizes]


def _kandinsky(s: Sample) -> Arguments:
    """Its channels are last: the noise, the given frames, and a mask of those."""
    return s.call(s.video(channels=2 * CHANNELS + 1).movedim(1, -1), pooled_projections=s.pooled())


def _kandinsky5(s: Sample) -> Arguments:
    positions = {"visual_rope_pos": _axes(s.frames, s.rows, s.columns), "text_rope_pos": torch.arange(s.length)}
    return _kandinsky(s) | positions | {"scale_factor": (1.0, 2.0, 2.0)}


def _kandinsky6(s: Sample) -> Arguments:
    audio = s.tokens(_AUDIO_TOKENS, _AUDIO_CHANNELS)
    return _kandinsky(s) | {"audio_hidden_states": audio, "encoder_attention_mask": s.mask().bool()}


def _kandinsky6_sr(s: Sample) -> Arguments:
    """It reads no text, and its attention works in tiles of 8 x 8 tokens."""
    return {"hidden_states": s(BATCH, s.frames, 8, 2 * s.columns - 4, 2 * CHANNELS + 1), "timestep": s.times()}


def _kandinsky_speech(s: Sample) -> Arguments:
    """It takes one sample at a time. Its memory has patches of three sizes."""

    def clip(frames: int) -> Tensor:
        return s.video(frames=frames)[:1].movedim(1, -1)

    memory = [s(1, shrink, 4 * shrink, 6 * shrink, CHANNELS) for shrink in (4, 2, 1)]
    return {
        "hidden_states": clip(s.frames),
        "encoder_hidden_states": s.text()[:1],
        "audio_hidden_states": s(1, 5 * s.frames, VISION_WIDTH),
        "reference_hidden_states": clip(1),
        "memory_hidden_states": memory,
        "timestep": s.times()[:1],
        "pooled_projections": s.pooled()[:1],
        "visual_rope_pos": _axes(s.frames, s.rows, s.columns),
        "reference_rope_pos": [torch.tensor([40]), *_axes(s.rows, s.columns)],
        "memory_rope_pos": [_axes(1, 2, 3) for _ in memory],
        "text_rope_pos": torch.arange(s.length),
        "audio_rope_pos": torch.arange(s.frames).repeat_interleave(5),
    }


def _ltx(s: Sample) -> Arguments:
    return s.masked_call(s.tokens(s.volume), num_frames=s.frames, height=s.rows, width=s.columns)


def _ltx2(s: Sample) -> Arguments:
    return _ltx(s) | {
        "encoder_hidden_states": s.text(WIDTH),
        "audio_hidden_states": s.tokens(_AUDIO_TOKENS, _AUDIO_CHANNELS),
        "audio_encoder_hidden_states": s.text(HEADS * 16),
        "audio_encoder_attention_mask": s.mask(),
        "audio_num_frames": _AUDIO_TOKENS,
        "sigma": s.times(),
        "use_cross_timestep": True,
    }


def _minimax(s: Sample) -> Arguments:
    counts = torch.tensor([s.length, s.volume, _AUDIO_TOKENS])
    text, video, audio = torch.arange(int(counts.sum())).split(counts.tolist())
    return s.call(
        s.tokens(s.volume, 4 * CHANNELS),
        1,
        audio_hidden_states=s.tokens(_AUDIO_TOKENS, _AUDIO_CHANNELS),
        timestep_indices=torch.tensor([0, 0, 1]).repeat_interleave(counts),  # The sound has a schedule of its own.
        token_tags=torch.tensor([1, 0, 2]).repeat_interleave(counts),
        position_ids=torch.cat([s.positions(s.frames), s.grid(s.frames)[:_AUDIO_TOKENS].flip(1)]),
        text_indices=text,
        video_indices=video,
        audio_indices=audio,
    )


def _sana_world(s: Sample) -> Arguments:
    poses = torch.eye(4).repeat(BATCH, s.frames, 1, 1)
    poses[..., :3, 3] = 0.3 * s(BATCH, s.frames, 3)
    lens = torch.tensor([8, 8, s.columns / 2, s.rows / 2]).expand(BATCH, s.frames, -1)
    return s.masked_call(
        s.video(1),
        timestep=_each_frame(s)[:, None],
        encoder_hidden_states=s.text()[:, None],
        camera_conditions=torch.cat([poses.flatten(2), lens], 2),
        chunk_plucker=s.video(1, 48),
    )


def _sana_refiner(s: Sample) -> Arguments:
    frames = list(range(s.frames))
    rope = s.model.build_rotary_emb_for_absolute_positions(BATCH, frames, s.rows, s.columns, torch.device("cpu"), 24.0)
    return s.masked_call(s.tokens(s.volume), timestep=s.times()[:, None].repeat(1, s.volume), video_rotary_emb=rope)


def _temporal(s: Sample) -> Arguments:
    """A part of a UNet, which reads no text and attends across frames."""
    return {"hidden_states": s(BATCH * s.length, 3 * HEAD, s.rows, s.columns), "num_frames": s.length}


_FROM_PICTURE = {"image_dim": VISION_WIDTH, "added_kv_proj_dim": WIDTH}
_COGVIDEOX = {"use_rotary_positional_embeddings": True}
_LTX2 = {
    "rope_type": "split",
    "audio_in_channels": _AUDIO_CHANNELS,
    "audio_out_channels": _AUDIO_CHANNELS,
    "audio_num_attention_heads": HEADS,
    "audio_attention_head_dim": 16,
    "audio_cross_attention_dim": HEADS * 16,
}
_LTX23 = dict.fromkeys(("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod"), True)
_LTX23 |= {"perturbed_attn": True, "use_prompt_embeddings": False}

TABLE: Table = {
    # RoPE cuts each head in three.
    "AllegroTransformer3DModel": (_allegro, {"attention_head_dim": 48, "cross_attention_dim": HEADS * 48}),
    "AnyFlowFARTransformer3DModel": (_anyflow_far, {}),
    "AnyFlowTransformer3DModel": (_anyflow, {}),
    "ChronoEditTransformer3DModel": (_from_picture, _FROM_PICTURE),
    "CogVideoXTransformer3DModel": (_cogvideox, _COGVIDEOX),
    "ConsisIDTransformer3DModel": (
        _consisid,
        _COGVIDEOX
        | {
            "is_train_face": True,
            "cross_attn_interval": 1,
            "cross_attn_dim_head": 16,
            "cross_attn_num_heads": 3,
            "LFE_id_dim": VISION_WIDTH,
            "LFE_vit_dim": TIME_WIDTH,
            "LFE_depth": 2,
            "LFE_dim_head": 16,
            "LFE_num_heads": 3,
            "LFE_num_querie": 6,
            "LFE_output_dim": WIDTH * 2 // 3,
            "LFE_num_scale": 2,
        },
    ),
    "Cosmos3OmniTransformer": (
        _cosmos3,
        {
            "num_attention_heads": GROUPED_HEADS,
            "num_key_value_heads": KEY_HEADS,
            "hidden_size": GROUPED_WIDTH,
            "latent_channel": CHANNELS,
            "patch_latent_dim": 4 * CHANNELS,
            "vocab_size": _VOCABULARY,
            "rope_axes_dim": (6, 5, 5),
        },
    ),
    "CosmosTransformer3DModel": (
        _cosmos,
        {
            "in_channels": CHANNELS + 1,
            "concat_padding_mask": False,  # One more channel of zeros, for which it needs torchvision.
            "adaln_lora_dim": 20,
            "rope_scale": (1.0, 3.0, 3.0),
            "extra_pos_embed_type": None,
        },
    ),
    "EasyAnimateTransformer3DModel": (_plain, {"patch_size": 2, "add_norm_text_encoder": True}),
    "HeliosTransformer3DModel": (_helios, {}),
    "HunyuanVideo15Transformer3DModel": (_hunyuan15, {"text_embed_2_dim": 36, "image_embed_dim": VISION_WIDTH}),
    "HunyuanVideoFramepackTransformer3DModel": (
        _framepack,
        {"has_image_proj": True, "image_proj_dim": VISION_WIDTH, "has_clean_x_embedder": True},
    ),
    "HunyuanVideoTransformer3DModel": (_hunyuan, {}),
    "Kandinsky5Transformer3DModel": (_kandinsky5, {"visual_cond": True}),
    "Kandinsky6SRTransformer3DModel": (_kandinsky6_sr, {}),
    "Kandinsky6Transformer3DModel": (
        _kandinsky6,
        {"in_audio_dim": _AUDIO_CHANNELS, "out_audio_dim": _AUDIO_CHANNELS, "model_dim_a": 3 * HEAD},
    ),
    "KandinskyS2VTransformer3DModel": (
        _kandinsky_speech,
        {"in_audio_dim": VISION_WIDTH, "audio_inject_layers": (0, 1)},
    ),
    "LTX2VideoTransformer3DModel": (_ltx2, _LTX2 | _LTX23),
    "LTXVideoTransformer3DModel": (lambda s: _ltx(s) | {"rope_interpolation_scale": (8 / 25, 32, 32)}, {}),
    "LatteTransformer3DModel": (
        _plain,
        {
            "patch_size": 2,
            "video_length": 3,
            "attention_bias": True,
            "activation_fn": "gelu-approximate",
            "norm_type": "ada_norm_single",
            "norm_elementwise_affine": False,
            "norm_eps": 1e-6,
        },
    ),
    # Its heads are together wider than the model, and RoPE turns three quarters of each.
    "MiniMaxH3Transformer3DModel": (
        _minimax,
        {"hidden_size": 112, "rope_freq_dim": 4, "audio_in_channels": _AUDIO_CHANNELS},
    ),
    # The last block leaves the text as it is.
    "MochiTransformer3DModel": (
        lambda s: _masked(s) | {"encoder_attention_mask": s.mask().bool()},
        {"num_layers": 3, "pooled_projection_dim": 80},
    ),
    "MotifVideoTransformer3DModel": (
        lambda s: _masked(s) | {"image_embeds": s.vision()},
        {
            "num_single_layers": 4,
            "num_decoder_layers": 2,
            "image_embed_dim": VISION_WIDTH,
            "enable_text_cross_attention_single": True,
        },
    ),
    "PAN2Transformer3DModel": (_plain, {}),
    "SanaVideoTransformer3DModel": (_masked, {}),
    "SanaWMLTX2RefinerTransformer3DModel": (_sana_refiner, _LTX2),
    # Blocks with linear attention and with softmax take turns.
    "SanaWMTransformer3DModel": (
        _sana_world,
        {"num_layers": 4, "softmax_every_n": 2, "linear_head_dim": HEAD, "chunk_plucker_post_attn_blocks": 4},
    ),
    "SkyReelsV2Transformer3DModel": (_plain, {}),
    "TransformerTemporalModel": (_temporal, {"in_channels": 3 * HEAD, "cross_attention_dim": None}),
    "WanAnimate2Transformer3DModel": (_wan_animate_2, {"text_len": 26, "in_dim": 2 * CHANNELS, "out_dim": CHANNELS}),
    "WanAnimateTransformer3DModel": (
        _wan_animate,
        _FROM_PICTURE
        | {
            "in_channels": 2 * CHANNELS + 4,
            "latent_channels": CHANNELS,
            "motion_encoder_channel_sizes": {"4": 16, "8": 16},
            "motion_encoder_size": 8,
            "motion_style_dim": 16,
            "motion_dim": 6,
            "motion_encoder_dim": 20,
            "face_encoder_hidden_dim": 36,
            "inject_face_latents_blocks": 1,
        },
    ),
    "WanTransformer3DModel": (_plain, {}),
    "WanVACETransformer3DModel": (
        lambda s: _plain(s) | {"control_hidden_states": s.video(channels=20)},
        {"vace_layers": [0, 1], "vace_in_channels": 20},
    ),
}
