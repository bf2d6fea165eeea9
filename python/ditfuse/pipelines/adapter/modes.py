"""The modes of torch in which a diffusers pipeline is called."""

import contextlib
from collections.abc import Iterator

import torch

from ...runtime import torch_settings


@contextlib.contextmanager
def library_modes(exact: bool = False) -> Iterator[None]:
    """As for our own models, but with torch functions, on which tracing and loading without memory depend."""
    has_default_device = torch.get_default_device().type != "cpu"
    with (
        torch_settings.pinned(exact),
        torch._C._EnableTorchFunction(),
        torch.device("cpu") if has_default_device else contextlib.nullcontext(),
    ):
        yield
