"""Plain Python values as bytes, with no pickle: JSON text that tags each value's type, and then the arrays' bytes."""

import collections
import functools
import json
import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from eagermesh.collectives.calls import opaque
from eagermesh.collectives.calls.values import Flavour, TensorFactory, take, take_to_move
from eagermesh.core.dtypes import Array, bytes_of, dtype_code, dtype_from_code
from eagermesh.core.errors import InvalidArgumentError
from eagermesh.core.foreign import is_torch, metadata_of, with_metadata
from eagermesh.core.tensor_like import TensorLike
from eagermesh.core.trees import MAX_SHARED_DEPTH

_LENGTH = struct.Struct("<Q")
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_BINARIES: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray}
_STRINGS = np.dtypes.StringDType()

AS_OBJECT = len(Flavour)  # in place of a signature's flavour: the values are the bytes of `encode`


class TooLargeError(Exception):
    """Raised as soon as a value is known to pass its limit, before its arrays are copied or fetched."""

    def __init__(self, least_bytes: int) -> None:
        self.least_bytes = least_bytes


class _Encoding:
    """One under way: the arrays and bytes found so far, and a lower bound on its size."""

    def __init__(self, limit: float, keep_kinds: bool) -> None:
        self.blobs: list[Any] = []
        self.keep_kinds = keep_kinds
        self._limit, self._least_bytes = limit, 0

    def count(self, size: int) -> None:
        self._least_bytes += size
        if self._least_bytes > self._limit:
            raise TooLargeError(self._least_bytes)


def is_object(x: Any) -> bool:
    """Whether a call that takes both arrays and objects must encode it. Bytes count as an array."""
    if isinstance(x, np.ndarray):
        return x.dtype.kind == "T" and bool(x.dtype == _STRINGS)
    if isinstance(x, int):
        return not -(1 << 63) <= x < 1 << 63
    if isinstance(x, str | np.bytes_):
        return True
    if isinstance(x, float | complex | np.generic | TensorLike) or hasattr(x, "__dlpack__"):
        return False
    try:
        memoryview(x).release()
    except TypeError:
        return True
    except (BufferError, ValueError):  # `take` says why
        pass
    return False


def encode(value: Any, limit: float = math.inf, *, keep_kinds: bool = False) -> Array:
    """With `keep_kinds`, named tuples and ordered dicts do not become plain ones."""
    encoding = _Encoding(limit, keep_kinds)
    text = json.dumps(_tagged(value, encoding, 0), separators=(",", ":")).encode()
    if (size := _LENGTH.size + len(text) + sum(map(len, encoding.blobs))) > limit:
        raise TooLargeError(size)
    return np.frombuffer(b"".join([_LENGTH.pack(len(text)), text, *encoding.blobs]), np.uint8)


def _tagged(value: Any, encoding: _Encoding, depth: int) -> Any:
    if isinstance(value, str):
        encoding.count(len(value))
        return value
    if type(value) is np.ndarray and value.dtype == _STRINGS:  # whose memory holds pointers
        return ["strings", value.shape, *(_tagged(text, encoding, depth) for text in value.reshape(-1).tolist())]
    if (isinstance(value, np.ndarray | np.generic | TensorLike) and not isinstance(value, bytes)) or is_torch(value):
        described: Any = value
        encoding.count(math.prod(described.shape) * described.dtype.itemsize)
        array, flavour, _ = take_to_move(value)
        encoding.blobs.append(bytes_of(array))
        code = opaque.describe(array.dtype) if opaque.is_opaque(array.dtype) else dtype_code(array.dtype)
        return ["array", flavour, code, array.shape]
    if isinstance(value, int) and value.bit_length() > 64:  # JSON refuses very long decimals
        encoding.count(value.bit_length() // 4)
        return ["int", hex(value)]
    if isinstance(value, bool | int | float | None):
        return value
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    for name, kind in _BINARIES.items():
        if isinstance(value, kind):
            encoding.count(len(value))
            encoding.blobs.append(value)
            return [name, len(value)]
    if depth == MAX_SHARED_DEPTH:
        raise InvalidArgumentError(f"an object may nest {MAX_SHARED_DEPTH} deep, and may not hold itself")
    if isinstance(value, Mapping):
        encoding.count(4 * len(value))
        name = "ordered" if encoding.keep_kinds and isinstance(value, collections.OrderedDict) else "dict"
        tagged = [name, *(_tagged(part, encoding, depth + 1) for entry in value.items() for part in entry)]
        metadata = metadata_of(value)
        return tagged if metadata is None else ["state", tagged, _tagged(metadata, encoding, depth + 1)]
    if encoding.keep_kinds and isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["named", type(value).__name__, value._fields, _tagged(tuple(value), encoding, depth)]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            encoding.count(2 * len(value))  # an item takes at least a comma and a character
            return [name, *(_tagged(item, encoding, depth + 1) for item in value)]
    if hasattr(value, "__dlpack__"):  # another library's array arrives as a NumPy array, as it does on its own
        return _tagged(take(value).array, encoding, depth)
    raise InvalidArgumentError(
        f"an object of type {type(value).__name__} cannot travel, since code never does; use None, bools, numbers, "
        "text, bytes, arrays, and lists, tuples, sets and dicts of them, as from vars(x) or dataclasses.asdict(x)"
    )


@functools.lru_cache
def _named_tuple(name: str, *fields: str) -> Any:
    """A new class with the sender's name and fields, since a peer's word is never used to look up or import one."""
    return collections.namedtuple(name, fields, rename=True)


def decode(data: Array, make_tensor: TensorFactory) -> Any:
    rest = bytes_of(data)

    def read(size: int) -> memoryview:
        nonlocal rest
        if not 0 <= size <= len(rest):
            raise ValueError("it is cut short")
        part, rest = rest[:size], rest[size:]
        return part

    def untagged(tagged: Any) -> Any:
        match tagged:
            case ["array", flavour, code, [*shape]] if all(type(length) is int for length in shape):
                dtype = opaque.parse(code) if isinstance(code, str) else dtype_from_code(code)
                array = np.frombuffer(read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape).copy()
                return Flavour(flavour).restore(array, make_tensor)
            case ["strings", [*shape], *texts]:
                return np.array(texts, _STRINGS).reshape(shape)
            case ["int", digits]:
                return int(digits, 16)
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["dict" | "ordered" as name, *parts]:
                values = list(map(untagged, parts))
                entries = zip(values[::2], values[1::2], strict=True)
                return dict(entries) if name == "dict" else collections.OrderedDict(entries)
            case ["state", items, metadata]:
                return with_metadata(untagged(items), untagged(metadata))
            case ["named", str(name), [*fields], items]:
                return _named_tuple(name, *fields)(*untagged(items))
            case [name, size] if name in _BINARIES:
                return _BINARIES[name](read(size))
            case [name, *items]:
                return _COLLECTIONS[name](map(untagged, items))
            case list() | dict():
                raise ValueError("a value has no tag")
        return tagged

    try:
        return untagged(json.loads(bytes(read(*_LENGTH.unpack(read(_LENGTH.size))))))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise InvalidArgumentError(f"a peer sent a malformed object: {error!r:.200}") from error
