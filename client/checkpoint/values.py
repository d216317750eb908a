"""Plain values as the nodes of a manifest's tree. Any JSON parser reads these exactly."""

import base64
from collections.abc import Callable
from typing import Any

import numpy as np

from eagermesh.core.dtypes import as_dtype
from eagermesh.core.foreign import with_metadata

PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, bytearray, np.generic)
COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}

_EXACT_IN_JSON = 2**53


def plain_node(value: Any) -> Any:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray):
        return ["bytes" if isinstance(value, bytes) else "bytearray", base64.b64encode(value).decode()]
    if isinstance(value, np.generic):
        return ["scalar", as_dtype(value.dtype).name, np.asarray(value).tobytes().hex()]
    if isinstance(value, float):
        return ["float", repr(float(value))]
    if isinstance(value, complex):
        return ["complex", repr(value.real), repr(value.imag)]
    if value is None or isinstance(value, bool):
        return value
    return int(value) if abs(value) < _EXACT_IN_JSON else ["int", hex(value)]


def value_of(node: Any, leaf: Callable[[Any], Any]) -> Any:
    """`leaf` gives the value of each node that is neither plain nor a container.

    A node that stands in several places gives one object.
    """
    return _value_once(node, leaf, {})


def _value_once(node: Any, leaf: Callable[[Any], Any], values: dict[int, Any]) -> Any:
    if id(node) not in values:
        values[id(node)] = _value(node, lambda inner: _value_once(inner, leaf, values), leaf)
    return values[id(node)]


def _value(node: Any, inner: Callable[[Any], Any], leaf: Callable[[Any], Any]) -> Any:
    match node:
        case None | bool() | int() | str():
            return node
        case ["int", digits]:
            return int(digits, 16)
        case ["float", digits]:
            return float(digits)
        case ["complex", real, imaginary]:
            return complex(float(real), float(imaginary))
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["bytearray", text]:
            return bytearray(base64.b64decode(text))
        case ["scalar", dtype, digits]:
            return np.frombuffer(bytes.fromhex(digits), as_dtype(dtype))[0]
        case ["dict", pairs]:
            return {inner(key): inner(item) for key, item in pairs}
        case ["dict", pairs, metadata]:
            return with_metadata({inner(key): inner(item) for key, item in pairs}, inner(metadata))
        case [kind, items] if kind in COLLECTIONS:
            return COLLECTIONS[kind](map(inner, items))
    return leaf(node)
