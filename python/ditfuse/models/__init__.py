"""The networks: tensors in, tensors out. They know nothing of backends, files, offload or ranks."""
