import warnings

import pytest
import torch

from ditfuse import DitfuseWarning
from ditfuse.patching import _capture, _captured

pytest.register_assert_rewrite("tiny_models")


@pytest.fixture(autouse=True)
def _inference_without_warnings():
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", DitfuseWarning)
        yield


@pytest.fixture
def traces(monkeypatch):
    """Gains an entry for each graph that is traced from now on, however many tests have traced the same."""
    graphs, rewritten = [], _capture.rewritten
    monkeypatch.setattr(_captured, "_captures", {})
    monkeypatch.setattr(_capture, "rewritten", lambda graph: graphs.append(graph) or rewritten(graph))
    return graphs
