"""Ways into a pipeline that users have no need of."""

import torch

from ditfuse.runtime.family import Sampled
from ditfuse.runtime.memory import Planner
from ditfuse.runtime.request import Request
from ditfuse.runtime.sampling import Sampling


def dit_of(pipeline):
    return pipeline.weights[pipeline.family.dit.name]


def vae_of(pipeline):
    return pipeline.weights[pipeline.family.vae.name]


def encode(pipeline, *prompts):
    """One prompt's encoding, or a list of several."""
    with pipeline._runner.working("testing"):
        found = pipeline._runner.prompts.encode(prompts, Request(list(prompts), pipeline.defaults))
    return [found[prompt] for prompt in prompts] if len(prompts) > 1 else found[prompts[0]]


def sampling(pipeline, options, texts, image=None, prompt="cat"):
    """A sampler for text and an image that are already encoded."""
    runner = pipeline._runner
    return Sampling(pipeline.family, runner.weights, runner.mesh, prompt, options, (texts, image), lambda *_: None)


def sampled(pipeline, sampler):
    """The output's latents."""
    with pipeline._runner.working("testing"):
        parts = [event.latents["visual"] for event in pipeline.family.sample(sampler) if isinstance(event, Sampled)]
    return torch.cat(parts, 2)


def place_encoders(monkeypatch, mode):
    """No flag asks for one way of offloading an encoder and not the other."""
    allowed = Planner._allowed_modes
    monkeypatch.setattr(
        Planner, "_allowed_modes", lambda self, kind: [mode] if "encoder" in kind else allowed(self, kind)
    )
