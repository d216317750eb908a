"""A rank's life in a group: it reacts to what it hears, and leaves in good order."""

import atexit
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

from eagermesh.collectives.channel import Channel, Request, is_name
from eagermesh.collectives.engines import backend
from eagermesh.collectives.futures import CallFuture, Errands
from eagermesh.collectives.messages.post import Post
from eagermesh.collectives.named_calls import NamedCalls
from eagermesh.collectives.roster import Ending, aborted
from eagermesh.collectives.seat import Seat
from eagermesh.collectives.standing import Standing
from eagermesh.core import forking
from eagermesh.core.deadline import Deadline
from eagermesh.core.errors import PeerLostError

_FAREWELL_SECS = 1.0


class Participant:
    def __init__(self, seat: Seat, timeout: float) -> None:
        self.seat, self._roster = seat, seat.roster
        self.standing = Standing(seat, timeout)
        self.channel = Channel(seat, self.standing)
        self.post = Post(seat, self.standing)
        self._named = NamedCalls(
            seat,
            self.standing,
            lambda deadline: self.form_part("named", range(len(seat.roster.tasks)), deadline)._participant,
        )
        self._errands = Errands("background")
        self.on_close: list[Callable[[], None]] = []
        self._lock = threading.RLock()
        self.closed: Ending | None = None
        forking.disable_in_child(self)
        atexit.register(self._leave_at_exit)
        # A child of multiprocessing runs these finalizers at its end, and not atexit's.
        self._leave_in_child = Finalize(None, self._leave_at_exit, exitpriority=0)
        self.standing.on_end = seat.monitor.on_change = self._react
        self._react()

    def submit(self, *arguments: Any) -> CallFuture:
        """Starts a collective in the background."""
        request = Request(*arguments)
        deadline = self.channel.deadline_of(request)
        if is_name(request.name):
            return self._named.submit(request, deadline)
        future = CallFuture()
        with self._lock:  # jobs must stand in the order of their turns
            self._errands.add(
                partial(
                    future.settle,
                    partial(self.channel.perform_in_turn, self.channel.queue(self._errands), request, deadline),
                )
            )
        return future

    def form_part(self, label: str, ranks: Sequence[int], deadline: Deadline) -> Any:
        group = self.seat.form_part(label, ranks, deadline, self.standing.timeout)
        group._make_tensors_with(self.standing.make_tensor)
        return group

    def abort(self, reason: str) -> None:
        self.standing.require_own_process()
        if not self._roster.stopped:
            ending = aborted(f"{self._roster.name([self._roster.rank])} aborted the group{reason and ': '}{reason}")
            self.stop(ending)
            self.seat.monitor.tell({"type": "aborted", **ending.notice()})

    def close(self, failure: BaseException | None = None, replaced: Ending | None = None) -> None:
        """A group that is `replaced` says no farewell, which would prove to its peers that this task has gone."""
        if self.standing.inherited:
            return
        with self._lock:
            if self.closed:
                return
            self.closed = replaced or aborted("the group is closed")
        atexit.unregister(self._leave_at_exit)
        self._leave_in_child.cancel()
        try:
            if replaced:
                self._roster.stopped = replaced
                self._react()
            else:
                self._take_leave(failure)
        finally:
            self._named.close()
            self._errands.close()
            self.post.close()
            self.channel.close()
            self.seat.resources.close()
            backend.release_pool()
            for callback in self.on_close:
                callback()

    def _take_leave(self, failure: BaseException | None) -> None:
        roster, monitor = self._roster, self.seat.monitor
        flushing = set() if roster.stopped else self.post.begin_flush()
        self.stop(aborted("the group is closed"))
        calls = self.standing.finished()
        how = "left the group"
        if failure and not isinstance(failure, SystemExit):
            how = f"failed with {type(failure).__name__}{': ' * bool(str(failure))}{failure},"
        message = f"{roster.name([roster.rank])} {how} after {calls} collective{'s' * (calls != 1)}"
        notice = {"type": "left", **self.standing.ending(PeerLostError(message, [roster.rank])).notice()}
        monitor.tell({**notice, "flushing": True}, flushing)
        monitor.tell({**notice, "flushing": False}, monitor.listening - flushing)
        self.post.flush(flushing)
        with monitor.changed:  # until peers have read the notice, the end of this task's server looks like a death
            monitor.changed.wait_for(lambda: not monitor.listening, _FAREWELL_SECS)

    def _leave_at_exit(self) -> None:
        # In an interactive interpreter the last error is not why the process ends.
        self.close(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))

    def stop(self, ending: Ending) -> None:
        self._roster.stop(ending)
        self._react()

    def _react(self) -> None:
        with self._lock:
            if self._roster.stopped or self._roster.endings:
                self.channel.shut()
            self.post.react()
            if self._roster.stopped:
                self._named.stop(self._roster.stopped)

    def _after_fork(self) -> None:
        self.standing.inherited = True
        self.channel._after_fork()
