"""A rank's life in a group: it reacts to what it hears, and leaves in good order."""

import atexit
import sys
import threading
from collections.abc import Callable

from eagermesh.collectives import backend
from eagermesh.collectives.channel import Channel
from eagermesh.collectives.post import Post
from eagermesh.collectives.roster import Ending, aborted
from eagermesh.collectives.seat import Seat
from eagermesh.collectives.standing import Standing
from eagermesh.core import forking
from eagermesh.core.errors import PeerLostError

_FAREWELL_SECS = 1.0


class Participant:
    def __init__(self, seat: Seat, timeout: float) -> None:
        self.seat, self._roster = seat, seat.roster
        self.standing = Standing(seat, timeout)
        self.channel = Channel("ordered", seat, seat.lanes, self.standing, uses_arena=True)
        self.post = Post(seat, self.standing)
        self.on_close: list[Callable[[], None]] = []
        self._lock = threading.RLock()
        self._closing = False
        forking.disable_in_child(self)
        atexit.register(self._leave_at_exit)
        self.standing.on_end = seat.monitor.on_change = self._react
        self._react()

    def abort(self, reason: str) -> None:
        self.standing.require_own_process()
        if not self._roster.stopped:
            ending = aborted(f"{self._roster.name([self._roster.rank])} aborted the group{reason and ': '}{reason}")
            self._stop(ending)
            self.seat.monitor.tell({"type": "aborted", **ending.notice()})

    def close(self, failure: BaseException | None = None) -> None:
        if self.standing.inherited:
            return
        with self._lock:
            if self._closing:
                return
            self._closing = True
        atexit.unregister(self._leave_at_exit)
        try:
            self._take_leave(failure)
        finally:
            self.post.close()
            self.channel.close()
            self.seat.resources.close()
            backend.release_pool()
            for callback in self.on_close:
                callback()

    def _take_leave(self, failure: BaseException | None) -> None:
        roster, monitor = self._roster, self.seat.monitor
        flushing = set() if roster.stopped else self.post.begin_flush()
        self._stop(aborted("the group is closed"))
        calls = self.standing.progress["ordered"]()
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

    def _stop(self, ending: Ending) -> None:
        self._roster.stop(ending)
        self._react()

    def _react(self) -> None:
        with self._lock:
            if self._roster.stopped or self._roster.endings:
                self.channel.shut()
            self.post.react()

    def _after_fork(self) -> None:
        self.standing.inherited = True
        self.channel._after_fork()
