"""Runs each stage of a request on the meta device, at the released sizes, and counts its memory."""

import dataclasses
import functools
import warnings
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from ditfuse.io.stored import Stored
from ditfuse.models import ming_thinker
from ditfuse.options import EngineOptions, parse_options
from ditfuse.pipelines import open_pipeline
from ditfuse.pipelines.editing import EditingFamily, Encoded
from ditfuse.runtime import device as devices
from ditfuse.runtime import memory
from ditfuse.runtime.component import Placement
from ditfuse.runtime.family import Sampled
from ditfuse.runtime.loras import Loras
from ditfuse.runtime.offload import WeightGroup

from . import inside
from .families import picture
from .released_sizes import LiveBytes

META = torch.device("meta")


def _fused_attention(query, key, value, *arguments, **options):
    """A GPU's kernels hold no scores, and the meta device's fallback would."""
    return query.new_empty(*query.shape[:-1], value.shape[-1])


def _even_routing(route):
    tokens = torch.empty(len(route.experts) // 2, dtype=torch.int64, device=META)
    return dict.fromkeys(range(2), (tokens, torch.empty(len(tokens), 1, device=META)))


def _to_host(tensor):
    return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape) if tensor.is_meta else tensor


class Counted:
    def __init__(self, name, folder, flags=None, **given):
        model_id = "longlive" if name == "longlive" else None
        engine = parse_options(EngineOptions(device="cpu", model_id=model_id), flags or {})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.pipeline = pipeline = open_pipeline(folder, engine)
            self.family = family = pipeline.family
            given = {"height": family.defaults.height, "width": family.defaults.width, **given}
            if not isinstance(family, EditingFamily):
                given |= {"image_path": picture()} if "image_path" in family.own_options else {}
            elif not family.takes_references:  # Redrawing adds a stage, and changes no other.
                given |= {"image_path": picture(1024, 1024), "strength": 1}
            given |= {"height": 720, "width": 1280} if name == "wan2.1-i2v" else {}
            given |= {"true_cfg_scale": 2} if name == "flux.1-dev" else {}
            self.request = pipeline.check(["a tale " * 90], **given)
            self._tokens = family.tokenize(self.request.prompts[0])
        pipeline._runner.verify(self.request)

    def estimates(self, tiled):
        return memory.activation_bytes(self.family, self.request.options, self.request, self.pipeline.degrees, tiled)

    def plan(self, free, host=128 * 2**30):
        """For a GPU with so many bytes free."""
        with (
            mock.patch.object(self.pipeline.weights, "device", torch.device("cuda", 0)),
            mock.patch.object(devices, "free_device_bytes", lambda _: free),
            mock.patch.object(devices, "free_host_bytes", lambda: host),
        ):
            return self.pipeline._runner.plan(self.request, Loras()).plan

    def peaks(self, tiled, placements=None):
        """Each stage's, where `tiled` names those with tiles. The weights count only if they have `placements`."""
        weights = self.pipeline.weights
        for component in weights:
            component.device = META
            quantization = self.request.options.quantization if component.spec.is_dit else None
            mode = placements[component.spec.name].mode if placements else "resident"
            component.configure(quantization, component.deltas, Placement(mode))
        with (
            mock.patch.object(self.family, "device", META),
            mock.patch.object(WeightGroup, "fill", lambda group, buffer: buffer),
            mock.patch.object(Stored, "read", lambda stored: torch.zeros(stored.shape)),
            mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", _fused_attention),
            mock.patch.object(torch.Tensor, "cpu", _to_host),
            mock.patch.object(ming_thinker.Route, "by_expert", _even_routing),
            self.pipeline._runner.working("counting"),
            LiveBytes() as counter,
        ):
            for component in weights:
                component.stage()
            base = 0 if placements else counter.now
            peaks = {}
            for stage in self._stages(tiled):
                peaks[stage] = max(peaks.get(stage, 0), counter.peak - base)
                counter.peak = 0
        for component in weights:
            component.release()
        return peaks

    def _stages(self, tiled):
        """Yields each stage's name after it has run."""
        family, weights, request = self.family, self.pipeline.weights, self.request
        options = request.options
        if hasattr(family, "encoders"):
            family.encoders._device = META
        text = tree_map_only(torch.Tensor, _to_host, next(iter(family.encode(weights, [self._tokens]))))
        yield "text_encoder"
        image = None
        if request.images:
            # Its memory is the same from the second latent frame on.
            short = request._replace(options=dataclasses.replace(options, num_frames=9))
            family.encode_images(weights, short, "vae_encoder" in tiled)
            yield "vae_encoder"
            image = self._image_encoding()
        sampler = inside.sampling(self.pipeline, options, dict.fromkeys(("cat", options.negative_prompt), text), image)
        histories = {} if family.is_causal else None
        with mock.patch.object(family, "scheduler", functools.partial(_first_steps, family.scheduler)):
            for event in family.sample(sampler):
                if isinstance(event, Sampled):
                    yield "dit"
                    latents = event.latents["visual"][0]
                    clip = latents.view(len(latents), -1, *latents.shape[-2:])[:, :3]
                    for pixels in weights.use(family.vae)[0].decode(clip, histories, "vae" in tiled):
                        _ = pixels.float().mul(0.5).to(torch.uint8) if pixels.is_meta else None
                        del pixels, _
                    if "audio" in event.latents:
                        family.decode_audio(weights, event.latents["audio"], options)
                    yield "vae"

    def _image_encoding(self):
        family = self.family
        if isinstance(family, EditingFamily):
            options = family.defaults if family.takes_references else self.request.options
            latents = torch.zeros(()).expand(family.latent_shapes(options)["visual"])
            return Encoded([latents]) if family.takes_references else Encoded([], (latents, latents))
        _, channels, frames, *size = family.latent_shapes(self.request.options)["visual"]
        shape = (1, channels + 4, frames, *size) if family.needs_image else (1, channels, 1, *size)
        latents = torch.zeros(()).expand(shape)
        seen = torch.zeros(1, 257, 1280) if getattr(family, "image_encoder", None) else None
        return (latents, seen) if type(family).__name__ == "Wan" else latents


def _first_steps(make, options):
    """Every step's modulation is still tabled, but only the first three steps are taken."""
    scheduler = make(options)

    class Short(torch.Tensor):
        def __getitem__(self, index):
            return self if index == slice(0, None) else self.as_subclass(torch.Tensor)[index]

        def __iter__(self):
            return iter(self.as_subclass(torch.Tensor)[:3])

    scheduler.timesteps = scheduler.timesteps.as_subclass(Short)
    return scheduler
