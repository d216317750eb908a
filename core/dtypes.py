"""The element types that tensors may have, and their names on the wire."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from eagermesh.core.errors import InvalidArgumentError

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

bfloat16: DType = np.dtype(ml_dtypes.bfloat16)

# A dtype's position is its code on the wire and in the native module: append only.
DTYPES: tuple[DType, ...] = (
    *map(np.dtype, ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16"]),
    bfloat16,
    *map(np.dtype, ["float32", "float64", "complex64", "complex128"]),
)
_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


def dtype_code(dtype: DType) -> int:
    """The code of a dtype in either byte order."""
    code = _CODES.get(dtype if dtype.isnative else dtype.newbyteorder("="))
    if code is None:
        raise InvalidArgumentError(f"dtype {dtype} is not supported; use one of {', '.join(map(str, DTYPES))}")
    return code


def dtype_from_code(code: int) -> DType:
    if not 0 <= code < len(DTYPES):
        raise InvalidArgumentError(f"{code} is not the code of a supported dtype")
    return DTYPES[code]


def as_dtype(dtype: npt.DTypeLike) -> DType:
    """A supported dtype in this machine's byte order."""
    try:
        parsed = np.dtype(dtype)
    except TypeError as error:
        raise InvalidArgumentError(f"{dtype!r} is not a dtype") from error
    return DTYPES[dtype_code(parsed)]


def is_masked(value: object) -> bool:
    """Naming MaskedArray would import numpy.ma."""
    return type(value) is not np.ndarray and isinstance(value, np.ndarray) and hasattr(value, "filled")


def packed(array: Array) -> Array:
    """The same values, C-ordered, aligned and in this machine's byte order. Copies only if it must."""
    dtype = DTYPES[dtype_code(array.dtype)]
    if array.flags.c_contiguous and array.flags.aligned and array.dtype == dtype:
        return array
    return array.astype(dtype, order="C")


def bytes_of(array: Array) -> memoryview:
    """The memory of a packed array. The buffer protocol alone refuses bfloat16."""
    return array.reshape(-1).view(np.uint8).data
