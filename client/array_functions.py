"""The array functions, with the names and signatures of the Python array API and the values of NumPy."""

import numpy.typing as npt

from eagermesh.client import scopes
from eagermesh.client.dispatch import dispatch, host_array
from eagermesh.client.scopes import DeviceLike
from eagermesh.client.tensor import Tensor, Value, apply_op
from eagermesh.core.dtypes import as_dtype
from eagermesh.core.errors import InvalidArgumentError
from eagermesh.core.ops_attrs import encode_attrs
from eagermesh.core.ops_table import OPS


def asarray(
    obj: Value, /, *, dtype: npt.DTypeLike | None = None, device: DeviceLike | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor on `device`, or else the scope's device, with its own copy of the values.

    A tensor stays where it is unless `device` is given.
    """
    if not isinstance(obj, Tensor):
        if copy is False:
            raise InvalidArgumentError("a tensor needs its own copy of the values; leave `copy` out")
        return Tensor(scopes.find_device(device)._put(host_array(obj, dtype), borrowed=True))
    target = scopes.find_device(obj.device if device is None else device, obj.device._owner)
    wanted = obj.dtype if dtype is None else as_dtype(dtype)
    if copy is False and (target is not obj.device or wanted != obj.dtype):
        raise InvalidArgumentError("another dtype or device needs a copy; leave `copy` out")
    return astype(obj, wanted, copy=bool(copy), device=target)


def astype(x: Tensor, dtype: npt.DTypeLike, /, *, copy: bool = True, device: DeviceLike | None = None) -> Tensor:
    x = x if isinstance(x, Tensor) else asarray(x, device=device)
    handle, dtype = x._handle, as_dtype(dtype)
    target = None if device is None else scopes.find_device(device, handle.device._owner)
    if not copy and dtype == x.dtype and target in (None, handle.device):
        return x
    return Tensor(dispatch(OPS["astype"], [handle], encode_attrs({"dtype": dtype}), target)[0])


def concat(arrays: tuple[Value, ...] | list[Tensor], /, *, axis: int | None = 0) -> Tensor:
    return apply_op("concat", *arrays, axis=axis)[0]


def permute_dims(x: Value, /, axes: tuple[int, ...]) -> Tensor:
    return apply_op("permute_dims", x, axes=axes)[0]


def reshape(x: Value, /, shape: tuple[int, ...], *, copy: bool | None = None) -> Tensor:
    """`copy` makes no difference, since values never change."""
    return apply_op("reshape", x, shape=shape)[0]


def where(condition: Value, x1: Value, x2: Value, /) -> Tensor:
    return apply_op("where", condition, x1, x2)[0]


def argmax(x: Value, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return apply_op("argmax", x, axis=axis, keepdims=keepdims)[0]


def sum(
    x: Value,
    /,
    *,
    axis: int | tuple[int, ...] | None = None,
    dtype: npt.DTypeLike | None = None,
    keepdims: bool = False,
) -> Tensor:
    return apply_op("sum", x, axis=axis, dtype=None if dtype is None else as_dtype(dtype), keepdims=keepdims)[0]


def max(x: Value, /, *, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Tensor:
    return apply_op("max", x, axis=axis, keepdims=keepdims)[0]


def mean(x: Value, /, *, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Tensor:
    return apply_op("mean", x, axis=axis, keepdims=keepdims)[0]


def min(x: Value, /, *, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Tensor:
    return apply_op("min", x, axis=axis, keepdims=keepdims)[0]


def abs(x: Value, /) -> Tensor:
    return apply_op("abs", x)[0]


def exp(x: Value, /) -> Tensor:
    return apply_op("exp", x)[0]


def log(x: Value, /) -> Tensor:
    return apply_op("log", x)[0]


def negative(x: Value, /) -> Tensor:
    return apply_op("negative", x)[0]


def positive(x: Value, /) -> Tensor:
    return apply_op("positive", x)[0]


def sqrt(x: Value, /) -> Tensor:
    return apply_op("sqrt", x)[0]


def tanh(x: Value, /) -> Tensor:
    return apply_op("tanh", x)[0]


def add(x1: Value, x2: Value, /) -> Tensor:
    return apply_op("add", x1, x2)[0]


def divide(x1: Value, x2: Value, /) -> Tensor:
    return apply_op("divide", x1, x2)[0]


def equal(x1: Value, x2: Value, /) -> Tensor:
    return apply_op("equal", x1, x2)[0]


def greater(x1: Value, x2: Value, /) -> Tensor:
    return apply_op("greater", x1, x2)[0]


def greater_equal(x1: Value, x2: Value, /) -> Tensor:
    return apply_op("greater_equal", x1, x2)[0]


def less(x1: Value, x2: Value, /) -> Tensor:
    return apply_op("less", x1, x2)[0]


def less_equal(x1: Value, x2: Value, /) -> Tensor:
    return apply_op("less_equal", x1, x2)[0]


def matmul(x1: Value, x2: Value, /) -> Tensor:
    return apply_op("matmul", x1, x2)[0]


def maximum(x1: Value, x2: Value, /) -> Tensor:
    return apply_op("maximum", x1, x2)[0]


def minimum(x1: Value, x2: Value, /) -> Tensor:
    return apply_op("minimum", x1, x2)[0]


def multiply(x1: Value, x2: Value, /) -> Tensor:
    return apply_op("multiply", x1, x2)[0]


def not_equal(x1: Value, x2: Value, /) -> Tensor:
    return apply_op("not_equal", x1, x2)[0]


def pow(x1: Value, x2: Value, /) -> Tensor:
    return apply_op("pow", x1, x2)[0]


def subtract(x1: Value, x2: Value, /) -> Tensor:
    return apply_op("subtract", x1, x2)[0]
