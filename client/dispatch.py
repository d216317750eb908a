"""The one point that every op passes through: check it, place it, and hand it to its device."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from eagermesh.client import tracing
from eagermesh.client.devices import Device, Handle
from eagermesh.client.executors import entered
from eagermesh.client.placement import place
from eagermesh.client.recording import recorded_as_one, recorders
from eagermesh.core import metrics
from eagermesh.core.dtypes import Array, as_dtype, is_masked, packed
from eagermesh.core.errors import InvalidArgumentError
from eagermesh.core.ops import SCALAR_TYPES, Op, Scalar, Spec, UnknownSpecError, infer, refusal, scalar_key
from eagermesh.core.ops_partial import infer_partially


def dispatch(op: Op, operands: Sequence[Any], attrs: str = "", device: Device | None = None) -> list[Handle]:
    """An operand is a handle, a Python scalar, or anything that NumPy takes as an array."""
    handles = [x for x in operands if type(x) is Handle]
    arrays: dict[int, Array] = {}
    if len(handles) == len(operands):
        described: list[Spec | Scalar] = [x.spec for x in handles]
    else:
        operands = [x.resolved() if type(x) is tracing.Symbol else x for x in operands]
        handles = [x for x in operands if isinstance(x, Handle)]
        described = _describe(op, operands, arrays)
    try:
        specs = infer(op, attrs, *described)
    except UnknownSpecError:
        specs = ()
    except InvalidArgumentError as error:
        metrics.count_error(error, "op")
        raise
    target, trace = place(op, handles, device), tracing.active.get()
    if not specs and not target._attracts_ops:  # a custom device's parts may differ, and their own ops check them
        described = [x.settled() if isinstance(x, Handle) else y for x, y in zip(operands, described, strict=True)]
        specs = (infer_partially if trace else infer)(op, attrs, *described)
    if arrays:
        operands = [tracing.put(target, arrays[i], borrowed=True) if i in arrays else x for i, x in enumerate(operands)]
    if target._attracts_ops:
        outputs = recorded_as_one(op.name, operands, attrs, partial(target._execute, op, attrs, operands, specs))
    else:
        outputs = (
            trace.add_op(op, attrs, operands, specs, target) if trace else target._execute(op, attrs, operands, specs)
        )
        for recorder in recorders.get():
            recorder._record(op.name, operands, attrs, outputs, None)
    if (executors := entered.get()) and not executors[-1]._asynchronous and not trace:
        target._wait(outputs[0])
    return outputs


def _describe(op: Op, operands: Sequence[Any], arrays: dict[int, Array]) -> list[Spec | Scalar]:
    """Also notes the operands that must become tensors."""
    weak = op.takes_scalars and not all(type(x) in SCALAR_TYPES for x in operands)
    described: list[Spec | Scalar] = []
    for i, x in enumerate(operands):
        if isinstance(x, Handle):
            described.append(x.spec)
        elif weak and type(x) in SCALAR_TYPES:
            described.append(scalar_key(x))
        else:
            array = arrays[i] = host_array(x)
            described.append(Spec(array.shape, array.dtype))
    return described


def host_array(value: Any, dtype: Any = None) -> Array:
    """A packed array, which may be the caller's own."""
    if is_masked(value):
        raise InvalidArgumentError("a masked array would lose its mask in a tensor; pass x.filled(value)")
    try:
        return packed(np.asarray(value, None if dtype is None else as_dtype(dtype)))
    except (ValueError, TypeError, OverflowError) as error:
        raise refusal(error, f"cannot make a tensor from this {type(value).__name__}: {error}") from None
