"""Weights in the authors' and ComfyUI's naming, which test_single_files.py checks against diffusers' converters."""

import torch

from ditfuse.io import key_map


def respelled(module, tensors=None, spelling=-1):
    tensors, spell, stored = tensors or module.state_dict(), module.load_spec.key_maps[spelling], {}
    for name, tensor in tensors.items():
        pieces = key_map.pieces(spell, name, len(tensor) if tensor.ndim else 1)
        for piece in sorted(pieces, key=lambda piece: piece.half or 0):
            rows = tensor[piece.at : piece.at + piece.rows] if tensor.ndim else tensor
            stored[piece.key] = torch.cat((stored[piece.key], rows)) if piece.key in stored else rows.clone()
    return stored


def same_weights(ours, expected, tolerance=0):
    torch.testing.assert_close(ours.state_dict(), expected, rtol=0, atol=tolerance)


def copied(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}
