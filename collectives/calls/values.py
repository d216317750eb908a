"""Turns what users pass into packed arrays, and results back into the same kind of thing."""

import itertools
import numbers
import operator
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from eagermesh.collectives.calls import opaque
from eagermesh.core.dtypes import Array, DType, as_dtype, is_masked, packed
from eagermesh.core.errors import InvalidArgumentError
from eagermesh.core.foreign import from_torch, is_pending, is_torch, note_written, resolved, to_torch
from eagermesh.core.tensor_like import TensorLike
from eagermesh.native import pool

TensorFactory: TypeAlias = Callable[[Array], Any]

_OTHER_CALLS = "; broadcast_object, all_gather_object, gather, scatter and send take other values"
# MPI spells these with negative numbers.
_NOT_A_RANK = {"dst": "; None means no peer", "src": "; None means no peer, and recv_any and probe_any take any"}


class Flavour(IntEnum):
    """What a value was before it became an array. These are codes on the wire."""

    ARRAY = 0
    PYTHON_SCALAR = 1
    NUMPY_SCALAR = 2
    TENSOR = 3
    TORCH = 4
    TEXT = 5  # only as a leaf of a broadcast

    def restore(self, array: Array, make_tensor: TensorFactory) -> Any:
        if self is Flavour.TENSOR:
            return make_tensor(array)
        if self is Flavour.ARRAY:
            return array
        if self is Flavour.TORCH:
            return to_torch(array)
        if self is Flavour.TEXT:
            return array.tobytes().decode(errors="surrogatepass")
        if array.ndim:
            return array
        return array.item() if self is Flavour.PYTHON_SCALAR else array[()]


class Value(NamedTuple):
    array: Array
    flavour: Flavour
    original: Any

    def like(self, result: Array) -> Any:
        return self.flavour.restore(result, lambda array: self.original.beside(array))


def take(x: object) -> Value:
    if isinstance(x, np.ndarray):
        if is_masked(x):
            raise InvalidArgumentError("a masked array would lose its mask; pass x.filled(value)")
        return Value(packed(np.asarray(x)), Flavour.ARRAY, x)
    if isinstance(x, TensorLike):
        return Value(packed(x.borrow_array()), Flavour.TENSOR, x)
    if isinstance(x, np.generic):
        return Value(packed(np.asarray(x)), Flavour.NUMPY_SCALAR, x)
    if isinstance(x, int) and not -(1 << 63) <= x < 1 << 63:
        raise InvalidArgumentError("a Python integer must fit in int64")
    if isinstance(x, int | float | complex):
        return Value(np.asarray(x), Flavour.PYTHON_SCALAR, x)
    if is_torch(x):
        return Value(packed(from_torch(x)), Flavour.TORCH, x)
    view = _view_of(x, "expected an array, a tensor or a number", _OTHER_CALLS)
    return Value(packed(view), Flavour.ARRAY, x)


def take_to_move(x: object) -> Value:
    """For a call that does no arithmetic, and so takes opaque dtypes too."""
    if isinstance(x, np.ndarray | np.generic) and opaque.is_opaque(x.dtype) and not is_masked(x):
        flavour = Flavour.ARRAY if isinstance(x, np.ndarray) else Flavour.NUMPY_SCALAR
        return Value(opaque.packed(np.asarray(x)), flavour, x)
    return take(x)


def take_text_too(x: object) -> Value:
    """For a leaf of a broadcast, since an optimiser's state may hold its parameters' names."""
    if isinstance(x, str):
        return Value(np.frombuffer(x.encode(errors="surrogatepass"), np.uint8), Flavour.TEXT, x)
    return take(x)


def _view_of(x: Any, expectation: str, advice: str = "") -> Array:
    """The memory of anything with DLPack or the buffer protocol."""
    if isinstance(x, np.ndarray):
        return np.asarray(x)
    if is_torch(x):
        return from_torch(x)
    try:
        return np.from_dlpack(x) if hasattr(x, "__dlpack__") else np.asarray(memoryview(x))
    except TypeError:
        raise InvalidArgumentError(f"{expectation}, not {type(x).__name__}{advice}") from None
    except (BufferError, RuntimeError, ValueError) as error:
        raise InvalidArgumentError(f"cannot use the memory of this {type(x).__name__}: {error}") from None


def checked_rank(rank: Any, size: int, role: str) -> int:
    if isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or not 0 <= operator.index(rank) < size:
        advice = _NOT_A_RANK.get(role, "") if isinstance(rank, int) and rank < 0 else ""
        raise InvalidArgumentError(f"{role} must be a rank from 0 to {size - 1}, not {rank!r}{advice}")
    return operator.index(rank)


class Destination:
    """An `out=` argument."""

    def __init__(self, out: Any) -> None:
        self._out: Any = out
        # A PyTorch view with a pending sign cannot be written through its memory, so a copy stands in for it.
        self._stand_in = resolved(out.detach()) if is_pending(out) else None
        written = out if self._stand_in is None else self._stand_in
        self._view = None if isinstance(out, TensorLike) else _view_of(written, "out must be an array or a tensor")
        if self._view is not None and not self._view.flags.writeable:
            raise InvalidArgumentError("out is read-only")
        described = self._out if self._view is None else self._view
        self.dtype: DType = (opaque.checked if opaque.is_opaque(described.dtype) else as_dtype)(described.dtype)
        self.shape: tuple[int, ...] = tuple(described.shape)

    def misfit(self, shape: tuple[int, ...], dtype: DType) -> str | None:
        fields = [("dtype", dtype, self.dtype), ("shape", shape, self.shape)]
        return " and ".join(f"{name} {given}, but out has {own}" for name, given, own in fields if given != own) or None

    @property
    def memory(self) -> Array | None:
        """The array itself, if a result can be written straight into it."""
        view = self._view
        if view is None or (view.dtype.names and opaque.has_gaps(view.dtype)):
            return None
        return view if view.flags.carray and view.dtype.isnative else None

    def fill(self, result: Array) -> Any:
        if self._view is None:
            self._out.rebind(result)
        elif result is not self._view:
            self._view[...] = result
        if self._stand_in is not None:
            self._out.detach().copy_(self._stand_in)
        note_written(self._out)
        return self._out


class Result:
    """Where a collective writes, and how that becomes its return value."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, out: object = None, source: Array | None = None) -> None:
        self._destination = None if out is None else Destination(out)
        memory = None
        if self._destination:
            if misfit := self._destination.misfit(shape, dtype):
                raise InvalidArgumentError(f"the result has {misfit}")
            memory = self._destination.memory
        if memory is None or (source is not None and _overlaps_in_part(memory, source)):
            memory = pool.empty(shape, dtype)
        self.array: Array = memory

    def finish(self, restore: Callable[[Array], Any]) -> Any:
        return self._destination.fill(self.array) if self._destination else restore(self.array)


def any_overlap(arrays: Iterable[Array | None]) -> bool:
    spans = sorted(np.lib.array_utils.byte_bounds(each) for each in arrays if each is not None and each.size)
    return any(later[0] < earlier[1] for earlier, later in itertools.pairwise(spans))


def _overlaps_in_part(a: Array, b: Array) -> bool:
    return a is not b and np.may_share_memory(a, b) and (a.ctypes.data, a.nbytes) != (b.ctypes.data, b.nbytes)
