"""Trust, then use: a recipe must give what the original gives before it sees real data.

Both run on a twin of the module, with its class and settings but random fp32 weights, cheap stand-ins for its linear
layers, and no hooks. So the comparison is tight, and takes milliseconds however the model is cast, offloaded or hooked.
"""

import contextlib
import inspect
import sys
import traceback
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from .. import ops
from ..errors import DitfuseWarning, first_line
from ._blocks import is_linear
from ._instance import ATTRIBUTES
from ._recipe import Draw, Mixer, Recipe, forward_owners

_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2}
_NOT_SETTINGS = {*vars(nn.Module()), *ATTRIBUTES, "forward", "_old_forward", "_compiled_call_impl"}
_NOT_SETTINGS |= {"_hf_hook", "_diffusers_hook", "processor"}


class _Probe(nn.Module):
    """Stands for a part that has a trial of its own, and notes how it is called."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.signature = inspect.signature(type(part).forward)
        self.calls: list[dict[str, Any]] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        bound = self.signature.bind(None, *args, **kwargs)
        bound.apply_defaults()
        self.calls.append(_cloned(dict(bound.arguments)))
        _, x, *_ = bound.arguments.values()
        return x.flip(-1)


def _settings(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _NOT_SETTINGS}


def likeness(module: Any) -> tuple:
    """Equal for modules that one trial can speak for."""
    if module is None or is_linear(module):
        return () if module is None else (module.in_features, module.out_features)
    simple = (bool, int, float, str, type(None))
    settings = tuple(
        (name, value is None if name.endswith(("_id", "_idx")) else repr(value))
        for name, value in _settings(module).items()
        if all(isinstance(leaf, simple) for leaf in pytree.tree_leaves(value))
    )
    shapes = tuple((name, None if p is None else p.shape) for name, p in module._parameters.items())
    return type(module), settings, shapes, *((name, likeness(child)) for name, child in module._modules.items())


def _twin(module: Any, draw: Draw, probes: dict[str, _Probe]) -> nn.Module:
    if is_linear(module):
        return Mixer(module.in_features, module.out_features, draw)
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    vars(twin).update(_settings(module), training=False)
    if isinstance(eps := vars(twin).get("eps"), float):
        twin.eps = eps**0.1  # Large enough for its place in the formula to matter.
    for name, tensor in module._parameters.items():
        twin._parameters[name] = None if tensor is None else nn.Parameter(draw(*tensor.shape))
    for name, tensor in module._buffers.items():
        twin._buffers[name] = None if tensor is None else tensor.to(draw.device, copy=True)
    for name, child in module._modules.items():
        if name != "processor":
            twin._modules[name] = None if child is None else probes.get(name) or _twin(child, draw, {})
    return twin


def _cloned(tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, torch.clone, tree)


def _parameters(function: Any) -> list[str]:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return ["**" if p.kind is p.VAR_KEYWORD else str(p.replace(annotation=p.empty)) for p in parameters]


def _difference(ours: Any, theirs: Any, tolerance: float) -> str | None:
    ours, theirs = ({pytree.keystr(k): v for k, v in pytree.tree_leaves_with_path(tree)} for tree in (ours, theirs))
    if ours.keys() != theirs.keys():
        return "it passes or returns other values than expected"
    for a, b in ((ours[key], value) for key, value in theirs.items()):
        if not isinstance(a, Tensor) or not isinstance(b, Tensor):
            if type(a) is not type(b) or a != b:
                return "it passes or returns other values than expected"
        elif a.shape != b.shape or a.dtype != b.dtype:
            return "its results have other shapes or dtypes than expected"
        elif not torch.equal(a, b):
            a = a.to(torch.complex64)
            b = b.to(torch.complex64)
            if not (error := (a - b).norm() / b.norm()) <= tolerance:
                return f"its maths is not what we fuse (relative difference {error:.1e} on a small input)"
    return None


def _compare(module: nn.Module, recipe: Recipe, draw: Draw) -> str | None:
    probes = {name: _Probe(module.get_submodule(name)) for name in recipe.parts}
    twin: Any = recipe.twin(module, draw) if recipe.twin else _twin(module, draw, probes)

    def observe(forward: Any, sample: dict[str, Any]) -> Any:
        for probe in probes.values():
            probe.calls = []
        # A sample's "" holds what has no name in common between codebases.
        kwargs = _cloned(sample)
        result = forward(twin, *kwargs.get("", ()), **{name: value for name, value in kwargs.items() if name})
        return result, kwargs, {name: probe.calls for name, probe in probes.items()}

    for sample in recipe.samples(twin, draw):
        theirs = observe(type(twin).forward, sample)
        if fault := _difference(observe(recipe.forward, sample), theirs, _TOLERANCES[draw.dtype]):
            return fault
    return None


def takes_same_arguments(module: nn.Module, recipe: Recipe) -> bool:
    return _parameters(recipe.forward) in (_parameters(type(module).forward), ["*args", "**"])


def settings_to_try() -> list[tuple[torch.device, torch.dtype]]:
    """The second is for code that calls a GPU-only attention library."""
    return [(torch.device("cpu"), torch.float32), *[(torch.device("cuda"), torch.bfloat16)] * torch.cuda.is_available()]


def trial_fault(module: nn.Module, recipe: Recipe) -> str | None:
    """Why the recipe cannot stand for this module's `forward`, or None."""
    if not takes_same_arguments(module, recipe):
        return f"its arguments are not those that we know: ({', '.join(_parameters(type(module).forward))})"
    if len(forward_owners(module)) > 1 and not recipe.overrides:
        return "it overrides forward, and may do more there than a comparison can show"
    failures = []
    with contextlib.ExitStack() as stack:
        for context in (torch.no_grad(), ops.use_backend("auto"), warnings.catch_warnings()):
            stack.enter_context(context)
        warnings.simplefilter("ignore")
        warnings.simplefilter("default", DitfuseWarning)
        if "torch._dynamo" in sys.modules:  # MOVA compiles a helper, which would take far longer than the trial.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for device, dtype in settings_to_try():
            try:
                with torch.autocast(device.type, enabled=False):
                    return _compare(module, recipe, Draw(device, dtype))
            except Exception as error:  # Another codebase's code can fail in any way.
                failures.append(f"{first_line(error)}, in {traceback.extract_tb(error.__traceback__)[-1].name}")
    return f"it could not be compared with the original ({failures[-1]})"
