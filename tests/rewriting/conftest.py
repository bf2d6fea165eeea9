import warnings

import pytest
import torch

from ditfuse import DitfuseWarning

pytest.register_assert_rewrite("rewriting_checks")


@pytest.fixture(autouse=True)
def _inference_without_warnings():
    torch.compiler.reset()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", DitfuseWarning)
        yield
