"""One file for each family of models, and the table that finds it."""

import functools
import importlib
import os
from typing import Any

from ..errors import InputError
from ..io.checkpoint import Checkpoint, single_file
from ..io.tensors import PICKLES, read_metadata
from ..options import EngineOptions, parse_options, parse_value
from ..options.parsers import nonblank
from ..runtime import torch_settings
from ..runtime.device import choose_device
from ..runtime.distributed.degrees import asks_for_ranks
from ..runtime.distributed.mesh import launched
from ..runtime.pipeline import Pipeline
from ..runtime.runner import Runner

# The _class_name in model_index.json, and the module and class that serve it.
FAMILIES = {
    "WanPipeline": ("wan", "Wan"),
    "WanImageToVideoPipeline": ("wan", "Wan"),
    "WanDMDPipeline": ("wan", "Wan"),
    "QwenImagePipeline": ("qwen_image", "QwenImage"),
    "ZImagePipeline": ("z_image", "ZImage"),
    "FluxPipeline": ("flux", "Flux"),
    "Flux2Pipeline": ("flux", "Flux2"),
    "Flux2KleinPipeline": ("flux", "Flux2"),
    "MOVA": ("mova", "Mova"),
    "LongLive": ("longlive", "LongLive"),
    "LongLive2Pipeline": ("longlive", "LongLive"),
    "Ming": ("ming", "Ming"),
}


def load(model_path: str | os.PathLike[str], **options: Any) -> Pipeline:
    """Load a pipeline from a Hub id, a folder, or "demo". Keywords are the engine options."""
    pipeline = open_pipeline(model_path, parse_options(EngineOptions(), options))
    try:
        pipeline.prepare()
    except BaseException:
        pipeline.close()
        raise
    return pipeline


def open_pipeline(model_path: str | os.PathLike[str] | None, engine: EngineOptions) -> Pipeline:
    """A pipeline that has read its configs, and so can check requests, but has not touched its weights."""
    return Pipeline(functools.partial(_open_runner, parse_value("model_path", nonblank, model_path), engine))


def _open_runner(model_path: str, engine: EngineOptions) -> Runner:
    checkpoint = Checkpoint(model_path, engine.revision)
    kind = _kind_of(checkpoint, engine)
    if kind not in FAMILIES:
        raise InputError(f"{checkpoint.source} is a {kind}; ditfuse runs {', '.join(FAMILIES)}")
    module, name = FAMILIES[kind]
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) if launched() and asks_for_ranks(engine) else None
    with torch_settings.pinned():
        family = getattr(importlib.import_module(f".{module}", __name__), name)
        return Runner(family(checkpoint, engine, choose_device(engine.device, local_rank)))


def _kind_of(checkpoint: Checkpoint, engine: EngineOptions) -> str:
    if checkpoint.index:
        kind = str(checkpoint.index.get("_class_name"))
        return "LongLive" if kind.startswith("Wan") and _is_longlive(checkpoint, engine) else kind
    if (checkpoint.folder / "config.json").is_file() and "llm_config" in checkpoint.config(""):
        return "Ming"  # Its folder has no index.
    hint = "give the top folder of a pipeline in the diffusers layout (for Wan, one named ...-Diffusers)"
    if checkpoint.folder.is_file():
        hint += ", and this file as --transformer-path"
    raise InputError(f"{checkpoint.source} is not a pipeline: it has no model_index.json; {hint}")


def _is_longlive(checkpoint: Checkpoint, engine: EngineOptions) -> bool:
    """Its weights have TI2V's names and shapes, so only the way that its authors wrap them tells."""
    if engine.model_id:
        return engine.model_id.lower().rpartition("/")[2].startswith("longlive")
    wrapped = checkpoint.index.get("expand_timesteps") and (engine.transformer_path or "").lower().endswith(PICKLES)
    return bool(wrapped) and read_metadata(single_file(str(engine.transformer_path))).get("container") == "generator"
