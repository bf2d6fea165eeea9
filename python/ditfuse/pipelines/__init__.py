"""One file for each family of models, and the table that finds it."""

import collections
import functools
import importlib
import os
from pathlib import Path
from typing import Any

from ..errors import InputError, note
from ..io.checkpoint import Checkpoint
from ..options import EngineOptions, engine_options, label, parse_value
from ..options.parsers import nonblank
from ..runtime import torch_settings
from ..runtime.device import choose_device
from ..runtime.distributed.degrees import asks_for_ranks
from ..runtime.distributed.mesh import launched
from ..runtime.interface import Backend, NativeRunner
from ..runtime.pipeline import Pipeline
from ..runtime.warmup import warm_up
from .identify import identify, is_longlive_file

# The _class_name in model_index.json, and the module and class that serve it.
FAMILIES = {
    "WanPipeline": ("wan", "Wan"),
    "WanImageToVideoPipeline": ("wan", "Wan"),
    "WanDMDPipeline": ("wan", "Wan"),
    "QwenImagePipeline": ("qwen_image", "QwenImage"),
    "QwenImageImg2ImgPipeline": ("qwen_image", "QwenImage"),
    "QwenImageInpaintPipeline": ("qwen_image", "QwenImage"),
    "QwenImageEditPipeline": ("qwen_image_edit", "QwenImageEdit"),
    "QwenImageEditInpaintPipeline": ("qwen_image_edit", "QwenImageEdit"),
    "QwenImageEditPlusPipeline": ("qwen_image_edit", "QwenImageEdit"),
    "ZImagePipeline": ("z_image", "ZImage"),
    "ZImageImg2ImgPipeline": ("z_image", "ZImage"),
    "ZImageInpaintPipeline": ("z_image", "ZImage"),
    "FluxPipeline": ("flux", "Flux"),
    "FluxImg2ImgPipeline": ("flux", "Flux"),
    "FluxInpaintPipeline": ("flux", "Flux"),
    "FluxKontextPipeline": ("flux", "Flux"),
    "FluxKontextInpaintPipeline": ("flux", "Flux"),
    "Flux2Pipeline": ("flux", "Flux2"),
    "Flux2KleinPipeline": ("flux", "Flux2"),
    "Flux2KleinInpaintPipeline": ("flux", "Flux2"),
    "MOVA": ("mova", "Mova"),
    "LongLive": ("longlive", "LongLive"),
    "LongLive2Pipeline": ("longlive", "LongLive"),
    "Ming": ("ming", "Ming"),
}


def load(model_path: str | os.PathLike[str] | None = None, **options: Any) -> Pipeline:
    """Load a pipeline from a Hub id, a folder, or "demo". Keywords are the engine options.

    Without `model_path`, the tensors of `transformer_path` tell which repository supplies the rest.
    """
    pipeline = open_pipeline(model_path, engine_options(options))
    try:
        pipeline.prepare()
        warm_up(pipeline)
    except BaseException:
        pipeline.close()
        raise
    return pipeline


def open_pipeline(model_path: str | os.PathLike[str] | None, engine: EngineOptions) -> Pipeline:
    """A pipeline that has read its configs, and so can check requests, but has not touched its weights."""
    if model_path is None:
        if engine.transformer_path is None:
            raise InputError("give model_path (a pipeline folder, a Hub id or demo), or transformer_path")
        if engine.backend == "diffusers":
            raise InputError("transformer_path (--transformer-path) cannot be used with --backend diffusers")
        model_path, engine = identify(engine)
    return Pipeline(functools.partial(_open_runner, parse_value("model_path", nonblank, model_path), engine))


def _open_runner(model_path: str, engine: EngineOptions) -> Backend:
    checkpoint = Checkpoint(model_path, engine.revision)
    kind = _kind_of(checkpoint, engine)
    if kind not in FAMILIES and engine.backend == "ditfuse":
        ours = f"ditfuse runs {', '.join(FAMILIES)}"
        raise InputError(f"{checkpoint.source} is a {kind}; {ours}, and diffusers' pipelines with --backend diffusers")
    if kind not in FAMILIES or engine.backend == "diffusers":
        return _open_with_diffusers(checkpoint, engine, kind)
    _check_encoder_folders(checkpoint, engine)
    module, name = FAMILIES[kind]
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) if launched() and asks_for_ranks(engine) else None
    with torch_settings.pinned():
        make_family = getattr(importlib.import_module(f".{module}", __name__), name)
        family = make_family(checkpoint, engine, choose_device(engine.device, local_rank))
        readers = collections.Counter(spec.part.label for spec in family.components)
        for spec in family.components:
            spec.shares_file = readers[spec.part.label] > 1
        return NativeRunner(family)


def _open_with_diffusers(checkpoint: Checkpoint, engine: EngineOptions, kind: str) -> Backend:
    from .adapter import DiffusersRunner  # It imports much of diffusers and transformers.

    runner = DiffusersRunner(checkpoint, engine, choose_device(engine.device))
    if engine.backend == "auto":
        note(f"ditfuse has no {kind} of its own, so diffusers' runs, on ditfuse's kernels (--backend diffusers)")
    return runner


def _check_encoder_folders(checkpoint: Checkpoint, engine: EngineOptions) -> None:
    """A folder brings its own config, which would build a T5 for Wan as readily as a UMT5."""
    for part in ("text_encoder", "text_encoder_2", "image_encoder"):
        path = getattr(engine, f"{part}_path")
        if path and (checkpoint.folder / part / "config.json").is_file():
            given = checkpoint.part(part, path).config.get("model_type")
            wanted = checkpoint.config(part).get("model_type")
            if given and wanted and given != wanted:
                raise InputError(f"{label(f'{part}_path')} is a {given} model; this model's {part} is a {wanted}")


def _kind_of(checkpoint: Checkpoint, engine: EngineOptions) -> str:
    if checkpoint.index:
        kind = str(checkpoint.index.get("_class_name"))
        return "LongLive" if kind.startswith("Wan") and _is_longlive(checkpoint, engine) else kind
    if checkpoint.modular_index:
        return str(checkpoint.modular_index.get("_class_name"))
    if (checkpoint.folder / "config.json").is_file() and "llm_config" in checkpoint.config(""):
        return "Ming"  # Its folder has no index.
    hint = "give the top folder of a pipeline in the diffusers layout (for Wan, one named ...-Diffusers)"
    if checkpoint.folder.is_file():
        hint += ", and this file as --transformer-path"
    raise InputError(f"{checkpoint.source} is not a pipeline: it has no model_index.json; {hint}")


def _is_longlive(checkpoint: Checkpoint, engine: EngineOptions) -> bool:
    if engine.model_id:
        return engine.model_id.lower().rpartition("/")[2].startswith("longlive")
    if not (checkpoint.index.get("expand_timesteps") and engine.transformer_path):
        return False
    return is_longlive_file(Path(checkpoint.part("transformer", engine.transformer_path).label))
