"""LongLive's loop written the slow, literal way, on diffusers' Wan model: lists of frames that really shift."""

import torch
from diffusers import UniPCMultistepScheduler


def fake_quantised(x):
    grid, scale = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), x.abs().max() / 1536
    groups, tries = x.reshape(-1, 16), []
    for top in (6, 4):
        step = (groups.abs().amax(1, keepdim=True) / (top * scale)).to(torch.float8_e4m3fn).float() * scale
        # argmin takes the first of a tie, so the even codes go first.
        evens_first = grid[[0, 2, 4, 6, 1, 3, 5, 7]]
        nearest = evens_first[((groups.abs() / step).nan_to_num(posinf=0)[..., None] - evens_first).abs().argmin(-1)]
        tries.append(nearest * step * groups.sign())
    six, four = ((values - groups).square().sum(1, keepdim=True) for values in tries)
    return torch.where(four < six, tries[1], tries[0]).view(x.shape)


def turned(x, times, rows, columns):
    side, places = (
        x.shape[-1] // 6 * 2,
        torch.cartesian_prod(*(torch.tensor(list(a)).double() for a in (times, range(rows), range(columns)))),
    )
    widths = x.shape[-1] - 2 * side, side, side
    angles = torch.cat([places[:, [i]] * 1e4 ** -(torch.arange(0, n, 2) / n).double() for i, n in enumerate(widths)], 1)
    pairs = torch.view_as_complex(x.double().unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.polar(angles * 0 + 1, angles)[:, None]).flatten(-2).float()


@torch.no_grad()
def rollout(model, noise, texts, cuts, o, negative=None, image=None, quantise=False):
    """noise is [1, C, F, H, W], `texts` has each block's [1, 512, C], and `o` the options."""
    grid, size, sink = (noise.shape[3] // 2, noise.shape[4] // 2), o.num_frame_per_block, o.sink_size
    past, pin, shot, made, now = [], None, 0, [], {}

    def attention(attn, x, *_):
        q, k, v = (
            t.unflatten(2, (attn.heads, -1))
            for t in (attn.norm_q(attn.to_q(x)), attn.norm_k(attn.to_k(x)), attn.to_v(x))
        )
        if not o.use_relative_rope:
            q, k = turned(q, now["times"], *grid), turned(k, now["times"], *grid)
        kept = (fake_quantised(t) if quantise else t for t in (k, v))
        for frame, *pair in zip(now["frames"], *(t.chunk(len(now["frames"]), 1) for t in kept), strict=True):
            frame[attn, now["branch"]] = pair
        keys = torch.cat(
            [frame[attn, now["branch"]][0] for frame in past] + [k - k.mean(-1, keepdim=True) * quantise], 1
        )
        values = torch.cat([frame[attn, now["branch"]][1] for frame in past] + [v], 1)
        if o.use_relative_rope:
            places = [j * o.t_scale for j in range(len(past) + len(now["frames"]))]
            q, keys = turned(q, places[len(past) :], *grid), turned(keys, places, *grid)
        y = torch.nn.functional.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, keys, values)))
        return attn.to_out[0](y.transpose(1, 2).flatten(2))

    def velocity(x, timestep, text):
        steps = torch.full((x.shape[2], grid[0] * grid[1]), float(timestep))
        if image is not None and not made:
            x[:, :, :1], steps[0] = image, 0
        both = [
            now.update(branch=n) or model(x, steps.view(1, -1), c).sample
            for n, c in enumerate((text, negative))
            if c is not None
        ]
        return both[-1] + o.guidance_scale * (both[0] - both[-1])

    for block in model.blocks:
        block.attn1.set_processor(attention)
    for text, cut in zip(texts, cuts, strict=True):
        first = sum(x.shape[2] for x in made)
        count, shot = 1 if o.independent_first_frame and image is None and not made else size, shot + cut
        protected = sink + pin[1] if pin and pin[0] == sink else sink
        excess = max(0, len(past) + count - o.local_attn_size)
        past = (
            past[:-excess]
            if excess and protected + excess > len(past)
            else past[:protected] + past[protected + excess :]
        )
        if pin and pin[0] >= protected:
            pin = (pin[0] - excess, pin[1]) if pin[0] >= excess else None
        now["frames"] = [{} for _ in range(count)]
        now["times"] = [(first + f + shot * o.multi_shot_rope_offset) * o.t_scale for f in range(count)]
        scheduler = UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=o.flow_shift
        )
        scheduler.set_timesteps(
            sigmas=0.999 * (1 - torch.arange(o.num_inference_steps) / o.num_inference_steps).numpy()
        )
        x = noise[:, :, first : first + count].clone()
        for timestep in scheduler.timesteps:
            x = scheduler.step(velocity(x, timestep, text), timestep, x).prev_sample
        if cut and o.shot_clean_recache:
            past, pin = past[:sink], None
        velocity(x, 0, text)
        made.append(x)
        if cut and o.multi_shot_sink and sink:
            pin = len(past), min(sink, count)
        past += now["frames"]
    return torch.cat(made, 2)
