import functools

import pytest

import ditfuse


@pytest.fixture(scope="session")
def _pipelines(tiny):
    return functools.cache(lambda name: ditfuse.load(tiny(name), dit_precision="fp32", device="cpu"))


@pytest.fixture
def opened(_pipelines):
    """A family's name -> its pipeline in fp32. Tests share it, and each finds it without a LoRA."""
    used = []
    yield lambda name: used.append(_pipelines(name)) or used[-1]
    for pipeline in used:
        pipeline.remove_lora()
