"""Triton kernels behind ditfuse.ops. Each `launch` takes arguments that ditfuse.ops has checked and laid out."""
