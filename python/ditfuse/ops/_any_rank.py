"""Runs a row kernel, which takes [B, S, C], on tensors of any other rank: through views wherever they can do it."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._arguments import check_rows, check_tensor, shape_error
from ._backends import Call
from ._dispatch import Op
from ._layout import check_outputs, check_storages


def has_three_axes(x: Any) -> bool:
    """Or is no tensor at all, which the op's own checks will say."""
    return getattr(x, "ndim", 3) == 3


def at_any_rank(
    op: Op, call: Call, backend: str | None, inputs: Sequence[str], tables: Sequence[str] = ()
) -> list[Tensor]:
    """As op(call, backend). `inputs` names the fields that are shaped like x, and `tables` those that broadcast."""
    x = call[0]
    check_rows("x", x)
    leading = x.shape[:-1]
    rows = _present(call, inputs)
    outs = _present(call, op.outputs)
    shaped = rows | outs
    for name, tensor in shaped.items():
        _check_shape(name, tensor, (*leading, 1) if name == "out_scales" else x.shape)
    given_tables = _present(call, tables)
    if _is_one_run(shaped, given_tables, x.shape[-1]):
        aligned = {}
        split = 0
        staged = []
    else:
        check_storages(**shaped, **given_tables)  # The op sees only the copies of those that no view can fold.
        aligned = {name: _aligned(name, table, x) for name, table in given_tables.items()}
        split = _best_split(leading, list(shaped.values()), list(aligned.values()))
        staged = [name for name, out in outs.items() if not _folds(out, split)]
    batch = math.prod(leading[:split])
    tokens = math.prod(leading[split:])
    fields = {name: tensor.reshape(batch, tokens, tensor.shape[-1]) for name, tensor in rows.items()}
    fields |= {name: _as_runs(_covering(table, x.shape, split), split) for name, table in aligned.items()}
    if staged:
        check_outputs(list(outs.values()))
    for name, out in outs.items():
        shape = batch, tokens, out.shape[-1]
        fields[name] = out.new_empty(shape) if name in staged else out.view(shape)

    results = []
    for made in op(call._replace(**fields), backend):
        given = [name for name in outs if fields[name] is made]
        result = outs[given[0]] if given else made.view(*leading, made.shape[2])
        if given and given[0] in staged:
            result.copy_(made.view(result.shape))
        results.append(result)
    return results


def _present(call: Call, names: Any) -> dict[str, Tensor]:
    return {name: value for name in names if (value := getattr(call, name)) is not None}


def _is_one_run(rows: dict[str, Tensor], tables: dict[str, Tensor], width: int) -> bool:
    """The usual case, which needs no search: dense rows, and tables that the op takes as they are."""
    is_dense = all(tensor.is_contiguous() for tensor in rows.values())
    return is_dense and all(getattr(table, "shape", None) == (width,) for table in tables.values())


def _check_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    name = "out" if "out" in name else name
    if not isinstance(tensor, Tensor):
        check_tensor(name, tensor)
    if tensor.shape != shape:
        raise shape_error(name, tensor, str(list(shape)))


def _aligned(name: str, given: Tensor, x: Tensor) -> Tensor:
    """The table with x's rank."""
    check_tensor(name, given, x.device)
    table = given
    if given.ndim == 1 or (given.ndim == 2 and x.ndim > 3):
        table = given.view(*given.shape[:-1], *[1] * (x.ndim - given.ndim), given.shape[-1])
    if table.ndim != x.ndim or any(size != 1 and size != full for size, full in zip(table.shape, x.shape, strict=True)):
        by_sample = f" or [{len(x)}, {x.shape[-1]}]" if x.ndim > 3 else ""
        raise shape_error(name, given, f"[{x.shape[-1]}]{by_sample}, or {list(x.shape)} with 1 for any of its sizes")
    return table


def _best_split(leading: Sequence[int], rows: list[Tensor], tables: list[Tensor]) -> int:
    """How many leading axes make the batch, so that the least has to be copied. The others make the tokens."""
    best = 0
    least = math.inf
    for split in range(1, len(leading)):
        # A table is seldom as large as the rows, and never larger.
        copies = sum(2 for tensor in rows if not _folds(tensor, split))
        copies += sum(1 for table in tables if not _folds(_covering(table, rows[0].shape, split), split))
        if not copies:
            return split
        if copies < least:
            best, least = split, copies
    return best


def _folds(tensor: Tensor, split: int) -> bool:
    """Whether a view can merge the axes before the split, and those from there to the last but one."""
    sizes = tensor.shape
    strides = tensor.stride()
    for axes in (range(split), range(split, len(sizes) - 1)):
        stepping = [axis for axis in axes if sizes[axis] != 1]
        for i in range(1, len(stepping)):
            if strides[stepping[i - 1]] != sizes[stepping[i]] * strides[stepping[i]]:
                return False
    return True


def _covering(table: Tensor, shape: Sequence[int], split: int) -> Tensor:
    """Expanded just so far that it has rows for one sample or for all, and each row serves a run of tokens."""
    sizes = [*table.shape[:-1], shape[-1]]
    varying = [axis for axis in range(len(sizes) - 1) if sizes[axis] != 1]
    if varying and varying[0] < split:
        sizes[:split] = shape[:split]
    if varying and varying[-1] >= split:
        sizes[split : varying[-1]] = shape[split : varying[-1]]
    return table if tuple(sizes) == table.shape else table.expand(sizes)


def _as_runs(table: Tensor, split: int) -> Tensor:
    """[B|1, G, C]"""
    return table.reshape(math.prod(table.shape[:split]), math.prod(table.shape[split:-1]), table.shape[-1])
