"""PyTorch's point-to-point calls. Messages are flat, since the two ends may shape them differently."""

import inspect
import sys
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from eagermesh.client.pytorch.memory import array_of, overwrite
from eagermesh.collectives.group import Group
from eagermesh.core.concurrency.futures import CallFuture
from eagermesh.core.foreign import resolved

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
    """The future's result is the source. With `src` None, that may be any rank.

    A message that does not fit is refused, and can still be received. Gloo would fill the tensor's start with it.
    """
    plain = resolved(tensor)
    target, received = array_of(plain), CallFuture()
    flat = target.reshape(-1) if target.flags.carray else np.empty(target.size, target.dtype)

    def finish(answer: Any) -> int:
        if not target.flags.carray:
            target[...] = flat.reshape(target.shape)
        if plain is not tensor:
            overwrite(tensor, plain)
        return int(answer[0]) if src is None else src

    calls: Any = group if blocking else group.background
    outcome = calls.recv_any(tag, out=flat) if src is None else calls.recv(src, tag, out=flat)
    if blocking:
        received.set_result(finish(outcome))
    else:
        outcome.add_done_callback(lambda call: received.settle(lambda: finish(call.result())))
    return received
