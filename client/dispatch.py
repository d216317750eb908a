"""The one point that every op passes through: check it, place it, and hand it to its device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eagermesh.client.devices import Device, Handle
from eagermesh.client.executors import entered
from eagermesh.client.placement import place
from eagermesh.core.dtypes import Array, as_dtype, packed
from eagermesh.core.errors import InvalidArgumentError
from eagermesh.core.ops import SCALAR_TYPES, Op, Scalar, Spec, UnknownSpecError, infer, refusal, scalar_key


def dispatch(op: Op, operands: Sequence[Any], attrs: str = "", device: Device | None = None) -> list[Handle]:
    """An operand is a handle, a Python scalar, or anything that NumPy takes as an array."""
    handles = [x for x in operands if type(x) is Handle]
    described: list[Spec | Scalar] = [x.spec for x in handles]
    arrays: dict[int, Array] = {}
    if len(handles) < len(operands):
        weak = op.takes_scalars and not all(type(x) in SCALAR_TYPES for x in operands)
        for i, x in enumerate(operands):
            if weak and type(x) in SCALAR_TYPES:
                described.insert(i, scalar_key(x))
            elif type(x) is not Handle:
                array = arrays[i] = host_array(x)
                described.insert(i, Spec(array.shape, array.dtype))
    try:
        specs = infer(op, attrs, *described)
    except UnknownSpecError:
        specs = ()
    target = place(op, handles, device)
    if not specs and not target._attracts_ops:  # a custom device's parts may differ, and their own ops check them
        described = [x.settled() if type(x) is Handle else known for x, known in zip(operands, described, strict=True)]
        specs = infer(op, attrs, *described)
    if arrays:
        operands = [target._put(arrays[i], borrowed=True) if i in arrays else x for i, x in enumerate(operands)]
    outputs = target._execute(op, attrs, operands, specs)
    if (executors := entered.get()) and not executors[-1]._asynchronous:
        target._wait(outputs[0])
    return outputs


def host_array(value: Any, dtype: Any = None) -> Array:
    """A packed array, which may be the caller's own."""
    if isinstance(value, np.ndarray) and hasattr(value, "filled"):  # naming MaskedArray would import numpy.ma
        raise InvalidArgumentError("a masked array would lose its mask in a tensor; pass x.filled(value)")
    try:
        return packed(np.asarray(value, None if dtype is None else as_dtype(dtype)))
    except (ValueError, TypeError, OverflowError) as error:
        raise refusal(error, f"cannot make a tensor from this {type(value).__name__}: {error}") from None
