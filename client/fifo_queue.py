"""A blocking queue of tensors, on one device."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from eagermesh.client import scopes, tracing
from eagermesh.client.devices import Device, Handle
from eagermesh.client.effects import (
    UNKNOWN,
    check_traceable_on,
    check_untraced,
    checked_name,
    home_for,
    issue,
    moved,
    out_of_turn,
)
from eagermesh.client.executors import wait_for
from eagermesh.client.steps import Resource
from eagermesh.client.tensor import Tensor, Value
from eagermesh.core.deadline import checked_seconds
from eagermesh.core.errors import Error, InvalidArgumentError
from eagermesh.core.ops_attrs import decode_attrs, encode_attrs


class FIFOQueue:
    """Holds up to `capacity` tensors, of any shapes and dtypes.

    With `shared_name`, this attaches to the worker's queue of that name, or else creates it.
    """

    def __init__(self, capacity: int, *, device: scopes.DeviceLike | None = None, shared_name: str | None = None):
        if isinstance(capacity, bool) or not hasattr(capacity, "__index__") or capacity < 1:
            raise InvalidArgumentError(f"a queue's capacity is a whole number from 1 up, not {capacity!r}")
        shared = shared_name is not None
        name = checked_name(shared_name, "shared_name") if shared else None
        queue = issue("queue", home_for(None, device, shared=shared), capacity=int(capacity), name=name)
        wait_for(queue)
        self._resource, self._capacity = Resource("queue", queue, shared=shared), int(capacity)

    @classmethod
    def _attached(cls, queue: Handle, capacity: int) -> Self:
        attached = cls.__new__(cls)
        attached._resource, attached._capacity = Resource("queue", queue, shared=True), capacity
        return attached

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def device(self) -> Device:
        return self._resource.device

    def enqueue(self, x: Value, *, timeout: float | None = None) -> None:
        """Waits while the queue is full."""
        if trace := tracing.active.get():
            self._trace(trace, "enqueue", [moved(x, self.device)], timeout=timeout)
        else:
            self._wait("enqueue", timeout, moved(x, self.device))

    def dequeue(self, *, timeout: float | None = None) -> Tensor:
        """Waits while the queue is empty. If it raises, it has taken nothing. The tensor stays on its device."""
        if trace := tracing.active.get():
            return Tensor(self._trace(trace, "dequeue", [], timeout=timeout)[0])
        return self._wait("dequeue", timeout)

    def size(self) -> int:
        check_untraced("a queue's size")
        with out_of_turn():
            return int(Tensor(issue("queue_size", self.device, self._resource.handle)))

    def close(self) -> None:
        """For every client. Enqueues then raise AbortedError, and so do dequeues once it is empty."""
        if trace := tracing.active.get():
            self._trace(trace, "close", [])
            return
        with out_of_turn():
            wait_for(issue("queue_close", self.device, self._resource.handle))

    def __repr__(self) -> str:
        return f"FIFOQueue(capacity={self.capacity}, device={self.device!r})"

    def _trace(self, trace: tracing.Trace, call: str, operands: list[Handle], **options: Any) -> list[Handle]:
        check_traceable_on(self.device, call)
        if options.get("timeout") is not None:
            checked_seconds(options["timeout"], "timeout")
        results = [(UNKNOWN, self.device)] if call == "dequeue" else []
        return trace.add_action(call, partial(self._act, call), operands, encode_attrs(options), results)

    def _act(self, call: str, handles: Sequence[Handle], attrs: str) -> list[Handle]:
        result = getattr(self, call)(*map(Tensor, handles), **decode_attrs(attrs))
        return [] if result is None else [result._handle]

    def _wait(self, op: str, timeout: float | None, *operands: Any) -> Tensor:
        seconds = None if timeout is None else checked_seconds(timeout, "timeout")
        queue, ticket = self._resource.handle, issue("queue_ticket", self.device)
        try:
            result = issue(op, self.device, queue, ticket, *operands, timeout=seconds)
            if result.spec.is_known:
                wait_for(result)
            result.settled()
            return Tensor(result)
        except BaseException:
            # After a Ctrl-C the op still waits, or has just taken an element that nobody would see.
            with contextlib.suppress(Error), out_of_turn():
                issue("queue_withdraw", self.device, queue, ticket)
            raise
