"""Serves any of diffusers' pipelines, patched, behind ditfuse's own `Pipeline`."""

from .runner import DiffusersRunner

__all__ = ["DiffusersRunner"]
