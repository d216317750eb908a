"""The collectives: each checks its arguments, states its signature, and names its algorithm.

All take (session, variant, x, out). The engine may repeat a call without coming here again, if it made one exchange
straight from `x` to its result, and the next has the same variant, name, dtype and shape.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from eagermesh.collectives import backend, broadcasting, reducing
from eagermesh.collectives.arithmetic import REDUCTIONS, partial_dtype
from eagermesh.collectives.choice import Algorithm, choose
from eagermesh.collectives.pipeline import Elements
from eagermesh.collectives.session import OPENING_ONLY, Method, Session, Statement
from eagermesh.collectives.signature import OPS, Signature
from eagermesh.collectives.values import Flavour, Result, checked_rank, take
from eagermesh.core.dtypes import Array, dtype_code
from eagermesh.core.errors import InvalidArgumentError


def barrier(session: Session, variant: None, x: None, out: None) -> None:
    session.agree(Signature("barrier", session.name), OPENING_ONLY)


def all_reduce(session: Session, op: str, x: Any, out: Any) -> Any:
    value = take(x)
    operand, reduction = _operand(value.array, op)
    result = Result(operand.shape, operand.dtype, out, operand)
    elements = Elements(operand.size, operand.itemsize, partial_dtype(operand.dtype).itemsize)
    signature = Signature("all_reduce", session.name, op, dtype=value.array.dtype, shape=operand.shape)
    method = Method(reducing.all_reduce, (elements,), dtype_code(operand.dtype), reduction)
    session.agree(signature, method, [operand], [result.array])
    return result.finish(value.like)


def _operand(array: Array, op: str) -> tuple[Array, int]:
    """The array in the result's dtype, and the code of the arithmetic that is left to do."""
    if not isinstance(op, str) or op not in OPS:
        raise InvalidArgumentError(f"op must be one of {', '.join(OPS)}, not {op!r}")
    if op == "sum" and array.dtype == bool:
        raise InvalidArgumentError("cannot sum dtype bool; use op='any', or count with x.astype(int)")
    if op in ("any", "all"):
        with np.errstate(invalid="ignore"):  # a signalling NaN is true like any other
            return array.astype(bool, copy=False), REDUCTIONS.index("max" if op == "any" else "min")
    if op == "mean" and array.dtype.kind in "biu":
        array = array.astype(np.float64)
    return array, REDUCTIONS.index(op)


def broadcast(session: Session, root: int, x: Any, out: Any) -> Any:
    root = checked_rank(root, session.size, "root")
    signature = Signature("broadcast", session.name, root=root)
    if x is None:
        if session.rank == root:
            raise InvalidArgumentError("the root of a broadcast needs a value, not None")
        source = _from_root(session, root, session.exchange(signature, OPENING_ONLY), None)
        return Flavour(source.signature.flavour).restore(source.array, session.make_tensor)
    value = take(x)
    array, result = value.array, Result(value.array.shape, value.array.dtype)
    signature = signature._replace(dtype=array.dtype, shape=array.shape, flavour=value.flavour)
    method = Method(broadcasting.broadcast, (root, array.nbytes))
    if statements := session.exchange(signature, method, [array], [result.array]):
        return value.like(_from_root(session, root, statements, array).array)
    return result.finish(value.like)


class _Received(NamedTuple):
    signature: Signature
    array: Array


def _from_root(session: Session, root: int, statements: list[Statement] | None, own: Array | None) -> _Received:
    """Completes a broadcast whose shape and dtype some ranks learn from the opening."""
    assert statements
    session.compare([statement.signature for statement in statements])
    signature, attachment = statements[root]
    assert signature.dtype is not None and signature.shape is not None
    size = math.prod(signature.shape) * signature.dtype.itemsize
    if choose(session.topology, size) is Algorithm.ATTACHED:
        return _Received(signature, np.frombuffer(attachment, signature.dtype).reshape(signature.shape).copy())
    session.go_on()
    result = backend.empty(signature.shape, signature.dtype)
    session.agree(signature, Method(broadcasting.broadcast, (root, size)), [] if own is None else [own], [result])
    return _Received(signature, result)
