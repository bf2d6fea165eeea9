"""Puts the fused ops into models from other codebases, one instance at a time."""

from ._apply import patch, unpatch
from ._quantize import quantize
from ._report import Entry, QuantizationReport, Report

__all__ = ["Entry", "QuantizationReport", "Report", "patch", "quantize", "unpatch"]
