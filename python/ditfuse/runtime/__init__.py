"""What every family shares: the denoising loop, weights and their placement, and ranks."""
