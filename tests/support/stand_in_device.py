"""A second device, with no GPU. Like a real one, it refuses operands that are elsewhere. It cannot be uninstalled."""

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
DEVICE = torch.device("privateuseone", 0)
_library = torch.library.Library("aten", "IMPL")


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.held = values
        return tensor

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        for tensor in (t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)):
            # What a GPU allows too: copies, indices and single numbers from the host.
            may_be_on_host = op in (aten.copy_.default, aten.index.Tensor) or tensor.ndim == 0
            if not isinstance(tensor, Remote) and not (tensor.is_cpu and may_be_on_host):
                raise RuntimeError(f"{op} got tensors on both {DEVICE} and {tensor.device}")
        leaves = kwargs.get("device") not in (None, DEVICE, torch.device(DEVICE.type))
        if "device" in kwargs and not leaves:
            kwargs["device"] = torch.device("cpu")
        given = {id(t.held): t for t in tree_leaves((args, kwargs)) if isinstance(t, Remote)}
        inner_args, inner_kwargs = tree_map_only(Remote, lambda t: t.held, (args, kwargs))
        results = op(*inner_args, **inner_kwargs)
        if leaves or (op is aten.copy_.default and not isinstance(args[0], Remote)):
            return results

        def wrapped(result):
            if not isinstance(result, torch.Tensor):
                return result
            known = given.get(id(result))
            return known if known is not None and known.shape == result.shape else Remote(result)

        return tree_map(wrapped, results)


def install():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend()

    def on_host(op):
        return lambda *args, **kwargs: Remote(op(*args, **{**kwargs, "device": torch.device("cpu")}))

    for name in ("empty.memory_format", "empty_strided.default", "arange.default", "arange.start", "arange.start_step"):
        packet, overload = name.split(".")
        _library.impl(
            getattr(getattr(aten, packet), overload), on_host(getattr(getattr(aten, packet), overload)), "PrivateUse1"
        )
    # torch.tensor(..., device=...) copies below the level of subclasses.
    _library.impl(
        "_copy_from", lambda source, target, non_blocking=False: (target.held.copy_(source), target)[1], "PrivateUse1"
    )
