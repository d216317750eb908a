"""Every op, one entry each. A worker runs nothing else."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from eagermesh.core import ops_rules as rules
from eagermesh.core.dtypes import Array, as_dtype
from eagermesh.core.ops import Op, Scalar, Shape, Spec

_broadcast = rules.probed(np.broadcast_shapes)


# Kernels spell out their parameters, so that no request can reach NumPy's `out`.
def _unary(name: str) -> Op:
    def kernel(xp: ModuleType, x: Array, /) -> Any:
        return getattr(xp, name)(x)

    return Op(name, kernel, _broadcast)


def _binary(name: str) -> Op:
    def kernel(xp: ModuleType, x1: Array | Scalar, x2: Array | Scalar, /) -> Any:
        return getattr(xp, name)(x1, x2)

    return Op(name, kernel, _broadcast, takes_scalars=True)


def _reduction(name: str) -> Op:
    def kernel(xp: ModuleType, x: Array, /, axis: int | Shape | None = None, keepdims: bool = False) -> Any:
        return getattr(xp, name)(x, axis=axis, keepdims=keepdims)

    return Op(name, kernel, rules.probed(rules.reduced))


def _sum(
    xp: ModuleType, x: Array, /, axis: int | Shape | None = None, dtype: str | None = None, keepdims: bool = False
) -> Any:
    return xp.sum(x, axis=axis, dtype=None if dtype is None else as_dtype(dtype), keepdims=keepdims)


def _getitem(xp: ModuleType, x: Array, /, key: rules.Key) -> Any:
    return xp.asarray(x[rules.basic(key)], copy=True)  # a view would keep all of x alive after its handle is dropped


def _setitem(xp: ModuleType, x: Array, value: Array | Scalar, /, key: rules.Key) -> Any:
    changed = xp.asarray(x, copy=True)
    key = rules.basic(key)
    changed[key if ... in key else (*key, ...)] = value  # the ellipsis makes a single element broadcast like the rest
    return changed


def _setitem_rule(op: Op, operands: Sequence[Spec | Scalar], attrs: dict[str, Any]) -> tuple[Spec, ...]:
    (spec,) = rules.keeping_dtype(rules.assigned)(op, operands, attrs)
    if not isinstance(operands[1], Spec):
        np.empty((), spec.dtype)[...] = operands[1]  # refuses a scalar that the dtype cannot hold
    return (spec,)


OPS: dict[str, Op] = {
    op.name: op
    for op in (
        *map(_unary, ["abs", "exp", "log", "negative", "positive", "sqrt", "tanh"]),
        *map(_binary, ["add", "divide", "maximum", "minimum", "multiply", "pow", "subtract"]),
        *map(_binary, ["equal", "greater", "greater_equal", "less", "less_equal", "not_equal"]),
        *map(_reduction, ["argmax", "max", "mean", "min"]),
        Op("sum", _sum, rules.probed(rules.reduced)),
        Op("where", lambda xp, condition, x1, x2: xp.where(condition, x1, x2), _broadcast, takes_scalars=True),
        Op("matmul", lambda xp, x1, x2: xp.matmul(x1, x2), rules.probed(rules.multiplied)),
        Op("astype", lambda xp, x, dtype: xp.astype(x, as_dtype(dtype), copy=False), rules.probed(rules.unchanged)),
        Op("identity", lambda xp, x: x, rules.probed(rules.unchanged)),
        Op("reshape", lambda xp, x, shape: xp.reshape(x, shape), rules.keeping_dtype(rules.reshaped)),
        Op("permute_dims", lambda xp, x, axes: xp.permute_dims(x, axes), rules.keeping_dtype(rules.permuted)),
        Op("concat", lambda xp, *xs, axis=0: xp.concat(xs, axis=axis), rules.probed(rules.joined)),
        Op("getitem", _getitem, rules.keeping_dtype(rules.indexed)),
        Op("setitem", _setitem, _setitem_rule, takes_scalars=True),
    )
}
