"""The `forward` of a module that has a recipe: that when nothing stands in its way, else what any module gets."""

from typing import Any

import torch
from torch import Tensor, nn

from ._captured import CapturedForward
from ._hooks import MARK, is_hooked
from ._instance import needs_gradient, tensors_in
from ._recipe import Recipe, submodule

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class FusedForward(CapturedForward):
    def __init__(self, module: nn.Module, recipe: Recipe) -> None:
        super().__init__(module)
        self.recipe = recipe
        self.kinds = tuple((path, type(submodule(module, path))) for path in (*recipe.inlines, *recipe.reads))

    def run(self, module: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.obstacle(module) is None and self._takes(module, tensors_in((*args, *kwargs.values()))):
            result = self.recipe.forward(module, *args, **kwargs)
            if result is not None:
                return result
        if not self.recipe.can_be_traced:
            return self.run_original(module, args, kwargs)
        return super().run(module, args, kwargs)

    def obstacle(self, module: Any) -> str | None:
        """Why the original must run for now. Asked on every call, since hooks come and go."""
        if not self.active or type(module).forward is not self.checked:
            return "its class has changed since it was patched"
        for path, kind in self.kinds:
            part = submodule(module, path)
            if type(part) is not kind:
                return f"its {path} has been replaced"
            if part is not None and path in self.recipe.inlines and is_hooked(part):
                return f"its {path} has a hook"
        return self.recipe.unless(module)

    def _takes(self, module: nn.Module, tensors: list[Tensor]) -> bool:
        if not tensors or any(type(t) is not Tensor or t.is_nested for t in tensors):
            return False
        x = tensors[0]
        if x.dtype not in _DTYPES or not (x.is_cpu or x.is_cuda) or not (x.ndim == 3 or self.recipe.any_axes):
            return False
        return not needs_gradient(module, tensors)


def precision_of(attn: nn.Module) -> str | None:
    """A twin in its trial has none."""
    forward = getattr(attn, MARK, None)
    return None if forward is None else forward.attention_precision
