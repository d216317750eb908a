"""Shape and dtype rules. None of them takes memory or time in proportion to its operands."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from eagermesh.core.dtypes import Array, as_dtype
from eagermesh.core.ops import Op, Scalar, Shape, Spec

Rule: TypeAlias = Callable[[Op, Sequence[Spec | Scalar], dict[str, Any]], tuple[Spec, ...]]
Key: TypeAlias = tuple[Any, ...]


def probed(shape_rule: Callable[..., Shape]) -> Rule:
    """Takes the dtype, and any refusal, from running the kernel on at most one element of each operand."""

    def rule(op: Op, operands: Sequence[Spec | Scalar], attrs: dict[str, Any]) -> tuple[Spec, ...]:
        samples = [np.ones([min(n, 1) for n in x.shape], x.dtype) if isinstance(x, Spec) else x for x in operands]
        shape = shape_rule(*(x.shape if isinstance(x, Spec) else () for x in operands), **attrs)
        with np.errstate(all="ignore"):
            return (Spec(shape, as_dtype(op.kernel(np, *samples, **attrs).dtype)),)

    return rule


def keeping_dtype(shape_rule: Callable[..., Shape]) -> Rule:
    """For ops that only move the elements of their first operand."""

    def rule(op: Op, operands: Sequence[Spec | Scalar], attrs: dict[str, Any]) -> tuple[Spec, ...]:
        shape = shape_rule(*(x.shape if isinstance(x, Spec) else () for x in operands), **attrs)
        if not isinstance(operands[0], Spec):
            raise TypeError("the first operand must be a tensor")
        return (Spec(shape, operands[0].dtype),)

    return rule


def _hollow(shape: Shape) -> Array:
    """An array whose elements take no bytes, on which NumPy works out the shape of a view."""
    return np.empty(shape, np.dtype([]))


def unchanged(x: Shape, /, **attrs: Any) -> Shape:
    return x


def reduced(x: Shape, /, axis: int | Shape | None = None, keepdims: bool = False, **attrs: Any) -> Shape:
    axes = range(len(x)) if axis is None else normalize_axis_tuple(axis, len(x))
    return tuple(1 if i in axes else n for i, n in enumerate(x) if keepdims or i not in axes)


def multiplied(x1: Shape, x2: Shape, /) -> Shape:
    if not x1 or not x2:
        raise ValueError("both operands need at least one dimension; use * to multiply by a scalar")
    inner, columns = (x2[0], ()) if len(x2) == 1 else (x2[-2], x2[-1:])
    if x1[-1] != inner:
        raise ValueError(f"the first operand has {x1[-1]} columns, but the second has {inner} rows")
    return (*np.broadcast_shapes(x1[:-2], x2[:-2]), *x1[-2:-1], *columns)


def reshaped(x: Shape, /, shape: Shape) -> Shape:
    return _hollow(x).reshape(shape).shape


def permuted(x: Shape, /, axes: Shape) -> Shape:
    return _hollow(x).transpose(axes).shape


def joined(*xs: Shape, axis: int | None = 0) -> Shape:
    if not xs:
        raise ValueError("there must be at least one tensor to join")
    if axis is None:
        return (sum(_hollow(x).size for x in xs),)
    at = normalize_axis_index(axis, len(xs[0]))
    if len({(len(x), x[:at], x[at + 1 :]) for x in xs}) > 1:
        raise ValueError(f"the shapes may differ only along axis {axis}")
    return (*xs[0][:at], sum(x[at] for x in xs), *xs[0][at + 1 :])


def basic(key: Key) -> Key:
    if type(key) is not tuple or not all(part is None or part is ... or type(part) in (int, slice) for part in key):
        raise IndexError("index with integers, slices, None and an ellipsis; to select by a condition, use where()")
    return key


def indexed(x: Shape, /, key: Key) -> Shape:
    return _hollow(x)[basic(key)].shape


def assigned(x: Shape, value: Shape, /, key: Key) -> Shape:
    target = indexed(x, key)
    while len(value) > len(target) and value[0] == 1:
        value = value[1:]
    if np.broadcast_shapes(target, value) != target:
        raise ValueError(f"the value does not fit the selection, whose shape is {target}")
    return x
