"""Checkpoints and media files."""
