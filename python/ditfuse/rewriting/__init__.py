"""Finds the formulas of our ops in a graph from torch's tracer, and puts the ops in their place."""

from . import nodes
from ._backend import add_pattern, backend, remove_pattern
from ._rewrite import Rewrite

__all__ = ["Rewrite", "add_pattern", "backend", "nodes", "remove_pattern"]
