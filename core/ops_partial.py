"""Specs of which lengths, the rank or the dtype are unknown, as they may be in a trace."""

from typing import Any

from eagermesh.core.ops import Op, Scalar, Spec, infer
from eagermesh.core.ops_rules import UNKNOWN


def plain(spec: Spec) -> Spec:
    """An op that promises nothing gives one unknown length and no dtype, which says nothing of the rank."""
    return Spec(UNKNOWN, UNKNOWN) if spec.dtype is None and spec.shape == (None,) else spec


def admits(general: Spec, particular: Spec) -> bool:
    """Whether every array that fits `particular` fits `general`."""
    (shape, dtype), (own_shape, own_dtype) = plain(general), plain(particular)
    if dtype is not None and not _same(dtype, own_dtype):
        return False
    if shape is None or own_shape is None:
        return shape is None
    return len(shape) == len(own_shape) and all(m in (None, n) for m, n in zip(shape, own_shape, strict=True))


def joined(a: Spec, b: Spec) -> Spec:
    """The most specific spec that admits both."""
    a, b = plain(a), plain(b)
    dtype = a.dtype if _same(a.dtype, b.dtype) else UNKNOWN
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Spec(UNKNOWN, dtype)
    return Spec(tuple(m if m == n else UNKNOWN for m, n in zip(a.shape, b.shape, strict=True)), dtype)


def merged(a: Spec, b: Spec) -> Spec | None:
    """All that both say, or None if they conflict."""
    a, b = plain(a), plain(b)
    shape = b.shape if a.shape is None else a.shape
    if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
        shape = tuple(n if m is None else m for m, n in zip(a.shape, b.shape, strict=True))
    both = Spec(shape, b.dtype if a.dtype is None else a.dtype)
    return both if admits(a, both) and admits(b, both) else None


def _same(a: Any, b: Any) -> bool:
    """To NumPy, None equals float64."""
    return a is not None and b is not None and bool(a == b)


def infer_partially(op: Op, attrs: str, *operands: Spec | Scalar) -> tuple[Spec, ...]:
    return infer(op, attrs, *operands)
