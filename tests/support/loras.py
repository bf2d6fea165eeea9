"""Random adapters, and what they change."""

import functools
import itertools

import torch
from safetensors.torch import save_file

from .families import load_diffusers
from .single_files import copied, same_weights


def saved(tensors, file, metadata=None):
    save_file({key: torch.as_tensor(tensor).clone().contiguous() for key, tensor in tensors.items()}, file, metadata)
    return file


def changes(pipeline, tensors, tmp_path, metadata=None, network=None, **settings):
    """What the file adds to each weight that it touches. Removing it must restore every bit."""
    file = saved(tensors, tmp_path / "lora.safetensors", metadata)
    component = pipeline.weights[network or pipeline.family.dit.name]
    before = copied(component.load())
    pipeline.set_lora(file, **settings)
    after = copied(component.load())
    pipeline.remove_lora()
    same_weights(component.load(), before)
    return {name: after[name] - before[name] for name in before if not torch.equal(after[name], before[name])}


def pair(rows, columns, rank=2):
    return torch.randn(rank, columns) / columns**0.5, torch.randn(rows, rank) / 4


def lora_of(layer, rows, columns, rank=2, down="lora_A.weight", up="lora_B.weight", alpha=None):
    """One layer's tensors, and their product before any alpha."""
    a, b = pair(rows, columns, rank)
    return {f"{layer}.{down}": a, f"{layer}.{up}": b} | ({} if alpha is None else {f"{layer}.alpha": alpha}), b @ a


def linear_layers(module):
    return {name: layer.weight.detach() for name, layer in module.named_modules() if type(layer) is torch.nn.Linear}


def save_lora(folder, file, prefix="transformer."):
    """For every linear layer of the transformer, in PEFT's naming."""
    torch.manual_seed(len(file.name))
    tensors = {}
    for name, weight in linear_layers(load_diffusers(folder).transformer).items():
        tensors |= lora_of(prefix + name, *weight.shape)[0]
    return saved(tensors, file)


def lycoris_of(layer, weight, method, dora_axis=None, alpha=1.5):
    """One layer's tensors as LyCORIS and OneTrainer save them, and the weight that they were trained as."""
    rows, columns = weight.shape
    if method == "lora":
        tensors = dict(zip(("lora_down.weight", "lora_up.weight"), pair(rows, columns), strict=True))
        change = alpha / 2 * tensors["lora_up.weight"] @ tensors["lora_down.weight"]
    elif method == "loha":
        halves = [pair(rows, columns), (torch.randn(2, columns), torch.randn(rows, 2))]
        tensors = {f"hada_w{n + 1}_{s}": t for n, half in enumerate(halves) for s, t in zip("ba", half, strict=True)}
        change = alpha / 2 * torch.mul(*(a @ b for b, a in halves))
    else:  # "lokr", and then the factors that are themselves of low rank
        tensors, factors = {}, []
        for name, shape in (("w1", (4, 2)), ("w2", (rows // 4, columns // 2))):
            b, a = pair(*shape)
            factors.append(a @ b * (8 if name == "w1" else 0.5))
            own = {f"lokr_{name}_a": a * (8 if name == "w1" else 0.5), f"lokr_{name}_b": b}
            tensors |= own if name in method else {f"lokr_{name}": factors[-1]}
        change = torch.kron(*factors) * (1 if method == "lokr" else alpha / 2)
    result = weight + change
    if dora_axis is not None:
        lengths = weight.norm(dim=1 - dora_axis, keepdim=True)
        tensors["dora_scale"] = lengths * (0.5 + torch.rand_like(lengths))
        result = result * tensors["dora_scale"] / result.norm(dim=1 - dora_axis, keepdim=True)
    return {f"{layer}.{key}": tensor for key, tensor in {**tensors, "alpha": alpha}.items()}, result


@functools.cache
def _layers_of(folder):
    pipeline = load_diffusers(folder)
    networks = {"lycoris": pipeline.transformer, "lora_te": pipeline.text_encoder}
    return {
        f"{prefix}_{name.replace('.', '_')}": weight
        for prefix, network in networks.items()
        for name, weight in linear_layers(network).items()
        if name != "lm_head"
    }


def save_every_method(folder, file):
    """The linear layers of the transformer and of the text encoder have each method in turn, some with DoRA."""
    layers = _layers_of(folder)
    torch.manual_seed(len(file.name))
    methods = itertools.cycle(("lora", "lokr", "loha", "lokr w1 w2"))
    tensors = {}
    for (layer, weight), method, axis in zip(layers.items(), methods, itertools.cycle((0, 1, None))):
        tensors |= lycoris_of(layer, weight, method, axis)[0]
    return saved(tensors, file)
