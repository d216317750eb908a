"""PyTorch's reductions, as collectives that take tensors. See `session.Kind` for the form of a call."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch.distributed import ReduceOp

from eagermesh.client.pytorch.memory import apart, array_of, filling, flat_pair, in_place, overwrite
from eagermesh.client.pytorch.moving import alike, each_of
from eagermesh.collectives.algorithms import arithmetic
from eagermesh.collectives.algorithms.teams import leaf_depths
from eagermesh.collectives.calls import gather
from eagermesh.collectives.calls import reduce as reduce_calls
from eagermesh.collectives.calls.session import OPENING_ONLY, Session
from eagermesh.collectives.calls.signature import Signature
from eagermesh.collectives.calls.values import checked_rank
from eagermesh.core.dtypes import Array
from eagermesh.core.errors import InvalidArgumentError
from eagermesh.native.codes import REDUCTIONS

# A `ReduceOp` and its `RedOpType` both hash to the op's number, and every other way to that takes twice as long.
code_of = hash

_SUM, _PRODUCT, _MIN, _MAX = map(code_of, (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX))
_AVG = code_of(ReduceOp.AVG)
_ORDERED = {_SUM: "sum", _PRODUCT: "prod", _MIN: "min", _MAX: "max"}
_INTEGER = _ORDERED | {code_of(getattr(ReduceOp, name.upper())): name for name in arithmetic.BITWISE_OPS}
_FLOATING = _ORDERED | {_AVG: "mean"}
# By NumPy's kind of dtype, in which bfloat16 is "V".
NAMES = {
    "b": _INTEGER | {_SUM: "any", _MAX: "any", _PRODUCT: "all", _MIN: "all"},
    "i": _INTEGER,
    "u": _INTEGER,
    "f": _FLOATING,
    "V": _FLOATING,
    "c": {_SUM: "sum", _AVG: "mean"},
}


def all_reduce_call(op: int, tensors: list[torch.Tensor]) -> tuple[Any, Any, Any, Any]:
    """The kind, variant, input and output. Where it can be, it is a call that the engine repeats without Python."""
    with contextlib.suppress(InvalidArgumentError):  # sparse, or else refused in its turn, so that the peers hear of it
        if len(tensors) == 1:
            array = in_place(tensors[0], arithmetic=True)
            return reduce_calls.all_reduce, _name_of(op, array), array, array
    return all_reduce, (op, False), tensors, None


def all_reduce(session: Session, variant: tuple[int, bool], tensors: list[torch.Tensor], _: None) -> None:
    """Coalesced tensors are reduced each by itself. Otherwise each gets the reduction of them all."""
    op, is_coalesced = variant
    if len(tensors) == 1 and tensors[0].is_sparse:
        _sum_sparse(session, op, tensors[0])
        return
    arrays = [in_place(tensor, arithmetic=True) for tensor in tensors]
    names = [_name_of(op, array) for array in arrays]
    if not is_coalesced:
        _reduce_together(session, names, alike(arrays))
    elif len(set(names)) == 1:
        reduce_calls.all_reduce(session, names[0], arrays, arrays)
    else:
        for name, array in each_of(session, "all_reduce", names, arrays):
            reduce_calls.all_reduce(session, name, array, array)


def reduce(session: Session, variant: tuple[int, int], tensor: torch.Tensor, _: None) -> None:
    array, root = in_place(tensor, arithmetic=True), checked_rank(variant[1], session.size, "dst")
    reduce_calls.reduce(session, (_name_of(variant[0], array), root), array, array)


def reduce_scatter_call(
    size: int, op: int, inputs: list[Any], outputs: list[torch.Tensor]
) -> tuple[Any, Any, Any, Any]:
    """As `all_reduce_call`."""
    is_single = len(inputs) == len(outputs) == 1 and isinstance(inputs[0], torch.Tensor)
    if is_single and (pair := flat_pair(inputs[0], outputs[0], arithmetic=True)):
        source, target = pair
        if source.size == target.size * size and (name := NAMES[source.dtype.kind].get(op)):
            return reduce_calls.reduce_scatter, name, source, target
    return reduce_scatter, op, inputs, outputs


def reduce_scatter(session: Session, op: int, inputs: list[Any], outputs: list[torch.Tensor]) -> None:
    """An input is a tensor to split evenly, or a list with a tensor for each rank."""
    for given, output in each_of(session, "reduce_scatter", inputs, outputs):
        target = array_of(output, arithmetic=True)
        name = _name_of(op, target)
        if isinstance(given, torch.Tensor):
            _scatter_evenly(session, name, array_of(given, arithmetic=True), target)
        else:
            _scatter_list(session, name, [array_of(tensor, arithmetic=True) for tensor in given], target)


def _name_of(op: int, array: Array) -> str:
    names = NAMES[array.dtype.kind]
    if name := names.get(op):
        return name
    raise InvalidArgumentError(
        f"ReduceOp.{_title(op)} is not supported for dtype {array.dtype}; use one of {', '.join(map(_title, names))}"
    )


def _title(op: int) -> str:
    return str(ReduceOp.RedOpType(op).name)


def _reduce_together(session: Session, names: list[str], arrays: list[Array]) -> None:
    first, *others = arrays
    own = first
    if others:
        leaves = list(zip(arrays, leaf_depths(len(arrays)), strict=True))
        reduction = REDUCTIONS[arithmetic.operand_for(first, names[0])[1]]
        own = arithmetic.reduce(leaves, reduction, first.dtype, len(arrays), partial=False).reshape(first.shape)
    reduce_calls.all_reduce(session, names[0], own, first)
    for other in others:
        other[...] = first


def _scatter_evenly(session: Session, name: str, source: Array, target: Array) -> None:
    if source.size != target.size * session.size or source.dtype != target.dtype:
        raise InvalidArgumentError(
            f"the input must have {session.size} times the output's {target.size} elements of {target.dtype}, "
            f"not {source.size} of {source.dtype}"
        )
    with filling([target]) as [flat]:
        reduce_calls.reduce_scatter(session, name, source.reshape(-1), flat)


def _scatter_list(session: Session, name: str, sources: list[Array], target: Array) -> None:
    """One reduction to each rank, so the inputs need no joining and may differ in size."""
    if len(sources) != session.size:
        raise InvalidArgumentError(f"expected an input for each of {session.size} ranks, not {len(sources)}")
    own = sources[session.rank]
    if (own.size, own.dtype) != (target.size, target.dtype):
        raise InvalidArgumentError(
            f"input {session.rank} has {own.size} elements of {own.dtype}, "
            f"but the output has {target.size} of {target.dtype}"
        )
    sources = [source if source is own else apart(source, [target]) for source in sources]
    session.agree(Signature("reduce_scatter", name), OPENING_ONLY)
    with filling([target]) as [flat]:
        for root, source in enumerate(sources):
            session.expect_another_exchange()
            reduce_calls.reduce(session, (name, root), source.reshape(-1), flat)


def _sum_sparse(session: Session, op: int, tensor: torch.Tensor) -> None:
    if op != _SUM:
        raise InvalidArgumentError(f"sparse tensors support only ReduceOp.SUM, not {_title(op)}")
    own = tensor.detach().coalesce()
    parts = array_of(own.indices()), array_of(own.values(), arithmetic=True)
    name = f"sparse on {own.sparse_dim()} axes"
    session.agree(Signature("all_reduce", name, dtype=parts[1].dtype, shape=tuple(own.shape)), OPENING_ONLY)
    session.expect_another_exchange()
    all_indices, all_values = zip(*gather.gather_objects(session, "all_reduce", parts), strict=True)
    indices = torch.from_numpy(np.concatenate(all_indices, axis=1))
    values = torch.empty((indices.shape[1], *parts[1].shape[1:]), dtype=own.dtype)
    np.concatenate(all_values, out=array_of(values))
    overwrite(tensor, torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True).coalesce())
