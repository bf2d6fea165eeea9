"""Runs part of a graph on the CPU, in fp32, on random values and a few tokens. It needs none of the real weights."""

import contextlib
import math
import operator
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_map_only

from .. import ops
from ._calls import attention_precision
from ._sizes import Sizes
from .nodes import example, is_foreign, operation, shape

_PRODUCTS = {"linear", "conv1d", "conv2d", "conv3d", "_grouped_mm", "_scaled_mm", "embedding"}
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "cuda", "cpu"}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@contextlib.contextmanager
def rehearsing() -> Iterator[None]:
    """Sets aside what the caller has set up, such as int8 attention, which no comparison would pass."""
    with (
        attention_precision(None),
        torch.no_grad(),
        ops.use_backend("auto"),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(),
        torch.random.fork_rng([]),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def _generator(node: Node) -> torch.Generator:
    """The same for a node and its copy in another graph."""
    return torch.Generator("cpu").manual_seed(sum(position * ord(c) for position, c in enumerate(node.name, 1)))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _is_a_view(node: Node) -> bool:
    return example(node).untyped_storage() is example(node.args[0]).untyped_storage()


class Rehearsal:
    def __init__(self, sizes: Sizes, magnitude: float = 1.0) -> None:
        self.sizes = sizes
        self.magnitude = magnitude
        self.values: dict[Node, Any] = {}

    def value(self, node: Node) -> Any:
        """Drawn when it is first asked for, unless it has been run or given."""
        if node not in self.values:
            generator = _generator(node)
            values = tree_map_only(Tensor, lambda like: self._drawn(like, generator), example(node))
            values = tuple(values) if isinstance(values, torch.Size) else values
            self.values[node] = tree_map_only(_SYMBOLIC, self.sizes, values)
        return self.values[node]

    def _drawn(self, like: Tensor, generator: torch.Generator) -> Tensor:
        sizes = list(map(self.sizes, like.shape))
        if like.is_floating_point() or like.is_complex():
            values = torch.randn(sizes, generator=generator, device="cpu", dtype=_wide(like.dtype))
            return values.add_(0.3).mul_(self.magnitude)
        # Mostly True for a mask. As an index, 0 or 1 is in the range of any table that has a choice.
        return (torch.rand(sizes, generator=generator, device="cpu") < 0.7).to(like.dtype)

    def filled(self, arguments: Any) -> Any:
        def convert(value: Any) -> Any:
            if isinstance(value, Node):
                return self.value(value)
            if isinstance(value, torch.device):
                return torch.device("cpu")
            return _wide(value) if isinstance(value, torch.dtype) else self.sizes(value)

        return torch.fx.node.map_aggregate(arguments, convert)

    def run(self, nodes: Iterable[Node], as_traced: bool = True) -> Any:
        """The last one's value. The shapes of nodes that are not `as_traced` may be unknown."""
        result = None
        for node in nodes:
            if node.op == "output":
                return self.filled(node.args)
            if node.op == "get_attr" and shape(node) is None:
                self.values[node] = operator.attrgetter(str(node.target))(node.graph.owning_module)
            elif node.op.startswith("call"):
                result = self.values[node] = self._call(node)
                # A slice with fixed bounds could miss the few tokens, and hide what is done to it.
                if as_traced and shape(node) and list(result.shape) != list(map(self.sizes, example(node).shape)):
                    raise RuntimeError("its shapes do not follow its length")
        return result

    def _call(self, node: Node) -> Any:
        if is_foreign(node) or operation(node) in _PRODUCTS:
            return tree_map_only(Tensor, lambda like: self._scrambled(node, like), example(node))
        if example(node) is None and operation(node) != "setitem":  # A switch of torch's, or a check of real values.
            return None
        args, kwargs = self.filled((node.args, dict(node.kwargs)))
        if "device" in kwargs:
            kwargs = {**kwargs, "device": "cpu"}
        if operation(node) in _CASTS and shape(node) and "memory_format" not in kwargs and not _is_a_view(node):
            return self._converted(node, args[0])
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)

    def _converted(self, node: Node, x: Tensor) -> Tensor:
        """A copy, as it was when traced, though here it stays on the CPU and may keep its dtype."""
        return x.to(_wide(example(node).dtype), copy=True)

    def _scrambled(self, node: Node, like: Tensor) -> Tensor:
        """In place of a product, or of code that may need a GPU: a random sample of what it was given."""
        generator = _generator(node)
        result = self._drawn(like, generator)
        sources = node.all_input_nodes[:1] if operation(node) in _PRODUCTS else node.all_input_nodes
        for source in sources if result.is_floating_point() else ():
            has_values = math.prod(shape(source) or [0]) and not isinstance(example(source), torch.nn.Parameter)
            if has_values and (values := self.value(source)).is_floating_point():
                places = torch.randint(values.numel(), result.shape, generator=generator, device="cpu")
                result = 0.5 * (result + values.flatten()[places]).to(result.dtype)
        return result
