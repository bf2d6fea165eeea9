"""Tells from a transformer's tensors which model it is, and so which repository has the rest of its pipeline."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError, note
from ..io import networks
from ..io.checkpoint import Checkpoint
from ..io.networks import Kind, Network
from ..io.tensors import PICKLES, read_headers, read_metadata
from ..models.qwen_image import ZERO_COND_T_MARK
from ..options import EngineOptions

# A pipeline's networks besides its transformer, by their folders.
_WAN = {"text_encoder": networks.UMT5, "vae": networks.WAN_VAE}
_WAN_WITH_CLIP = {**_WAN, "image_encoder": networks.CLIP_VISION}
_WAN_WITH_EXPERTS = {"transformer_2": networks.WAN, **_WAN}
_QWEN_IMAGE = {"text_encoder": networks.QWEN_2, "vae": networks.WAN_VAE}
_WITH_QWEN_3 = {"text_encoder": networks.QWEN_3, "vae": networks.IMAGE_VAE}
_FLUX_1 = {"text_encoder": networks.CLIP_TEXT, "text_encoder_2": networks.T5, "vae": networks.IMAGE_VAE}
_FLUX_2 = {"text_encoder": networks.MISTRAL, "vae": networks.IMAGE_VAE}


class Release(NamedTuple):
    model_id: str
    repository: str
    parts: Mapping[str, Kind]
    is_gated: bool = False
    is_assumed: bool = True  # A fine-tune that has its base's repository is chosen only by name.

    def is_called(self, name: str) -> bool:
        return _plain(name) in (_plain(self.model_id), _plain(self.repository))


def _plain(name: str) -> str:
    return re.sub(r"(-fullattn|(?<=t2v-14b)-480p)?(-diffusers)?$|(?<=^longlive).*", "", name.lower().rpartition("/")[2])


def _wan(model_id: str, parts: Mapping[str, Kind] = _WAN) -> Release:
    return Release(model_id, f"Wan-AI/{model_id}-Diffusers", parts)


def _with_fastwan(model_id: str) -> list[Release]:
    base = _wan(model_id)
    return [base, base._replace(model_id=f"Fast{model_id}", is_assumed=False)]


def _flux(model_id: str, parts: Mapping[str, Kind], size: str = "") -> Release:
    return Release(model_id, f"black-forest-labs/{model_id}{size}", parts, is_gated=size != "-4B")


def _wan_releases(dit: Network, has_two_experts: bool, is_longlive: bool) -> list[Release]:
    width = dit.count(r"patch_embedding\.bias")
    patch = 4
    inputs = dit.count(r"patch_embedding\.weight") // max(width, 1) // patch
    outputs = dit.count(r"(head\.head|proj_out)\.bias") // patch
    if (inputs, outputs) == (48, 48):
        longlive = _wan("Wan2.2-TI2V-5B")._replace(model_id="longlive", is_assumed=is_longlive)
        base, fast = _with_fastwan("Wan2.2-TI2V-5B")
        return [base._replace(is_assumed=not is_longlive), fast, longlive]
    if (inputs, outputs) == (36, 16):
        if dit.count(r"img_emb\.emb_pos|condition_embedder\.image_embedder\.pos_embed"):
            return [Release("Wan2.1-FLF2V-14B-720P", "Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers", _WAN_WITH_CLIP)]
        if dit.count(r"(img_emb|condition_embedder\.image_embedder)\..*"):
            return [_wan(f"Wan2.1-I2V-14B-{size}", _WAN_WITH_CLIP) for size in ("480P", "720P")]
        return [_wan("Wan2.2-I2V-A14B", _WAN_WITH_EXPERTS)]
    if (inputs, outputs) == (16, 16):
        experts = _wan("Wan2.2-T2V-A14B", _WAN_WITH_EXPERTS)
        if has_two_experts:
            return [experts]
        return [*_with_fastwan("Wan2.1-T2V-14B"), experts] if width >= 5120 else _with_fastwan("Wan2.1-T2V-1.3B")
    return []


def _releases(dit: Network, file: Path, engine: EngineOptions) -> list[Release]:
    """Those whose transformer has such tensors."""
    if dit.kind is networks.WAN:
        return _wan_releases(dit, bool(engine.transformer_2_path), is_longlive_file(file))
    if dit.kind is networks.QWEN_IMAGE:
        first = Release("Qwen-Image", "Qwen/Qwen-Image", _QWEN_IMAGE)
        names = [f"Qwen-Image-{suffix}" for suffix in ("2512", "Edit", "Edit-2509", "Edit-2511")]
        later = [Release(name, f"Qwen/{name}", _QWEN_IMAGE, is_assumed=False) for name in names]
        return [later[-1]._replace(is_assumed=True)] if ZERO_COND_T_MARK in dit.shapes else [first, *later]
    if dit.kind is networks.Z_IMAGE:
        return [Release(name, f"Tongyi-MAI/{name}", _WITH_QWEN_3) for name in ("Z-Image", "Z-Image-Turbo")]
    embeds_guidance = dit.count(r"(guidance_in|\w+\.guidance_embedder)\..*")
    if dit.kind is networks.FLUX_1:
        kontext = _flux("FLUX.1-Kontext-dev", _FLUX_1)._replace(is_assumed=False)
        return [_flux("FLUX.1-dev", _FLUX_1), kontext] if embeds_guidance else [_flux("FLUX.1-schnell", _FLUX_1)]
    if embeds_guidance:
        return [_flux("FLUX.2-dev", _FLUX_2)]
    is_large = dit.count(r"(img_in|x_embedder)\.weight") >= 4096 * 128  # its width, by a token's channels
    return [_flux(name, _WITH_QWEN_3, "-9B" if is_large else "-4B") for name in ("FLUX.2-klein", "FLUX.2-klein-base")]


def is_longlive_file(file: Path) -> bool:
    """Its weights have TI2V's names and shapes, so only the way that its authors wrap them tells."""
    return file.suffix.lower() in PICKLES and read_metadata(file).get("container") == "generator"


def _chosen(releases: list[Release], model_id: str | None, label: str) -> Release:
    if model_id:
        # A base comes before its fine-tunes, so its repository's name means the base.
        if named := [release for release in releases if release.is_called(model_id)]:
            return named[0]
        known = " or ".join(release.model_id for release in releases)
        raise InputError(f"model_id (--model-id) is {model_id!r}, but {label} has the tensors of {known}")
    likely = [release for release in releases if release.is_assumed]
    # An editor has its base's tensors, and run as that it would take an image and quietly do something else with it.
    hints = re.findall("edit|kontext", re.sub("credit|edition", "", Path(label).name.lower()))
    editors = [release for release in releases if any(word in release.model_id.lower() for word in hints)]
    likely += [release for release in editors if release not in likely]
    if len(likely) > 1:
        choices = " or ".join(release.model_id for release in likely)
        has_experts = any("transformer_2" in release.parts for release in likely)
        hint = ", or give Wan2.2's low-noise expert as --transformer-2-path" if has_experts else ""
        raise InputError(f"{label} is {choices}, which have the same tensors; say which with --model-id{hint}")
    return likely[0]


def identify(engine: EngineOptions) -> tuple[str, EngineOptions]:
    """The repository for `engine.transformer_path`, and the options with all that follows from that file."""
    part = Checkpoint("demo").part("transformer", engine.transformer_path)  # Any base leads to the same files.
    files = part.files()
    held = networks.networks_in({key: tensor.shape for key, tensor in read_headers(files).items()})
    dit = next((network for network in held if network.kind in networks.TRANSFORMERS), None)
    if dit is None and held:
        raise InputError(f"{part.label} holds {networks.described(held)}, and no transformer that ditfuse knows")
    releases = _releases(dit, files[0], engine) if dit else []
    if not releases:
        raise InputError(
            f"{part.label} is not the transformer of a release that ditfuse knows by its tensors (Wan, LongLive, "
            "Qwen-Image, Z-Image, FLUX.1 or FLUX.2); give the pipeline that it belongs to as model_path (--model-path)"
        )
    release = _chosen(releases, engine.model_id, part.label)
    lacking = [name for name in release.parts if getattr(engine, f"{name}_path") is None]
    others = {network.kind for network in held} - {*networks.TRANSFORMERS}
    bundled = [name for name in lacking if release.parts[name] in others and len(files) == 1]
    note(_explanation(part.label, release, bundled, [name for name in lacking if name not in bundled]))
    paths: dict[str, Any] = {f"{name}_path": str(files[0]) for name in bundled}
    return release.repository, dataclasses.replace(engine, model_id=release.model_id, **paths)


def _explanation(label: str, release: Release, bundled: list[str], fetched: list[str]) -> str:
    text = f"{label} is run as {release.model_id}"
    text += "'s high-noise expert" if "transformer_2" in release.parts else ""
    text += f", with its own {', '.join(bundled)}" if bundled else ""
    text += f"; {release.repository} supplies the configs and the tokenizer"
    text += f", and the weights of {', '.join(fetched)}" if fetched else ", and no weights"
    if release.is_gated:
        text += ". That repository is gated: accept its licence on the Hub, and log in with `hf auth login`"
    return text
