"""Train the demo pipeline from scratch and save it in the released Wan layout.

    python tools/demo/train.py --work-dir build/demo --output python/ditfuse/demo

Every stage is seeded per step and checkpointed, so a run that was stopped resumes to the same weights.
"""

import argparse
import math
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

from clips import COLOURS, DIRECTIONS, LABELS, SHAPES, Label, draw_clip, draw_crop, prompt_for

LATENT_CHANNELS, TEXT_WIDTH, FLOW_SHIFT = 8, 64, 3.0
TEXT_ROWS, PROMPT_TOKENS = 512, 10
CLIPS_PER_LABEL = 64


def fit(
    module: torch.nn.Module, loss_at: Callable[[random.Random], torch.Tensor], steps: int, rate: float, file: Path
) -> None:
    """AdamW with warm-up and cosine decay, resuming from `file`."""
    optimizer = torch.optim.AdamW(module.parameters(), rate, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
    done = 0
    if file.exists():
        weights, moments, done = torch.load(file)
        module.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    started, losses = time.monotonic(), []
    for step in range(done + 1, steps + 1):
        rng = random.Random(f"{file.stem} {step}")
        torch.manual_seed(rng.getrandbits(32))
        optimizer.param_groups[0]["lr"] = rate * min(step / 100, 0.505 + 0.495 * math.cos(math.pi * step / steps))
        loss = loss_at(rng)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
        if step % 100 == 0 or step == steps:
            torch.save((module.state_dict(), optimizer.state_dict(), step), file.with_suffix(".part"))
            file.with_suffix(".part").replace(file)
            mean, seconds = sum(losses) / len(losses), time.monotonic() - started
            print(f"{file.stem} {step}/{steps} loss {mean:.5f} {seconds:.0f} s", flush=True)
            losses.clear()


def run_causal(half: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    """The encoder or decoder in two chunks: the VAE's own result, sooner, and with no clamp to stop gradients."""
    cache: list[Any] = [None] * 64
    return torch.cat([half(chunk, feat_cache=cache, feat_idx=[0]) for chunk in (x[:, :, :1], x[:, :, 1:])], 2)


def encode(vae: Any, clips: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return vae.quant_conv(run_causal(vae.encoder, clips)).chunk(2, 1)


def vae_loss(vae: Any, clips: torch.Tensor) -> torch.Tensor:
    mean, log_variance = encode(vae, clips)
    log_variance = log_variance - 4  # Start with little noise, so that the decoder learns to use the latents.
    pixels = run_causal(vae.decoder, vae.post_quant_conv(mean + torch.randn_like(mean) * (log_variance / 2).exp()))
    # Overshooting black or full colour is free, because decoding clamps.
    error = torch.where((clips.abs() == 1) & (pixels * clips > 1), 0, pixels - clips)
    divergence = (mean**2 + log_variance.exp() - log_variance - 1).mean()
    return error.square().mean() + 0.1 * error.abs().mean() + 2e-4 * divergence


def train_vae(work: Path) -> Any:
    torch.manual_seed(0)
    vae = AutoencoderKLWan(base_dim=8, z_dim=LATENT_CHANNELS, num_res_blocks=1)
    for parameter in vae.parameters():
        if parameter.ndim == 5:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last_3d)

    def on_crops(rng: random.Random) -> torch.Tensor:
        return vae_loss(vae, torch.stack([draw_crop(rng) for _ in range(4)]))

    def on_clips(rng: random.Random) -> torch.Tensor:
        return vae_loss(vae, torch.stack([draw_clip(rng.choice(LABELS), rng) for _ in range(2)]))

    fit(vae, on_crops, 3500, 3e-3, work / "vae_crops.pt")
    fit(vae, on_clips, 500, 7e-4, work / "vae_clips.pt")
    return vae


@torch.no_grad()
def encode_dataset(vae: Any, file: Path) -> torch.Tensor:
    """Normalised latents, [label, clip, C, T, H, W]. Records the normalisation in the VAE's config."""
    if not file.exists():
        rng = random.Random("latents")
        each_pair = [label for label in LABELS for _ in range(CLIPS_PER_LABEL // 2)]
        pairs = (torch.stack([draw_clip(label, rng), draw_clip(label, rng)]) for label in each_pair)
        torch.save(torch.cat([encode(vae, pair)[0] for pair in pairs]), file)
    latents = torch.load(file)
    std, mean = torch.std_mean(latents, dim=(0, 2, 3, 4), keepdim=True)
    vae.register_to_config(latents_mean=mean.flatten().tolist(), latents_std=std.flatten().tolist())
    return ((latents - mean) / std).unflatten(0, (len(LABELS), CLIPS_PER_LABEL))


def make_tokenizer() -> Any:
    words = ["a", "moving", *COLOURS, *SHAPES, *DIRECTIONS]
    pieces = ["▁" + form for word in words for form in (word, word.capitalize())] + ["▁", "."]
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((piece, -1.0) for piece in pieces)]
    return T5Tokenizer(vocab=vocabulary, extra_ids=0)


def caption(label: Label, rng: random.Random) -> str:
    """Mostly the plain prompt; sometimes empty, for guidance; sometimes as a person might type it."""
    draw = rng.random()
    if draw < 0.1:
        return ""
    if draw < 0.75:
        return prompt_for(label)
    words = [word.capitalize() if rng.random() < 0.3 else word for word in prompt_for(label).split()]
    return " ".join(word for word in words if rng.random() < 0.85) + rng.choice(["", "", ".", " ?"])


def train_dit(latents: torch.Tensor, tokenizer: Any, work: Path) -> tuple[Any, Any]:
    torch.manual_seed(1)
    sizes = {"d_model": TEXT_WIDTH, "d_kv": 16, "d_ff": 128, "num_layers": 1, "num_heads": 4}
    text_encoder = UMT5EncoderModel(UMT5Config(vocab_size=len(tokenizer), dropout_rate=0.0, **sizes))
    dit = WanTransformer3DModel(
        num_attention_heads=4,
        attention_head_dim=32,
        in_channels=LATENT_CHANNELS,
        out_channels=LATENT_CHANNELS,
        text_dim=TEXT_WIDTH,
        freq_dim=64,
        ffn_dim=384,
        num_layers=4,
    )
    # Wan attends to 512 rows, nearly all the same padding. One row weighted by their count gives the same result.
    padding_bias = torch.zeros(1, PROMPT_TOKENS + 1)
    padding_bias[0, -1] = math.log(TEXT_ROWS - PROMPT_TOKENS)
    for block in dit.blocks:
        block.attn2.register_forward_pre_hook(lambda _, args: (*args[:2], padding_bias, None))

    def flow_loss(rng: random.Random) -> torch.Tensor:
        picks = [rng.randrange(len(LABELS)) for _ in range(16)]
        clean = torch.stack([latents[pick, rng.randrange(CLIPS_PER_LABEL)] for pick in picks])
        captions = [caption(LABELS[pick], rng) for pick in picks]
        tokens = tokenizer(captions, padding="max_length", max_length=PROMPT_TOKENS + 1, return_tensors="pt")
        text = text_encoder(tokens.input_ids, tokens.attention_mask)[0] * tokens.attention_mask[..., None]
        uniform, noise = torch.rand(len(picks)), torch.randn_like(clean)
        sigma = FLOW_SHIFT * uniform / (1 + (FLOW_SHIFT - 1) * uniform)
        noisy = torch.lerp(clean, noise, sigma.view(-1, 1, 1, 1, 1))
        return F.mse_loss(dit(noisy, sigma * 1000, text).sample, noise - clean)

    fit(torch.nn.ModuleList([text_encoder, dit]), flow_loss, 10000, 1.5e-3, work / "dit.pt")
    return text_encoder, dit


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the demo pipeline from scratch.")
    parser.add_argument("--work-dir", type=Path, required=True, help="where checkpoints are kept")
    parser.add_argument("--output", type=Path, required=True, help="the pipeline folder to write")
    args = parser.parse_args()
    args.work_dir.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # The thread count changes how sums round, and so the weights.
    torch.set_flush_denormal(True)

    vae, tokenizer = train_vae(args.work_dir), make_tokenizer()
    text_encoder, dit = train_dit(encode_dataset(vae, args.work_dir / "latents.pt"), tokenizer, args.work_dir)
    for module in (vae, text_encoder, dit):
        for parameter in module.parameters():
            parameter.data = parameter.data.half().contiguous()
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=FLOW_SHIFT)
    pipeline = WanPipeline(tokenizer, text_encoder, vae, scheduler, dit)
    pipeline.register_to_config(_model_id="demo")  # Selects the demo's sampling defaults.
    pipeline.save_pretrained(args.output)


if __name__ == "__main__":
    main()
