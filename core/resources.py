"""The mutable things that ops with effects work on. The arrays in them are never written to, only replaced."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from eagermesh.core.dtypes import Array
from eagermesh.core.errors import AbortedError, DeadlineError, Error

Outputs: TypeAlias = tuple[Any, ...]

# The outputs of an op that has only an effect.
DONE: Outputs = (np.ones((), bool),)


class Cell:
    """A variable's value."""

    def __init__(self, value: Array) -> None:
        self.value = value
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return self.value.nbytes

    def update(self, change: Callable[[Array], Array]) -> Array:
        with self._lock:
            self.value = change(self.value)
            return self.value


class Slot:
    """Where a recv that came first waits for its send."""

    nbytes = 0

    def __init__(self) -> None:
        self.arrival: Future[Outputs] = Future()

    def fill(self, value: Array) -> None:
        with suppress(InvalidStateError):
            self.arrival.set_result((value,))

    def abandon(self, reason: str) -> None:
        with suppress(InvalidStateError):
            self.arrival.set_exception(AbortedError(reason))


class Ticket:
    """One enqueue or dequeue, which its client can withdraw at any moment, even before the queue has seen it."""

    nbytes = 0

    def __init__(self) -> None:
        self.outcome: Future[Outputs] = Future()
        self.taken: Array | None = None
        self.is_withdrawn = False


class Queue:
    """Callers are served in the order of their arrival. An element moves only once cancelling is impossible."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._elements: deque[Array] = deque()
        self._givers: dict[Ticket, Array] = {}
        self._takers: dict[Ticket, None] = {}
        self._closed = False
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(element.nbytes for element in self._elements)

    def __len__(self) -> int:
        return len(self._elements)

    def put(self, ticket: Ticket, element: Array, /, timeout: float | None) -> Future[Outputs]:
        return self._wait_among(self._givers, ticket, element, timeout, "full")

    def take(self, ticket: Ticket, /, timeout: float | None) -> Future[Outputs]:
        return self._wait_among(self._takers, ticket, None, timeout, "empty")

    def withdraw(self, ticket: Ticket, /) -> None:
        """An element that was already taken goes back to the front, even past the capacity."""
        with self._lock:
            ticket.is_withdrawn = True
            if ticket.taken is not None:
                self._elements.appendleft(ticket.taken)
                ticket.taken = None
        self._dismiss(ticket, DONE)
        self._serve()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._serve()

    def _wait_among(
        self, waiters: dict[Ticket, Any], ticket: Ticket, element: Array | None, timeout: float | None, state: str
    ) -> Future[Outputs]:
        with self._lock:
            if ticket.is_withdrawn:
                ticket.outcome.set_result(DONE)
                return ticket.outcome
            waiters[ticket] = element
        self._serve()
        if not ticket.outcome.done():
            waiting = weakref.ref(ticket)  # a cycle would keep its element until the next collection
            ticket.outcome.add_done_callback(lambda _: self._remove(waiting()))
            if timeout is not None:
                late = DeadlineError(f"the queue stayed {state} for {timeout:g} s, and is unchanged")
                timer = threading.Timer(min(timeout, threading.TIMEOUT_MAX), lambda: self._dismiss(waiting(), late))
                timer.daemon = True
                timer.start()
                ticket.outcome.add_done_callback(lambda _: timer.cancel())
        return ticket.outcome

    def _remove(self, ticket: Ticket | None) -> bool:
        with self._lock:
            for waiters in (self._givers, self._takers):
                if ticket is not None and ticket in waiters:
                    del waiters[ticket]
                    return True
        return False

    def _dismiss(self, ticket: Ticket | None, outcome: Outputs | Error) -> None:
        if ticket and self._remove(ticket) and ticket.outcome.set_running_or_notify_cancel():
            _conclude(ticket, outcome)

    def _serve(self) -> None:
        served: list[tuple[Ticket, Outputs | None]] = []
        with self._lock:
            while True:
                if self._takers and (self._elements or self._closed):
                    ticket = next(iter(self._takers))
                    del self._takers[ticket]
                    if ticket.outcome.set_running_or_notify_cancel():
                        ticket.taken = self._elements.popleft() if self._elements else None
                        served.append((ticket, None if ticket.taken is None else (ticket.taken,)))
                elif self._givers and (len(self._elements) < self.capacity or self._closed):
                    ticket = next(iter(self._givers))
                    element = self._givers.pop(ticket)
                    if ticket.outcome.set_running_or_notify_cancel():
                        if not self._closed:
                            self._elements.append(element)
                        served.append((ticket, None if self._closed else DONE))
                else:
                    break
        for ticket, outputs in served:  # outside the lock, since a future's callbacks take locks of their own
            _conclude(ticket, outputs or AbortedError("the queue is closed, and gives only the elements that it held"))


def _conclude(ticket: Ticket, outcome: Outputs | Error) -> None:
    if isinstance(outcome, Error):
        ticket.outcome.set_exception(outcome)
    else:
        ticket.outcome.set_result(outcome)
