"""The one point that every op passes through: check it, place it, and hand it to its device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eagermesh.client import scopes
from eagermesh.client.devices import Device, Handle
from eagermesh.core.dtypes import Array, as_dtype, packed
from eagermesh.core.errors import InvalidArgumentError
from eagermesh.core.ops import SCALAR_TYPES, Op, Scalar, Spec, UnknownSpecError, infer, scalar_key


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
        for handle in handles:
            handle.settled()
        return dispatch(op, operands, attrs, device)
    target = _place(handles, device)
    if arrays:
        operands = [target._put(arrays[i], borrowed=True) if i in arrays else x for i, x in enumerate(operands)]
    return target._execute(op, attrs, operands, specs)


def host_array(value: Any, dtype: Any = None) -> Array:
    """A packed array, which may be the caller's own."""
    if isinstance(value, np.ndarray) and hasattr(value, "filled"):  # naming MaskedArray would import numpy.ma
        raise InvalidArgumentError("a masked array would lose its mask in a tensor; pass x.filled(value)")
    try:
        return packed(np.asarray(value, None if dtype is None else as_dtype(dtype)))
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidArgumentError(f"cannot make a tensor from this {type(value).__name__}: {error}") from None


def _place(handles: Sequence[Handle], wanted: Device | None) -> Device:
    if not handles:
        return scopes.find_device(wanted)
    home = handles[0].device
    owner = home._owner
    scattered = False
    for handle in handles:
        if handle.device is not home:
            scattered = True
            owner = scopes.joint_owner(owner, handle.device._owner)
    if chosen := wanted or scopes.scope.get():
        return scopes.resolve(chosen, owner)
    owner.check()
    if scattered:
        home = max(handles, key=lambda handle: (handle.device._attracts_ops, handle.spec.nbytes)).device
    return owner.local if home is scopes.NO_CONTEXT.local else home
