"""diffusers' VAE decoders for Wan, Qwen-Image and the FLUX and Stable Diffusion families, run by `models.vae`."""

import dataclasses
import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from ..models.vae import image, wan
from ..models.vae.base import History
from ..ops._private import torch_sdpa
from ._recipe import BATCH, Draw, Recipe, forward_owners
from ._trial import _settings

_FUSES = "norm + SiLU, channels last, upsampling in its convolution"
# What diffusers caches for an upsampler in time after the first frame, which passes it by.
_PASSED = "Rep"
# diffusers' default for `feat_idx` is one list for all calls, which is the original's to count in.
_NO_INDEX = [0]
# A twin's narrowest layer, and the groups in its norms.
_TWIN_WIDTH = 4
_TWIN_GROUPS = 2

# The layers that our decoders stand for, each with the settings that they take for granted.
_CONVOLUTION = {"groups": 1, "padding_mode": "zeros"}
_TORCH_LAYERS: dict[type, dict[str, Any]] = {
    nn.Conv2d: {**_CONVOLUTION, "stride": (1, 1), "dilation": (1, 1)},
    nn.GroupNorm: {"affine": True},
    **{kind: {} for kind in (nn.Linear, nn.SiLU, nn.Dropout, nn.Identity, nn.Sequential, nn.ModuleList)},
}
_WAN_LAYERS: dict[str, dict[str, Any]] = {
    "CausalConv3d": {**_CONVOLUTION, "stride": (1, 1, 1), "dilation": (1, 1, 1), "padding": (0, 0, 0)},
    "RMS_norm": {"channel_first": True},
    "Upsample": {"scale_factor": (2.0, 2.0), "mode": "nearest-exact"},
    **{name: {} for name in ("MidBlock", "UpBlock", "ResidualUpBlock", "ResidualBlock", "AttentionBlock", "Resample")},
}
_DIFFUSERS_LAYERS: dict[str, dict[str, Any]] = {
    **{family + name: settings for family in ("Wan", "QwenImage") for name, settings in _WAN_LAYERS.items()},
    **{name: {} for name in ("DupUp3D", "UNetMidBlock2D", "UpDecoderBlock2D")},
    "ResnetBlock2D": {"output_scale_factor": 1, "upsample": None, "downsample": None, "time_emb_proj": None},
    "Upsample2D": {"interpolate": True, "use_conv": True, "norm": None},
    "Attention": {"heads": 1, "residual_connection": True, "rescale_output_factor": 1, "norm_q": None, "norm_k": None},
}
# Frames, rows and columns, by the layer's name. Every other kernel is 3 each way.
_KERNELS = {"conv_shortcut": (1, 1, 1), "to_qkv": (1, 1, 1), "proj": (1, 1, 1), "time_conv": (3, 1, 1)}


def _expected_settings(name: str, layer: Any) -> dict[str, Any] | None:
    """None for a layer that we do not know."""
    settings = _TORCH_LAYERS.get(type(layer), _DIFFUSERS_LAYERS.get(type(layer).__name__))
    if settings is None:
        return None
    kernel = _KERNELS.get(name, (3, 3, 3))
    frames, rows, columns = (size // 2 for size in kernel)
    if isinstance(layer, nn.Conv2d):
        return {**settings, "kernel_size": kernel[1:], "padding": (rows, columns)}
    if isinstance(layer, nn.Conv3d):
        return {**settings, "kernel_size": kernel, "_padding": (columns, columns, rows, rows, 2 * frames, 0)}
    if "gamma" in layer._parameters:
        return {**settings, "scale": layer.gamma.shape[0] ** 0.5, "bias": 0}
    return settings


def _difference(name: str, layer: Any) -> str | None:
    """What sets a layer apart from the one that our decoders stand for."""
    settings = _expected_settings(name, layer)
    if settings is None:
        return f"is a {type(layer).__module__}.{type(layer).__name__}"
    for key, expected in settings.items():
        value = getattr(layer, key, None)
        if isinstance(value, (Tensor, nn.Module)):
            return f"has a {key}"
        if value != expected:
            return f"has {key}={value!r}"
    # Tools for seamless tiles replace this.
    if "_conv_forward" in layer.__dict__ and not _is_torch_convolution(layer):
        return "has a convolution of its own"
    if isinstance(layer, nn.Dropout) and layer.training and layer.p > 0:
        return "is dropping values"
    if hasattr(layer, "processor") and type(layer.processor).__name__ != "AttnProcessor2_0":
        return f"has the attention processor {type(layer.processor).__name__}"
    return None


def _is_torch_convolution(layer: Any) -> bool:
    """Putting the method back leaves it on the instance."""
    return getattr(layer._conv_forward, "__func__", None) is type(layer)._conv_forward


def _unless(decoder: Any) -> str | None:
    if nn.functional.scaled_dot_product_attention is not torch_sdpa():
        return "scaled_dot_product_attention has been replaced"
    for path, layer in decoder.named_modules():
        if path and (difference := _difference(path.split(".")[-1], layer)):
            return f"its {path} {difference}"
    return None


def _takes(decoder: nn.Module, x: Tensor, axes: int) -> bool:
    """The original has its own rules for mixed dtypes, and its own errors for the rest."""
    if x.ndim != axes or x.numel() == 0 or torch.is_autocast_enabled(x.device.type):
        return False
    return all(type(p) is nn.Parameter and p.dtype == x.dtype and p.device == x.device for p in decoder.parameters())


def _is_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def _picture(decoder: Any, sample: Tensor, latent_embeds: Tensor | None = None) -> Tensor | None:
    if latent_embeds is not None or not _takes(decoder, sample, 4):
        return None
    pixels = torch.cat([image.run_decoder(decoder, z) for z in sample.movedim(1, -1).split(1)]).movedim(-1, 1)
    # The original's attention turns a batch channels-last, and a CPU's group norm keeps the layout that it is given.
    turned = len(sample) > 1 and decoder.mid_block.attentions[0] is not None
    if _is_channels_last(decoder.conv_out.weight) or (sample.is_cpu and (turned or _is_channels_last(sample))):
        return pixels
    return pixels.contiguous()


def _remembering(decoder: nn.Module) -> list[Any]:
    """The convolutions that have a place in the cache, in its order."""
    return [layer for layer in decoder.modules() if isinstance(layer, nn.Conv3d) and layer.kernel_size[0] > 1]


def _continues(entry: Any, x: Tensor) -> bool:
    if isinstance(entry, Tensor):
        return entry.ndim == 5 and len(entry) == len(x) and entry.shape[2] <= 2
    return entry == _PASSED


def _wan(
    decoder: Any, x: Tensor, feat_cache: Any = None, feat_idx: list[int] = _NO_INDEX, first_chunk: bool = False
) -> Tensor | None:
    """The cache stays as diffusers keeps it, so the original can take over at any frame, and hand back."""
    if type(feat_cache) is not list or feat_idx is _NO_INDEX or not _takes(decoder, x, 5):
        return None
    layers = _remembering(decoder)
    places = range(feat_idx[0], feat_idx[0] + len(layers))
    if places.stop > len(feat_cache):
        return None
    starts = all(feat_cache[place] is None for place in places)
    if not starts and not all(_continues(feat_cache[place], x) for place in places):
        return None
    # Wan2.2's shortcuts go by the flag, and its other layers by the cache.
    if hasattr(decoder.up_blocks[0], "avg_shortcut") and bool(first_chunk) != starts:
        return None

    histories: list[History] = [{} for _ in range(len(x))]
    for place, layer in zip(places, layers, strict=True):
        if isinstance(feat_cache[place], Tensor):
            for number, history in enumerate(histories):
                history[layer] = feat_cache[place][number].movedim(0, -1)
            feat_cache[place] = None  # So that the old frames are freed as the new ones come.
    clips = [wan.run_decoder(decoder, z, history) for z, history in zip(x.movedim(1, -1), histories, strict=True)]
    for place, layer in zip(places, layers, strict=True):
        feat_cache[place] = _cache_entry(layer, histories, starts)
    feat_idx[0] = places.stop
    return _batched(clips).contiguous()


def _qwen_image(decoder: Any, x: Tensor, feat_cache: Any = None, feat_idx: list[int] = _NO_INDEX) -> Tensor | None:
    return _wan(decoder, x, feat_cache, feat_idx)


def _cache_entry(layer: nn.Module, histories: list[History], starts: bool) -> Tensor | str:
    if layer not in histories[0]:
        return _PASSED
    frames = _batched([history.pop(layer) for history in histories])
    if starts or frames.shape[2] == 2:
        return frames
    return torch.cat([torch.zeros_like(frames), frames], 2)  # An upsampler's first frame follows zeros.


def _batched(clips: list[Tensor]) -> Tensor:
    """From [T, H, W, C] each to [B, C, T, H, W]. A single one is not copied."""
    return (clips[0][None] if len(clips) == 1 else torch.stack(clips)).movedim(-1, 1)


def _narrow_twin(decoder: Any, draw: Draw) -> nn.Module:
    """Wan2.2's decoder has half a billion weights. Its twin keeps only the ratios between their widths."""
    unit = math.gcd(*(len(p) for name, p in decoder.named_parameters() if "norm" in name))

    def narrow(width: int) -> int:
        return width if width % unit else width // unit * min(unit, _TWIN_WIDTH)

    def twin_of(module: Any) -> nn.Module:
        twin = object.__new__(type(module))
        nn.Module.__init__(twin)
        vars(twin).update(_settings(module), training=False)
        vars(twin).pop("_conv_forward", None)  # It is bound to the real layer.
        for name in ("in_channels", "out_channels", "channels"):
            if isinstance(width := vars(twin).get(name), int):
                setattr(twin, name, narrow(width))
        for name, p in module._parameters.items():
            twin._parameters[name] = None if p is None else _random(draw, [*map(narrow, p.shape[:2]), *p.shape[2:]])
        for name, child in module._modules.items():
            twin._modules[name] = None if child is None else twin_of(child)
        if hasattr(module, "processor"):
            twin.processor = module.processor
        if "gamma" in twin._parameters:
            twin.scale = len(twin.gamma) ** 0.5
        if isinstance(twin, nn.GroupNorm):
            twin.num_groups = math.gcd(len(twin.weight), _TWIN_GROUPS)
            twin.eps = twin.eps**0.1  # Large enough for its place in the formula to matter.
        return twin

    return twin_of(decoder)


def _random(draw: Draw, shape: list[int]) -> nn.Parameter:
    """Scaled so that no branch drowns another."""
    return nn.Parameter(draw(*shape) / math.prod(shape[1:]) ** 0.5 / 2)


def _picture_samples(decoder: Any, draw: Draw) -> list[dict[str, Any]]:
    return [{"sample": draw(BATCH, decoder.conv_in.in_channels, 3, 4)}]


def _video_samples(decoder: Any, draw: Draw, flagged: bool = True) -> list[dict[str, Any]]:
    """A video's first three steps, each with the cache that the original left."""
    cache: list[Any] = [None] * len(_remembering(decoder))
    samples = []
    for step, frames in enumerate((1, 1, 2)):
        x = draw(BATCH, decoder.conv_in.in_channels, frames, 2, 3)
        flag = {"first_chunk": step == 0} if flagged else {}
        samples.append({"x": x, "feat_cache": list(cache), "feat_idx": [0], **flag})
        if step < 2:
            type(decoder).forward(decoder, x, cache, [0], **flag)
    return samples


_PICTURE = Recipe(
    _FUSES, _picture, _picture_samples, unless=_unless, any_axes=True, can_be_traced=False, twin=_narrow_twin
)
_WAN = dataclasses.replace(_PICTURE, forward=_wan, samples=_video_samples)
_QWEN_IMAGE = dataclasses.replace(_WAN, forward=_qwen_image, samples=functools.partial(_video_samples, flagged=False))
# Much else is called Decoder, so that one goes by its full name.
_DECODERS = {
    "diffusers.models.autoencoders.vae.Decoder": _PICTURE,
    "WanDecoder3d": _WAN,
    "QwenImageDecoder3d": _QWEN_IMAGE,
}


@functools.cache
def _inlining(recipe: Recipe, paths: tuple[str, ...]) -> Recipe:
    """Cached, so that decoders that are alike share a trial."""
    return dataclasses.replace(recipe, inlines=paths)


def recipes_for(module: nn.Module) -> tuple[Recipe, ...]:
    for owner in forward_owners(module):
        if recipe := _DECODERS.get(owner.__name__) or _DECODERS.get(f"{owner.__module__}.{owner.__name__}"):
            return (_inlining(recipe, tuple(path for path, _ in module.named_modules(remove_duplicate=False) if path)),)
    return ()
