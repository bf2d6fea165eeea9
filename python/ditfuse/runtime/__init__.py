"""What every pipeline shares: options, the denoising loop, placement and outputs."""
