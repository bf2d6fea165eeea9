"""Generating into files, with no server: what `ditfuse generate` and `DiffGenerator` share."""
