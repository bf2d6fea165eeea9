"""What the models' authors' own code computed, from a folder outside this repository."""

import os
from pathlib import Path

import pytest

VARIABLE = "DITFUSE_REFERENCE_DIR"


def cases(name):
    """Parametrises a test's `case` with the path of every case_*.json of this model."""
    found = sorted(Path(os.environ[VARIABLE], name).glob("case_*.json")) if os.environ.get(VARIABLE) else []
    listed = [pytest.param(path, id=f"{name}-{path.stem}", marks=pytest.mark.reference) for path in found]
    absent = pytest.mark.skip(reason=f"{VARIABLE} does not name a folder that holds {name}/case_*.json")
    return pytest.mark.parametrize(
        "case", listed or [pytest.param(None, id=name, marks=[pytest.mark.reference, absent])]
    )
