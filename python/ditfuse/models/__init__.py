"""The diffusion transformers: tensors in, tensors out."""
