"""Small results of every family, recorded from ditfuse's own code. They are not the authors' or diffusers' results.

They were made while ditfuse equalled diffusers and passed the authors' cases, so a clone that lacks those cases still
notices a changed formula. `python -m support.recorded CASE...`, in tests/, records those cases anew: only do that when
a result has been corrected on purpose, and the tests marked `reference` pass.
"""

import math
import sys
import tempfile
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import ditfuse

from . import families, ming, systems

FILE = Path(__file__).parents[1] / "parity/recorded.safetensors"
PROMPT = 'a cat named "Fu"'
_POSITIVE = ("gamma", "alpha", "running_var")
_SAVERS = {"mova": systems.save_mova, "longlive": systems.save_longlive, "ming": ming.save_ming}

# Each case's family and request.
CASES = {
    **{name: (name, families.guided_request(name)) for name in families.FAMILIES},
    "mova": ("mova", systems.MOVA),
    "ming": ("ming", ming.REQUEST),
    "longlive": ("longlive", systems.LONGLIVE),
    "longlive-guided-from-an-image": (
        "longlive",
        {**systems.LONGLIVE, "guidance_scale": 2, "image_path": families.picture(), "use_relative_rope": True},
    ),
}


def _drawn(name, like):
    if not isinstance(like, torch.Tensor) or not like.is_floating_point():
        return like
    values = torch.randn(like.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if name.endswith(_POSITIVE) or (name.endswith("weight") and like.ndim == 1):
        return (1 + 0.3 * values).abs()
    if like.ndim == 1:
        return 0.2 * values
    quiet = 4 if "audio_vae" in name else 1  # Or tanh would flatten the sound.
    return values / math.sqrt(like[0].numel()) / quiet


def _redrawn(prefix, content):
    if isinstance(content, dict):
        return {key: _redrawn(f"{prefix}.{key}", value) for key, value in content.items()}
    return _drawn(prefix, content)


def checkpoint(family, folder):
    """Each tensor is drawn from its own name, so that it does not depend on how a library initialises its modules."""
    folder.mkdir(parents=True)
    with torch.random.fork_rng([]):
        _SAVERS[family](folder) if family in _SAVERS else families.save(family, folder)
    for file in folder.rglob("*.safetensors"):
        save_file(_redrawn(str(file.relative_to(folder)), load_file(file)), file)
    for file in folder.rglob("*.pt"):
        torch.save(_redrawn(str(file.relative_to(folder)), torch.load(file)), file)
    return folder


def results(case, folder):
    return generated(case, checkpoint(CASES[case][0], folder / case))


def generated(case, folder):
    family, request = CASES[case]
    engine = {"transformer_path": folder / "longlive.pt"} if family == "longlive" else {}
    with ditfuse.load(folder, dit_precision="fp32", device="cpu", **engine) as pipeline:
        output = pipeline.generate(PROMPT, **request)
    found = {"latents": output.latents, "frames": torch.from_numpy(output.frames[::4, ::4, ::4].copy())}
    if output.audio is not None:
        found["audio"] = torch.from_numpy(output.audio[:, ::16].copy())
    return found


if __name__ == "__main__":
    # Copies, since the file that they are mapped from is about to be written over.
    tensors = {key: tensor.clone() for key, tensor in load_file(FILE).items()}
    with tempfile.TemporaryDirectory() as root:
        for case in sys.argv[1:] or CASES:
            tensors |= {f"{case}/{part}": tensor.contiguous() for part, tensor in results(case, Path(root)).items()}
    save_file(tensors, FILE)
