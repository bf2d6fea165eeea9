"""A patched VAE decodes as diffusers' does, and leaves to diffusers whatever our decoders do not do."""

import copy
import functools
import io
import types

import diffusers
import pytest
import torch
import torch.nn.functional as F
from accelerate import cpu_offload, cpu_offload_with_hook
from diffusers.models.attention_processor import AttnProcessor
from diffusers.models.autoencoders import autoencoder_kl_wan
from diffusers.models.resnet import ResnetBlock2D
from peft import LoraConfig, inject_adapter_in_model
from tiny_models import check_fused, distance, originals_run
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ditfuse
from ditfuse import DitfuseWarning
from support.checkpoints import randomized

VIDEO = {"base_dim": 6, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1, "temperal_downsample": [False, True]}
WAN = {**VIDEO, "scale_factor_spatial": 4, "scale_factor_temporal": 2}


def stages(*widths):
    kinds = {"down_block_types": "DownEncoderBlock2D", "up_block_types": "UpDecoderBlock2D"}
    return {"block_out_channels": widths, **{name: [kind] * len(widths) for name, kind in kinds.items()}}


PICTURE = {**stages(6, 12), "norm_num_groups": 3, "latent_channels": 4, "layers_per_block": 1}


def flux(**options):
    return diffusers.AutoencoderKL(**PICTURE | options)


def shallow():
    return flux(**stages(6), layers_per_block=0, mid_block_add_attention=False)


def flux2():
    return diffusers.AutoencoderKLFlux2(**PICTURE)


def wan21():
    return diffusers.AutoencoderKLWan(**WAN)


def wan22():
    patches = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 8}
    return diffusers.AutoencoderKLWan(**WAN | patches, decoder_base_dim=8, is_residual=True)


def qwen_image():
    return diffusers.AutoencoderKLQwenImage(**VIDEO)


every_vae = pytest.mark.parametrize("make", [flux, flux2, wan21, wan22, qwen_image])
both_kinds = pytest.mark.parametrize("make", [flux, wan21])


@functools.cache
def built(make):
    plain = randomized(make())
    patched = copy.deepcopy(plain)
    assert [entry.path for entry in ditfuse.patch(patched).fused] == ["decoder"]
    return patched, plain


def pair(make):
    """A patched VAE and a plain one, which a test may change."""
    return copy.deepcopy(built(make))


def latents_for(vae, batch=1, frames=3, size=(3, 5)):
    time = (frames,) if isinstance(vae.decoder.conv_in, nn.Conv3d) else ()
    return torch.randn(batch, 4, *time, *size, generator=torch.Generator().manual_seed(0))


def decode(vae, latents=None):
    return vae.decode(latents_for(vae) if latents is None else latents).sample


def check_same(patched, plain, latents=None):
    check_fused(decode, patched, decode(plain, latents), latents=latents)


def reason(vae):
    return {entry.path: entry.detail for entry in ditfuse.patch(vae).skipped}["decoder"]


@every_vae
@pytest.mark.parametrize("batch", [1, 2])
def test_decoding(make, batch):
    patched, plain = built(make)
    latents = latents_for(plain, batch)
    before = latents.clone()
    expected = decode(plain, latents)
    with originals_run() as names:
        result = decode(patched, latents)
    assert not names
    assert distance(result, expected) < 5e-6
    assert (result.shape, result.dtype, result.stride()) == (expected.shape, expected.dtype, expected.stride())
    assert torch.equal(latents, before)


@both_kinds
def test_a_single_latent_pixel(make):
    patched, plain = built(make)
    check_same(patched, plain, latents_for(plain, size=(1, 1)))


@pytest.mark.parametrize("turned", ["weights", "latents"])
def test_channels_last_stays_so(turned):
    patched, plain = pair(flux)
    latents = latents_for(plain)
    if turned == "weights":
        patched, plain = (vae.to(memory_format=torch.channels_last) for vae in (patched, plain))
    else:
        latents = latents.contiguous(memory_format=torch.channels_last)
    check_same(patched, plain, latents)
    assert decode(patched, latents).stride() == decode(plain, latents).stride()


@both_kinds
def test_bf16_is_no_further_from_the_truth(make):
    patched, plain = (nn.Module.to(vae, torch.bfloat16) for vae in pair(make))
    latents = latents_for(plain, frames=2).bfloat16()
    with originals_run() as names:
        ours = decode(patched, latents)
    theirs = decode(plain, latents)
    truth = decode(plain.float(), latents.float())
    assert not names
    assert ours.dtype == torch.bfloat16
    assert distance(ours, truth) < 1.2 * distance(theirs, truth)


@pytest.mark.parametrize("make", [flux, wan22])
def test_tiles_and_slices(make):
    patched, plain = pair(make)
    latents = latents_for(plain, batch=2, frames=2, size=(3, 6))
    whole = decode(plain, latents)
    for vae in (patched, plain):
        vae.enable_slicing()
        if make is flux:
            vae.enable_tiling()
            vae.tile_sample_min_size, vae.tile_latent_min_size = 8, 4
        else:
            vae.enable_tiling(32, 32, 24, 24)
    check_same(patched, plain, latents)
    assert distance(decode(patched, latents), whole) > 1e-2


@pytest.mark.parametrize("make", [wan21, wan22])
@pytest.mark.parametrize("ours_first", [True, False])
def test_a_stream_can_change_hands_at_every_step(make, ours_first):
    patched, plain = built(make)
    mixed, alone = [None] * 40, [None] * 40
    for step, latents in enumerate(latents_for(plain, batch=2, frames=5).split((1, 1, 2, 1), 2)):
        places = [3], [3]
        vae = patched if step % 2 != ours_first else plain
        with originals_run() as names:
            result = vae.decoder(latents, mixed, places[0], step == 0)
        assert not names
        assert distance(result, plain.decoder(latents, alone, places[1], step == 0)) < 5e-6
        assert places[0] == places[1]


def test_calls_that_mean_something_else_run_the_original():
    patched, plain = built(wan22)
    latents = latents_for(plain, frames=1)
    assert torch.equal(*(vae.decoder(latents, first_chunk=True) for vae in (patched, plain)))
    assert torch.equal(*(vae.decoder(latents, [None] * 40, [0], first_chunk=False) for vae in (patched, plain)))


def circular(decoder):
    for layer in decoder.modules():
        if isinstance(layer, nn.Conv2d):
            layer.padding_mode = "circular"


def circular_sideways(decoder):
    def convolve(layer, x, weight, bias):
        return F.conv2d(F.pad(x, (1, 1, 0, 0), mode="circular"), weight, bias, padding=(1, 0))

    decoder.conv_in._conv_forward = types.MethodType(convolve, decoder.conv_in)


def lora(decoder):
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["conv1"], init_lora_weights=False), decoder)


def smaller_kernel(decoder):
    decoder.conv_out = nn.Conv2d(decoder.conv_out.in_channels, 3, 1)


def other_activation(decoder):
    decoder.mid_block.resnets[0].nonlinearity = nn.GELU()


def dropout(decoder):
    decoder.mid_block.resnets[0].dropout.train().p = 0.5


def hook(decoder):
    decoder.mid_block.resnets[1].norm2.register_forward_hook(lambda layer, inputs, output: 2 * output)


def processor(decoder):
    decoder.mid_block.attentions[0].set_processor(AttnProcessor())


def bilinear(decoder):
    decoder.up_blocks[0].upsamplers[0].resample[0].mode = "bilinear"


def norm_bias(decoder):
    decoder.norm_out.bias = nn.Parameter(torch.ones_like(decoder.norm_out.gamma))


CHANGES = [
    (flux, circular, "padding_mode='circular'"),
    (wan21, circular, "padding_mode='circular'"),
    (flux, circular_sideways, "conv_in has a convolution of its own"),
    (flux, lora, "conv1"),
    (flux, smaller_kernel, "kernel_size=(1, 1)"),
    (wan21, other_activation, "nonlinearity"),
    (flux, dropout, "dropout is dropping values"),
    (flux, hook, "norm2 has a hook"),
    (wan21, hook, "norm2 has a hook"),
    (flux, processor, "attention processor AttnProcessor"),
    (wan21, bilinear, "mode='bilinear'"),
    (wan21, norm_bias, "norm_out has a bias"),
]


@pytest.mark.parametrize("patch_first", [True, False], ids=["patched before", "patched after"])
@pytest.mark.parametrize(("make", "change", "words"), CHANGES)
def test_a_changed_decoder_runs_the_original(make, change, words, patch_first):
    patched, plain = pair(make)
    if not patch_first:
        ditfuse.unpatch(patched)
    results = []
    for vae in (patched, plain):
        torch.manual_seed(0)
        change(vae.decoder)
        if vae is patched:
            assert words in reason(vae)
        results.append(decode(vae, latents_for(vae, frames=1)))
    assert torch.equal(*results)


def test_it_is_fused_again_when_the_change_is_undone():
    patched, plain = pair(flux)
    layer = patched.decoder.conv_in
    method = layer._conv_forward
    circular_sideways(patched.decoder)
    assert distance(decode(patched), decode(plain)) > 1e-2
    layer._conv_forward = method
    check_same(patched, plain)
    ditfuse.unpatch(patched)
    ditfuse.patch(patched)
    check_same(patched, plain)


def test_other_configs():
    assert "GELU" in reason(flux(act_fn="gelu"))
    spatial = diffusers.VQModel(**stages(32), norm_type="spatial")
    assert "ResnetBlockCondNorm2D" in reason(spatial)
    check_same(*built(shallow))


def test_a_replaced_sdpa_is_called(monkeypatch):
    patched, plain = built(flux)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, k, v, **options: v)
    assert torch.equal(decode(patched), decode(plain))


@both_kinds
def test_autocast_and_mixed_dtypes_run_the_original(make):
    patched, plain = pair(make)
    latents = latents_for(plain, frames=1)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(decode(patched, latents), decode(plain, latents))
    for vae in (patched, plain):
        vae.decoder.mid_block.resnets[0].conv1.double()
        with pytest.raises(RuntimeError, match="type"):
            decode(vae, latents)


@both_kinds
@pytest.mark.parametrize("trained", ["the weights", "the latents"])
def test_gradients_equal_the_originals(make, trained):
    def gradients(vae):
        vae.requires_grad_(trained == "the weights")
        latents = latents_for(vae, frames=2).requires_grad_(trained == "the latents")
        with torch.enable_grad():
            leaves = [t for t in (latents, *vae.decoder.parameters()) if t.requires_grad]
            return torch.autograd.grad(decode(vae, latents).square().sum(), leaves)

    torch.testing.assert_close(*map(gradients, pair(make)), rtol=0, atol=0)


def test_offloading():
    patched, plain = pair(flux)
    cpu_offload_with_hook(patched, "cpu")
    check_same(patched, plain)
    patched, plain = pair(flux)
    cpu_offload(patched, torch.device("cpu"))
    assert torch.equal(decode(patched), decode(plain))


@both_kinds
def test_unpatch_and_pickle_give_the_original(make):
    patched, plain = pair(make)
    file = io.BytesIO()
    torch.save(patched, file)
    assert b"ditfuse" not in file.getvalue()
    file.seek(0)
    ditfuse.unpatch(patched)
    assert vars(patched.decoder).keys() == vars(plain.decoder).keys()
    expected = decode(plain)
    assert torch.equal(decode(patched), expected)
    assert torch.equal(decode(torch.load(file, weights_only=False)), expected)


def test_a_copy_decodes_with_its_own_weights():
    patched, plain = pair(flux)
    for vae in (patched, plain):
        vae.decoder.conv_out.bias += 1
    check_same(patched, plain)
    check_same(*built(flux))


@pytest.mark.parametrize("make", [shallow, *(pytest.param(make, marks=pytest.mark.slow) for make in (flux, wan22))])
def test_it_compiles_whole(make):
    patched, plain = pair(make)
    graphs = []
    torch.compiler.reset()
    patched.decoder.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert distance(decode(patched), decode(plain)) < 5e-6
    assert graphs
    assert all("ditfuse" in code for code in graphs)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (flux, ResnetBlock2D),
        (wan21, autoencoder_kl_wan.WanAttentionBlock),
        (wan22, autoencoder_kl_wan.WanResample),
    ],
)
def test_the_trial_notices_other_maths(monkeypatch, make, kind):
    original = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: 1.01 * original(*args, **kwargs))
    vae = make()
    with pytest.warns(DitfuseWarning, match="its maths is not what we fuse"):
        assert not ditfuse.patch(vae).fused


def test_the_trial_notices_another_cache(monkeypatch):
    monkeypatch.setattr(autoencoder_kl_wan, "CACHE_T", 1)
    with pytest.warns(DitfuseWarning, match="left unpatched"):
        assert not ditfuse.patch(wan21()).fused


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, kinds, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.size = max(self.size, result.numel())
        return result


def test_the_trial_needs_neither_real_weights_nor_real_widths():
    with torch.device("meta"):
        vae = flux(**stages(128, 256, 512, 512), norm_num_groups=32, latent_channels=16)
    with LargestTensor() as largest:
        report = ditfuse.patch(vae.decoder)
    assert (len(report.fused), len(report.skipped)) == (1, 0)
    assert 0 < largest.size < 20_000  # A real layer has 2,359,296 weights.
