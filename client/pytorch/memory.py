"""NumPy's view of a torch tensor's memory."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from eagermesh.core.dtypes import DTYPES, Array, bfloat16
from eagermesh.core.errors import InvalidArgumentError

_TYPESTRS = {getattr(torch, dtype.name): dtype.str for dtype in DTYPES} | {torch.bfloat16: np.dtype(np.uint16).str}
_DTYPES = {getattr(torch, dtype.name): dtype for dtype in DTYPES}
ORDINARY = (torch.Tensor, torch.nn.Parameter)
# NumPy makes an array fastest from a buffer and an offset. A buffer cannot start at address 0.
_ADDRESS_SPACE = memoryview((ctypes.c_char * sys.maxsize).from_address(1))


class _Memory:
    """An array's base. `Tensor.numpy()` would forbid resizing the storage for good, which FSDP and others need."""

    __slots__ = ("__array_interface__", "storage")

    def __init__(self, interface: dict[str, object], storage: torch.UntypedStorage) -> None:
        self.__array_interface__, self.storage = interface, storage


def array_of(tensor: torch.Tensor, *, arithmetic: bool = False) -> Array:
    """The same memory, with the same strides. Without `arithmetic`, types such as float8 pass as integers."""
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        raise InvalidArgumentError(
            f"expected a dense tensor on the CPU, not a {tensor.layout} one on {tensor.device}; "
            "convert it with .cpu() or .to_dense()"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise InvalidArgumentError("the tensor is a lazy view; pass tensor.resolve_conj().resolve_neg()")
    dtype, address = tensor.dtype, tensor.data_ptr()
    if (typestr := _TYPESTRS.get(dtype)) is None:
        if arithmetic:
            raise InvalidArgumentError(f"cannot reduce dtype {dtype}; convert it, for example with .float()")
        typestr = np.dtype(f"u{dtype.itemsize}").str
    if address:
        strides = None if tensor.is_contiguous() else tuple(step * dtype.itemsize for step in tensor.stride())
        interface = {"version": 3, "data": (address, False), "typestr": typestr, "shape": tensor.shape}
        array = np.asarray(
            _Memory(interface | {"strides": strides} if strides else interface, tensor.untyped_storage())
        )
    elif tensor.numel():
        raise InvalidArgumentError(f"this {type(tensor).__name__} has no memory of its own; pass a plain tensor")
    else:
        array = np.empty(tensor.shape, typestr)
    return array.view(bfloat16) if dtype is torch.bfloat16 else array


def borrowed(tensor: torch.Tensor) -> Array | None:
    """A far cheaper `in_place`, for an ordinary, contiguous tensor, which must outlive the array."""
    if (
        type(tensor) in ORDINARY
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_neg() or tensor.is_conj())
        and (dtype := _DTYPES.get(tensor.dtype)) is not None
        and (address := tensor.data_ptr())
    ):
        return np.ndarray(tensor.shape or 1, dtype, _ADDRESS_SPACE, address - 1)
    return None


def in_place(tensor: torch.Tensor, *, arithmetic: bool = False) -> Array:
    """For a call whose ranks must agree on the shape. A scalar passes for a vector of one, as Gloo's users expect."""
    array = array_of(tensor, arithmetic=arithmetic)
    return array if array.ndim else array.reshape(1)


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """On any thread, whichever mode the tensor was made in."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)


@contextlib.contextmanager
def filling(arrays: Sequence[Array]) -> Iterator[list[Array]]:
    """Flat stand-ins to write to. Each is the array's own memory if that is contiguous, and else is copied back."""
    flats = [array.reshape(-1) if array.flags.carray else np.empty(array.size, array.dtype) for array in arrays]
    yield flats
    for array, flat in zip(arrays, flats, strict=True):
        if not array.flags.carray:
            array[...] = flat.reshape(array.shape)


def flat_pair(first: torch.Tensor, second: torch.Tensor, *, arithmetic: bool = False) -> tuple[Array, Array] | None:
    """Flat arrays, if both are contiguous, of one dtype, and apart. A call on others decides in its turn what to do."""
    try:
        one, other = array_of(first, arithmetic=arithmetic), array_of(second, arithmetic=arithmetic)
    except InvalidArgumentError:
        return None
    fit = one.flags.carray and other.flags.carray and one.dtype == other.dtype and not np.may_share_memory(one, other)
    return (one.reshape(-1), other.reshape(-1)) if fit else None


def apart(source: Array, targets: Sequence[Array]) -> Array:
    """The source, or a copy if writing to the targets could change it."""
    return source.copy() if any(np.may_share_memory(source, target) for target in targets) else source
