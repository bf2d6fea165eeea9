"""The VAEs, one class for each kind. They take their layers from a built diffusers module."""
