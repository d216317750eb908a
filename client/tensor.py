"""The array that users hold: a rebindable name for an immutable value on some device."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from eagermesh.client.dispatch import dispatch
from eagermesh.client.tensor_core import TensorCore
from eagermesh.core.dtypes import Array
from eagermesh.core.errors import InvalidArgumentError
from eagermesh.core.ops import SCALAR_TYPES
from eagermesh.core.ops_attrs import encode_attrs
from eagermesh.core.ops_table import OPS

Value: TypeAlias = "Tensor | npt.ArrayLike"

_OPERAND_TYPES = (np.ndarray, np.generic, list, tuple, *SCALAR_TYPES)
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "pow", "matmul")
_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
# What NumPy calls for `array + tensor` and the like.
_OP_OF_UFUNC = {getattr(np, name): name for name in (*_ARITHMETIC, *_COMPARISONS)}


def apply_op(name: str, /, *values: Any, **attrs: Any) -> list["Tensor"]:
    operands = [value._handle if isinstance(value, Tensor) else value for value in values]
    return list(map(Tensor, dispatch(OPS[name], operands, encode_attrs(attrs))))


def _operator(name: str, *, reflected: bool = False) -> Callable[["Tensor", Value], "Tensor"]:
    op = OPS[name]

    def method(self: "Tensor", other: Any) -> "Tensor":
        if isinstance(other, Tensor):
            other = other._handle
        elif not isinstance(other, _OPERAND_TYPES):
            return NotImplemented  # type: ignore[no-any-return]
        return Tensor(dispatch(op, (other, self._handle) if reflected else (self._handle, other))[0])

    return method


def _in_place(name: str) -> Callable[["Tensor", Value], "Tensor"]:
    def method(self: "Tensor", other: Value) -> "Tensor":
        (result,) = apply_op(name, self, other)
        if result.shape != self.shape or not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise InvalidArgumentError(
                f"{name} in place cannot store {result._handle.spec} in {self._handle.spec}; assign the result instead"
            )
        if result.dtype != self.dtype:
            (result,) = apply_op("astype", result, dtype=self.dtype)
        self._handle = result._handle
        return self

    return method


def _operators(name: str) -> tuple[Callable[["Tensor", Value], "Tensor"], ...]:
    return _operator(name), _operator(name, reflected=True), _in_place(name)


class Tensor(TensorCore):
    """Make one with `asarray`. Only `numpy()` and conversions to Python values wait for a worker."""

    __slots__ = ()

    @property
    def T(self) -> "Tensor":
        return apply_op("permute_dims", self, axes=tuple(reversed(range(self.ndim))))[0]

    @property
    def mT(self) -> "Tensor":
        if self.ndim < 2:
            raise InvalidArgumentError(f"mT needs at least two dimensions, and the shape is {self.shape}")
        return apply_op("permute_dims", self, axes=(*range(self.ndim - 2), -1, -2))[0]

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("greater")
    __ge__ = _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]

    def __neg__(self) -> "Tensor":
        return apply_op("negative", self)[0]

    def __pos__(self) -> "Tensor":
        return apply_op("positive", self)[0]

    def __abs__(self) -> "Tensor":
        return apply_op("abs", self)[0]

    def __getitem__(self, key: Any) -> "Tensor":
        return apply_op("getitem", self, key=key if isinstance(key, tuple) else (key,))[0]

    def __setitem__(self, key: Any, value: Value) -> None:
        self._handle = apply_op("setitem", self, value, key=key if isinstance(key, tuple) else (key,))[0]._handle

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidArgumentError("a tensor's values can be had only as a copy")
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        """`array + tensor` is a tensor. All else works on fetched values, so `array += tensor` changes the array."""
        if method == "__call__" and not options and ufunc in _OP_OF_UFUNC:
            return apply_op(_OP_OF_UFUNC[ufunc], *inputs)[0]
        if any(isinstance(target, Tensor) for target in (inputs[:1] if method == "at" else options.get("out", ()))):
            raise InvalidArgumentError(f"numpy.{ufunc.__name__} cannot write into a tensor; assign the result instead")
        return getattr(ufunc, method)(*map(_fetched, inputs), **{key: _fetched(x) for key, x in options.items()})

    def __bool__(self) -> bool:
        return bool(self._item())

    def __int__(self) -> int:
        return int(self._item())

    def __float__(self) -> float:
        return float(self._item())

    def __complex__(self) -> complex:
        return complex(self._item())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"only an integer tensor with no dimensions is an index, and this is {self._handle.spec}")
        return operator.index(self._item())

    def __format__(self, spec: str) -> str:
        return format(self._item(), spec) if spec else repr(self)

    def __copy__(self) -> "Tensor":
        return Tensor(self._handle)

    def __deepcopy__(self, memo: object) -> "Tensor":
        return Tensor(self._handle)

    def __reduce__(self) -> str:
        raise TypeError("a tensor cannot be pickled; pass its numpy() instead")

    def _item(self) -> Any:
        if self.size != 1:
            raise InvalidArgumentError(f"a tensor of shape {self.shape} is not one number; reduce or index it first")
        return self.numpy().item()


def _fetched(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value
