"""One short file for each family of models, and the table that finds it."""

import importlib
import os
from typing import Any

from ..errors import InputError
from ..io.checkpoint import Checkpoint, single_file
from ..io.tensors import PICKLES, read_metadata
from ..runtime.devices import choose_device
from ..runtime.options import EngineOptions, parse_value, updated
from ..runtime.parallel.degrees import asks_for_ranks
from ..runtime.parallel.ranks import launched
from ..runtime.parsers import nonblank
from ..runtime.pipeline import Pipeline

# The _class_name in model_index.json, and the module and class that serve it.
FAMILIES = {
    "WanPipeline": ("wan", "WanPipeline"),
    "WanImageToVideoPipeline": ("wan", "WanPipeline"),
    "QwenImagePipeline": ("qwen_image", "QwenImagePipeline"),
    "ZImagePipeline": ("z_image", "ZImagePipeline"),
    "FluxPipeline": ("flux", "FluxPipeline"),
    "Flux2Pipeline": ("flux", "Flux2Pipeline"),
    "Flux2KleinPipeline": ("flux", "Flux2Pipeline"),
    "MOVA": ("mova", "MovaPipeline"),
    "LongLive": ("longlive", "LongLivePipeline"),
    "Ming": ("ming", "MingPipeline"),
}


def load(model_path: str | os.PathLike[str], **options: Any) -> Pipeline:
    """Load a pipeline from a Hub id, a folder, or "demo". Keywords are the engine options."""
    pipeline = open_pipeline(model_path, updated(EngineOptions(), options))
    try:
        pipeline.prepare()
    except BaseException:
        pipeline.close()
        raise
    return pipeline


def _is_longlive(checkpoint: Checkpoint, engine: EngineOptions) -> bool:
    """Its weights have TI2V's names and shapes, so only the way that its authors wrap them tells."""
    if engine.model_id:
        return engine.model_id.lower().rpartition("/")[2].startswith("longlive")
    wrapped = checkpoint.index.get("expand_timesteps") and (engine.transformer_path or "").lower().endswith(PICKLES)
    return bool(wrapped) and read_metadata(single_file(str(engine.transformer_path))).get("container") == "generator"


def open_pipeline(model_path: str | os.PathLike[str], engine: EngineOptions) -> Pipeline:
    """A pipeline that has read its configs, and so can check requests, but has not touched its weights."""
    parse_value("model_path", nonblank, model_path)
    checkpoint = Checkpoint(model_path, engine.revision)
    kind = str(checkpoint.index.get("_class_name"))
    if kind.startswith("Wan") and _is_longlive(checkpoint, engine):
        kind = "LongLive"
    if kind not in FAMILIES:
        raise InputError(f"{checkpoint.source} is a {kind}; ditfuse runs {', '.join(FAMILIES)}")
    module, name = FAMILIES[kind]
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) if launched() and asks_for_ranks(engine) else None
    family = getattr(importlib.import_module(f".{module}", __name__), name)
    pipeline = family(checkpoint, engine, choose_device(engine.device, local_rank))
    pipeline.check_engine()
    return pipeline
