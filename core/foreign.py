"""PyTorch's tensors and state dicts as arrays and dicts, and back. Only the program ever imports PyTorch."""

import copy
import sys
from collections import OrderedDict
from typing import Any

import numpy as np

from eagermesh.core.dtypes import Array, bfloat16
from eagermesh.core.errors import InvalidArgumentError

_METADATA = "_metadata"


def is_torch(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_pending(x: Any) -> bool:
    """Whether `x` is a PyTorch view whose memory holds the negatives or the conjugates of its values."""
    return hasattr(x, "resolve_neg") and bool(x.is_neg() or x.is_conj())


def resolved(x: Any) -> Any:
    """`x`, or a copy whose memory holds its values. DLPack has no flag for a pending sign, and drops it."""
    return x.resolve_conj().resolve_neg() if is_pending(x) else x


def from_torch(tensor: Any) -> Array:
    """The tensor's own memory, unless a sign is pending. `Tensor.numpy()` would forbid resizing it for good."""
    torch = sys.modules["torch"]
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        raise InvalidArgumentError(
            f"expected a dense tensor on the CPU, not a {'nested' if tensor.is_nested else tensor.layout} one on "
            f"{tensor.device}; convert it with .cpu() or .to_dense()"
        )
    if not _has_memory(tensor):
        raise InvalidArgumentError(
            f"this {type(tensor).__name__} has no memory of its own; pass a plain tensor, such as a DTensor's "
            "to_local() or full_tensor()"
        )
    plain = resolved(tensor.detach())
    if plain.dtype is torch.bfloat16:
        return np.from_dlpack(plain.view(torch.int16)).view(bfloat16)
    try:
        return np.from_dlpack(plain)
    except (BufferError, RuntimeError):
        raise InvalidArgumentError(f"dtype {plain.dtype} is not supported; convert it, as with .float()") from None


def _has_memory(tensor: Any) -> bool:
    """A subclass that wraps other tensors has none, and nor has a parameter whose storage FSDP has freed."""
    try:
        return bool(tensor.untyped_storage().data_ptr() or not tensor.numel())
    except RuntimeError:
        return False


def to_torch(array: Array) -> Any:
    """A tensor that takes the array over. In a program that has not imported PyTorch, it stays an array."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "from_numpy"):
        return array
    if array.dtype == bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def note_written(x: Any) -> None:
    """Lets autograd refuse a backward pass that needs the values which `x` had."""
    if is_torch(x) and x.requires_grad:
        sys.modules["torch"].autograd.graph.increment_version(x)


def metadata_of(mapping: Any) -> Any:
    """What a module's `state_dict` carries beside its items: the versions by which `load_state_dict` reads them."""
    return getattr(mapping, _METADATA, None) if isinstance(mapping, OrderedDict) else None


def with_metadata(items: dict[Any, Any], metadata: Any) -> dict[Any, Any]:
    """The metadata is copied, since `load_state_dict` may write to it."""
    if metadata is None:
        return items
    state = OrderedDict(items)
    setattr(state, _METADATA, copy.deepcopy(metadata))
    return state
