"""Weights in the authors' and ComfyUI's naming, which test_single_files.py checks against diffusers' converters."""

import os
import shutil

import gguf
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


def prefixed(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


def finish_gguf(writer):
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()


def save_gguf(tensors, file):
    writer = gguf.GGUFWriter(file, "wan")
    for key, tensor in tensors.items():
        writer.add_tensor(key, tensor.numpy())
    finish_gguf(writer)


def hub_cache(root, monkeypatch):
    """Makes `root` the Hub's cache, and gives a function that puts a folder in it as a repository."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(root))

    def add(repository, folder):
        home = root / f"models--{repository.replace('/', '--')}"
        (home / "refs").mkdir(parents=True)
        (home / "refs/main").write_text(commit := "0" * 40)
        shutil.copytree(folder, home / "snapshots" / commit, copy_function=os.symlink)

    return add


def same_weights(ours, expected, tolerance=0):
    torch.testing.assert_close(ours.state_dict(), expected, rtol=0, atol=tolerance)


def copied(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}
