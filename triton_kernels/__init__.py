"""Triton kernels behind ditfuse.ops. Each `prepare` takes arguments that ditfuse.ops has checked and laid out."""
