"""What `tune` races: recorded calls, described so that another process can make them again on a real device."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..ops import _linear
from ..ops._attention import ATTENTION
from ..ops._backends import Call
from ..ops._dispatch import Op
from ..ops._int8_attention import INT8_ATTENTION, has_fp8_cores, quantized_call
from ..ops._int8_product import INT8_PRODUCT
from ..runtime import costs
from ..runtime.sparse_attention import block_size
from .recording import OPS, LinearCall, model_calls
from .shapes import Model
from .timing import Contender


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def _described(call: Call) -> Call:
    return type(call)(*[Layout(tuple(v.shape), v.stride(), v.dtype) if isinstance(v, Tensor) else v for v in call])


def half_mask(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Each row attends to half of the blocks, as it does at the default sparsity."""
    return torch.rand(*shape, generator=generator, device=generator.device).argsort(-1) < (shape[-1] + 1) // 2


def _made(call: Call, device: torch.device) -> Call:
    """With random values. No two of its tensors share memory, so running it again and again changes no input."""
    generator = torch.Generator(device).manual_seed(0)

    def made(name: str, layout: Layout) -> Tensor:
        tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)
        if layout.dtype == torch.bool:
            return tensor.copy_(half_mask(layout.shape, generator))
        if layout.dtype == torch.int8:
            return tensor.random_(-127, 128, generator=generator)
        if name.endswith("_scales"):
            return tensor.uniform_(2**-8, 2**-6, generator=generator)
        if not layout.dtype.is_floating_point:  # an index into a table of two rows
            return tensor.random_(2, generator=generator)
        return tensor.copy_(torch.randn(layout.shape, generator=generator, device=device))

    return type(call)(*[made(name, v) if isinstance(v, Layout) else v for name, v in call._asdict().items()])


class Contest(NamedTuple):
    contenders: dict[str, Contender]  # The first is what runs without a table.
    reference: Callable[[], Sequence[Tensor | None]] | None = None
    tolerance: float = 0  # as Op.self_check_tolerance


@dataclass(frozen=True)
class Problem:
    """A class of calls. Those with the same form and lengths are equal."""

    form: str
    lengths: tuple[int, ...]
    kernel: str = dataclasses.field(compare=False)  # An op's name, or linear.
    contest: Callable[[torch.device], Contest] = dataclasses.field(compare=False)
    # Whether its contenders are an approximation and the exact run, of which none is chosen.
    is_cost: bool = False


def candidates(op: Op, call: Call) -> list[str]:
    """Every exact backend that takes the call, from the one that would run without a table."""
    return [name for name in dict.fromkeys(op.fixed_order(call) + op.exact_backends()) if not op.refusal(name, call)]


def _op_contest(name: str, described: Call, device: torch.device) -> Contest:
    op = OPS[name]
    call = _made(described, device)
    contenders = {backend: functools.partial(op, call, backend, spare=True) for backend in candidates(op, call)}

    def reference() -> list[Tensor]:
        return [result for result in op.reference(call) if result is not None]

    return Contest(dict(contenders), reference, op.tolerance(call))


def _op_problem(op: Op, call: Call) -> Problem:
    return Problem(op.form(call), op.lengths(call), op.name, functools.partial(_op_contest, op.name, _described(call)))


def _linear_contest(described: LinearCall, device: torch.device) -> Contest:
    x, weight, bias, gelu = _made(described, device)
    weight *= weight.shape[1] ** -0.5
    routes = dict.fromkeys([_linear.fixed_route(x, weight), *_linear.routes(x, weight, bias, gelu)])

    def reference() -> list[Tensor]:
        exact = F.linear(x.float(), weight.float(), None if bias is None else bias.float())
        return [(F.gelu(exact, approximate="tanh") if gelu else exact).to(x.dtype)]

    def product(route: str) -> list[Tensor]:
        return [ops.linear(x, weight, bias, gelu=gelu, backend=route)]

    return Contest({route: functools.partial(product, route) for route in routes}, reference, 1)


def _linear_problem(call: LinearCall, device: torch.device) -> Problem:
    if device.type == "cpu" and not _linear.multiplies_natively(call.x.dtype):  # What is multiplied is widened.
        call = LinearCall(call.x.float(), call.weight.float(), None if call.bias is None else call.bias.float(), False)
    form = _linear.linear_form(*call[1:])
    rows = call.x.shape[:-1].numel()
    return Problem(form, (rows,), "linear", functools.partial(_linear_contest, _described(call)))


def _sparse_cost(described: Call, device: torch.device) -> Contest:
    q, k, v, _, _, mask, *_ = call = _made(described, device)
    order = torch.randperm(q.shape[1], generator=torch.Generator(device), device=device)
    return Contest(
        {
            "exact": functools.partial(ops.attention, q, k, v),
            "half masked": functools.partial(ops.attention, q, k, v, block_mask=mask, block_size=call.block_size),
            "reordering": lambda: [t.index_select(1, order) for t in (q, k, v, call.out)],
        }
    )


def _sage_cost(described: Call, device: torch.device) -> Contest:
    call = _made(described, device)
    backends = {"exact": "auto"} | ({} if ATTENTION.refusal("sage", call) else {"approximate": "sage"})
    return Contest({name: functools.partial(ops.attention, *call[:3], backend=b) for name, b in backends.items()})


def _int8_attention_cost(precision: str, described: Call, device: torch.device) -> Contest:
    attend = functools.partial(ops.attention, *_made(described, device)[:3])
    return Contest({"exact": attend, "approximate": functools.partial(attend, precision=precision)})


def _products_cost(kind: Any, exact: list[LinearCall], rounded: list[LinearCall], device: torch.device) -> Contest:
    """`kind` is `Fp8` or `Int8`."""
    products = [_made(call, device) for call in exact]
    operands: list[tuple[Any, ...]] = [
        (kind.of(call.x) if twin.x.dtype.itemsize == 1 else call.x, kind.of(call.weight), call.bias)
        for call, twin in zip(products, rounded, strict=True)
    ]

    def multiply(calls: Sequence[Sequence[Any]]) -> None:
        for x, weight, bias, *_ in calls:
            ops.linear(x, weight, bias)

    return Contest({"exact": lambda: multiply(products), "approximate": lambda: multiply(operands)})


def problems_of(model: Model, tokens: int, dtype: torch.dtype, device: torch.device) -> Iterator[Problem]:
    """Exact calls first, since an approximation's cost is measured against their winners."""
    calls, products = model_calls(model, tokens, dtype)
    fp8_calls, fp8_products = model_calls(model, tokens, dtype, "fp8")
    int8_calls, int8_products = model_calls(model, tokens, dtype, "int8")
    multiplies_fp8 = ops.takes_fp8((16, 16), dtype, device)
    yield from (_op_problem(op, call) for op, call in calls + fp8_calls * multiplies_fp8 + int8_calls)
    yield from (_linear_problem(call, device) for call in products)

    def cost(kind: str, kernel: str, contest: Callable[..., Contest], *described: Any) -> Problem:
        form = costs.form_of(kind, model.width, dtype)
        return Problem(form, (tokens,), kernel, functools.partial(contest, *described), is_cost=True)

    dense = next(call for op, call in calls if op is ATTENTION)
    if model.family != "longlive":  # It has neither a ring of ranks nor sparsity.
        lse = dense.q.new_empty(1, model.heads, tokens, dtype=torch.float32)
        yield _op_problem(ATTENTION, dense._replace(lse=lse, return_lse=True))
        size = block_size(tokens)
        mask = dense.q.new_empty(1, model.heads, *[-(-tokens // size)] * 2, dtype=torch.bool)
        sparse = dense._replace(block_mask=mask, block_size=size)
        yield _op_problem(ATTENTION, sparse)
        yield cost("sparse", "attention", _sparse_cost, _described(sparse))
    yield cost("sage", "attention", _sage_cost, _described(dense))
    for name, kind, rounded in (("fp8", ops.Fp8, fp8_products), ("int8", ops.Int8, int8_products)):
        described = [list(map(_described, each)) for each in (products, rounded)]
        yield cost(name, "linear" if name == "fp8" else INT8_PRODUCT.name, _products_cost, kind, *described)
    for precision in ops.ATTENTION_PRECISIONS[: 1 + has_fp8_cores(device)]:
        yield _op_problem(INT8_ATTENTION, quantized_call(dense, precision == "int8", device)[0])
        yield cost(f"{precision} attention", INT8_ATTENTION.name, _int8_attention_cost, precision, _described(dense))
