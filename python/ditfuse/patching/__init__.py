"""Puts the fused ops into models from other codebases, one instance at a time."""

from ._apply import patch, unpatch
from ._report import Entry, Report

__all__ = ["Entry", "Report", "patch", "unpatch"]
