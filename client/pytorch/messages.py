"""PyTorch's point-to-point calls. Messages are flat, since the two ends may shape them differently."""

import contextlib
import inspect
import sys
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from eagermesh.client.pytorch.memory import array_of, overwrite
from eagermesh.collectives.group import Group
from eagermesh.core.concurrency.futures import CallFuture
from eagermesh.core.dtypes import Array
from eagermesh.core.errors import MismatchError
from eagermesh.core.foreign import resolved
from eagermesh.core.telemetry.callsite import warn

_BLOCKING = {inspect.unwrap(call).__code__ for call in (dist.send, dist.recv)}


def caller_will_wait() -> bool:
    """For a method of the process group to ask. PyTorch's `send` is `isend` and a wait, and passes no flag for it."""
    above = sys._getframe(1).f_back
    return bool(above and above.f_back and above.f_back.f_code in _BLOCKING)


def send(group: Group, tensor: torch.Tensor, dst: int, tag: int, blocking: bool) -> CallFuture | None:
    flat = array_of(resolved(tensor)).reshape(-1)
    if not blocking:
        return group.background.send(flat, dst, tag)
    group.send(flat, dst, tag)
    return None


def receive(group: Group, tensor: torch.Tensor, src: int | None, tag: int, blocking: bool) -> CallFuture:
    """The future's result is the source. With `src` None, that may be any rank."""
    plain = resolved(tensor)
    target, received = array_of(plain), CallFuture()

    def finish(answer: Any) -> int:
        source, values = answer if src is None else (src, answer)
        if values is not None:
            _fill(target, values, source)
        if plain is not tensor:
            overwrite(tensor, plain)
        return int(source)

    def finish_later(call: "Future[Any]") -> None:
        received.settle(lambda: finish(call.result()))

    if blocking:
        received.set_result(finish(group.recv_any(tag) if src is None else _receive_now(group, src, tag, target)))
    else:
        call = group.background.recv_any(tag) if src is None else group.background.recv(src, tag)
        call.add_done_callback(finish_later)
    return received


def _receive_now(group: Group, src: int, tag: int, target: Array) -> Any:
    """The values, or None if they have gone straight into the target."""
    if target.flags.carray:
        with contextlib.suppress(MismatchError):  # which leaves the message to be received
            group.recv(src, tag, out=target.reshape(-1))
            return None
    return group.recv(src, tag)


def _fill(target: Array, values: Array, source: int) -> None:
    if (values.size, values.dtype) == (target.size, target.dtype):
        target[...] = values.reshape(target.shape)
        return
    sizes = (
        f"rank {source} sent {values.size} elements of {values.dtype}, "
        f"but the tensor for them holds {target.size} of {target.dtype}"
    )
    if values.size > target.size or values.dtype != target.dtype:
        raise MismatchError(sizes)
    warn(f"{sizes}; the rest of it keeps its old values")  # Gloo allows this, and tells nobody
    target.flat[: values.size] = values
