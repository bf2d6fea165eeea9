"""A server that warms up on a card with no tuning table first makes one, for its own model."""

import contextlib
import logging
import sys
from typing import Any

from ..bench.shapes import MODELS
from ..errors import RunError
from ..ops import _cards, _tables
from ..runtime.pipeline import Pipeline
from ..runtime.request import Request
from .measuring import TuneOptions
from .tune import tune

# The first of these in a model's id tells whose blocks it has.
_BLOCKS = {"ti2v": "wan-5b", "ming": "z-image", **{model.family: model.family for model in MODELS.values()}}


def tune_if_untuned(pipeline: Pipeline, request: Request, log: logging.Logger) -> None:
    if not _cards.card_of(pipeline.device) or _tables.tables_for(pipeline.device):
        return
    family: Any = pipeline.family
    name = request.call is None and shape_of(pipeline.model_id, family.dit.model.heads)
    if not name:
        log.warning("this GPU has no tuning table, and %s is not among the models of `ditfuse tune`", pipeline.model_id)
        return
    log.info("this GPU has no tuning table, so it is tuned once, as by `ditfuse tune --models %s`", name)
    tokens = family.token_count(request.options)
    options = TuneOptions(device=str(pipeline.device), models=name, tokens=tokens, dtype=family.engine.dit_precision)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # A server's stdout has only its address.
            tune(options)
    except RunError as error:
        log.warning("tuning is incomplete: %s", error)
    _tables.forget()


def shape_of(model_id: str, heads: int) -> str | None:
    """Its name among the models of `tune`."""
    blocks = next((blocks for word, blocks in _BLOCKS.items() if word in model_id.lower()), None)
    names = [name for name, model in MODELS.items() if model.family == blocks]
    return min(names, key=lambda name: abs(MODELS[name].heads - heads), default=None)
