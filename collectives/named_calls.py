"""Background collectives that pair by name.

Ranks may make them in any order, so they run in a twin of the group, in the order that rank 0 announces.
"""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from eagermesh.collectives.channel import Channel, Request
from eagermesh.collectives.futures import CallFuture, Errands
from eagermesh.collectives.pacing import TICK_SECS
from eagermesh.collectives.roster import Ending
from eagermesh.collectives.seat import Seat
from eagermesh.collectives.standing import Standing
from eagermesh.core import metrics
from eagermesh.core.deadline import Deadline
from eagermesh.core.errors import AbortedError, DeadlineError, Error

log = logging.getLogger("eagermesh")


class Twin(Protocol):
    channel: Channel
    seat: Seat

    def stop(self, ending: Ending) -> None: ...

    def close(self) -> None: ...


class _Waiting(NamedTuple):
    request: Request
    deadline: Deadline
    future: CallFuture

    @property
    def title(self) -> str:
        return f"background {self.request.kind.__name__} {self.request.name!r}"


class NamedCalls:
    def __init__(self, seat: Seat, standing: Standing, form_twin: Callable[[Deadline], Twin]) -> None:
        self._roster, self._monitor, self._standing, self._form_twin = seat.roster, seat.monitor, standing, form_twin
        self._twin: Twin | None = None
        self._waiting: dict[str, deque[_Waiting]] = {}
        self._errands = Errands("named")

    def submit(self, request: Request, deadline: Deadline) -> CallFuture:
        future, monitor = CallFuture(), self._monitor
        with monitor.changed:
            self._waiting.setdefault(request.name, deque()).append(_Waiting(request, deadline, future))
            monitor.agenda.post(self._roster.rank, request.name)
            monitor.changed.notify_all()
        monitor.tell({"type": "posted", "name": request.name})
        self._errands.add(self._run_next)
        return future

    def stop(self, ending: Ending) -> None:
        if self._twin:
            self._twin.stop(ending)

    def close(self) -> None:
        self._errands.close()
        if self._twin:
            self._twin.close()

    def _run_next(self) -> None:
        try:
            call = self._await_next()
        except Error as error:
            self._standing.end(error)
            self._fail_all(error)
            return
        if call:
            call.future.settle(partial(self._perform, call))

    def _await_next(self) -> _Waiting | None:
        monitor, checked = self._monitor, Deadline(0)
        with monitor.changed:
            while self._waiting:
                if error := self._roster.refusal(next(iter(self._waiting.values()))[0].title):
                    raise error
                if monitor.agenda.order:
                    queue = self._waiting[name := monitor.agenda.order.popleft()]
                    if len(queue) == 1:
                        del self._waiting[name]
                    return queue.popleft()
                monitor.changed.wait(TICK_SECS)
                if checked.elapsed > TICK_SECS:
                    self._check_deadlines()
                    checked = Deadline(0)
        return None

    def _check_deadlines(self) -> None:
        rank = self._roster.rank
        for name, queue in self._waiting.items():
            for call in queue:
                if call.deadline.expired or call.deadline.report_due():
                    whom = self._roster.name(self._monitor.agenda.missing(name) or [0])
                    if call.deadline.expired:
                        raise DeadlineError(
                            f"{call.title} timed out on rank {rank} after {call.deadline.seconds:g} s, waiting for "
                            f"{whom} to make a background call of that name"
                        )
                    log.warning(
                        "%s has taken %.0f s on rank %d, waiting for %s", call.title, call.deadline.elapsed, rank, whom
                    )

    def _perform(self, call: _Waiting) -> Any:
        if self._roster.rank == 0:
            self._monitor.tell({"type": "next", "name": call.request.name})
        try:
            self._twin = self._twin or self._form_twin(call.deadline)
            if self._roster.stopped:  # while the twin was forming
                self._twin.stop(self._roster.stopped)
            channel = self._twin.channel
            return channel.perform_in_turn(channel.queue(), call.request, call.deadline)
        except Exception as error:
            if not self._twin or self._twin.seat.roster.endings:
                self._standing.end(error if isinstance(error, Error) else AbortedError(str(error)))
            raise

    def _fail_all(self, error: Error) -> None:
        with self._monitor.changed:
            calls = [call for queue in self._waiting.values() for call in queue]
            self._waiting.clear()
        for call in calls:
            metrics.count_error(error, "collective")
            call.future.set_exception(error if str(error).startswith(call.title) else self._roster.refusal(call.title))
