"""A rank's life in a group: it reacts to what it hears, and leaves in good order."""

import atexit
import contextlib
import logging
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

from eagermesh.collectives.calls.session import Session
from eagermesh.collectives.messages.messenger import Messenger
from eagermesh.collectives.sequencing.background_calls import BackgroundCalls
from eagermesh.collectives.sequencing.callbacks import CollectiveFuture
from eagermesh.collectives.sequencing.channel import Channel, Request
from eagermesh.collectives.sequencing.named_calls import NamedCalls
from eagermesh.collectives.state.group_tree import GroupTree
from eagermesh.collectives.state.rank import RankState
from eagermesh.collectives.state.roster import Ending, aborted
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.shielding import Shield
from eagermesh.core.errors import PeerLostError
from eagermesh.core.system import forking
from eagermesh.core.system.exit_status import fail_at_exit, uncaught_exception
from eagermesh.native import pool

log = logging.getLogger("eagermesh")

_FAREWELL_SECS = 1.0
_CLOSED = "the group is closed"


class Participant:
    def __init__(self, state: RankState) -> None:
        self.state, self._roster = state, state.roster
        self.formed_at = time.monotonic()
        self.tree = GroupTree(self)
        self.channel = Channel(state, lambda request: self._background.submit_blocking(request))
        self.messenger = Messenger(state)
        self.named = NamedCalls(state, self._form_twin)
        self._background: BackgroundCalls = BackgroundCalls(state, self.channel, self.named)
        self.on_close: list[Callable[[], None]] = []
        self._lock = threading.RLock()
        self.closed: Ending | None = None
        self._has_aborted = False
        forking.disable_in_child(self)
        atexit.register(self._leave_at_exit)
        # A child of multiprocessing runs these finalizers at its end, and not atexit's.
        self._leave_in_child = Finalize(None, self._leave_at_exit, exitpriority=0)
        state.monitor.on_change = self._react
        self._react()
        if state.late_links:
            state.late_links.start(self.messenger)

    @property
    def is_busy(self) -> bool:
        """Whether any background call, or a callback of one, has yet to end."""
        return self._background.is_busy or self.messenger.is_busy

    def submit(self, *arguments: Any) -> CollectiveFuture:
        """Starts a collective in the background."""
        return self._background.submit(Request(*arguments))

    def form_part(self, label: str, ranks: Sequence[int], deadline: Deadline, is_droppable: bool = False) -> Any:
        """A droppable group lasts only while something refers to it."""
        shield: Shield[Any] = Shield(discard=lambda group: group.participant.abandon(weak.interrupt))
        weak = weakref.proxy(shield)  # a cycle would hold the result, and so keep a dropped subgroup open
        watched = shield.watch(deadline, f"rank {self._roster.rank}", "a collective")

        def form() -> Any:
            # A loop that splits must not outrun the closing of what it drops.
            if self.tree.freeing.acquire(timeout=deadline.remaining(_FAREWELL_SECS)):
                self.tree.freeing.release()
            group = self.state.form_part(label, ranks, watched, self.state.timeout)
            group.state.tensors = self.state.tensors
            group.participant.join_tree(self.tree)
            if is_droppable:
                group.keeper = group.succession.make_keeper()
            return group

        return shield.run(form)

    def succeed(self, old: "Participant") -> None:
        """Takes over from the last generation. The program knows why that ended, but maybe not of other failures."""
        self.state.tensors = old.state.tensors
        self.on_close, old.on_close = old.on_close, []
        self.join_tree(old.tree, as_head=old.tree.head is old)
        if unseen := old._background.take_unseen_failure():
            self.messenger.failures.add(unseen)

    def join_tree(self, tree: "GroupTree[Participant]", as_head: bool = False) -> None:
        self.tree = tree
        tree.add(self)
        if as_head:
            tree.head = self
        elif not tree.head.closed:  # the head closes it at exit, once all their background calls have ended
            self._forget_exit()

    def refuse(self, kind: str, reason: str) -> None:
        """Stands in for a collective whose argument this rank cannot supply, and fails it on every other rank."""

        def refuse(session: Session, *unused: None) -> None:
            session.refuse(kind, reason)

        self.channel.call(refuse, None, None, None, None, None)

    def abort(self, reason: str) -> None:
        self.state.require_own_process()
        if not self._roster.stopped:
            Shield[None]().run(partial(self._abort, reason))

    def close(self, failure: BaseException | None = None) -> None:
        """With no `failure`, finishes the background calls, and raises the first error that the program has not seen.

        The first group of a job closes its subgroups too.
        """
        is_clean = failure is None or (isinstance(failure, SystemExit) and not failure.code)
        is_clean &= not isinstance(sys.exception(), KeyboardInterrupt)  # as in a `finally` after Ctrl-C
        unseen = self._close(partial(self._leave, failure, finishes=is_clean))
        if unseen and is_clean:
            for other in unseen[1:]:
                unseen[0].add_note(f"also: {other}")
            raise unseen[0]
        self._log(unseen)

    def abandon(self, failure: BaseException | None = None) -> None:
        """Leaves at once, which fails the background calls."""
        self._log(self._close(partial(self._leave, failure, finishes=False)))

    def leave_dropped(self) -> None:
        """Closes a subgroup that the program has dropped. The job's group reports its failures in the end."""
        with self.tree.freeing:
            if self.closed or self.tree.is_closing:
                return
            for unseen in self._close(partial(self._leave, None, finishes=True)):
                self.tree.head.messenger.failures.add(unseen)

    def retire(self, replaced: Ending) -> None:
        """A group that is replaced says no farewell, which would prove to its peers that this task has gone."""

        def retire() -> list[BaseException]:
            if self._mark_closed(replaced):
                self._roster.stopped = replaced
                self._react()
                self._release()
            return []

        self._close(retire)

    def _form_twin(self, deadline: Deadline) -> "Participant":
        twin: Participant = self.form_part("named", range(len(self._roster.tasks)), deadline).participant
        self.tree.remove(twin)  # it closes with this group, and tells this one of its failures
        twin._forget_exit()
        return twin

    def _abort(self, reason: str) -> None:
        ending = aborted(f"{self._roster.name([self._roster.rank])} aborted the group{reason and ': '}{reason}")
        self._has_aborted = self.state.end_is_reported = True
        self.stop(ending)
        self.state.monitor.tell(ending.notice("aborted"))

    def _close(self, work: Callable[[], list[BaseException]]) -> list[BaseException]:
        """An interrupt ends the waiting, but the group still closes whole."""
        if self.state.inherited or (self.closed and not self.on_close):
            return []
        try:
            return [] if self.closed else Shield(discard=self._log, hurry=self._stop_waiting).run(work)
        finally:
            while self.closed and self.on_close:
                self.on_close.pop(0)()

    def _log(self, unseen: list[BaseException]) -> None:
        for error in unseen:
            log.warning("a background call of rank %d had failed: %s", self._roster.rank, error)

    def _closing_together(self) -> list["Participant"]:
        return [self, *self.tree.subgroups] if self.tree.head is self else [self]

    def _stop_waiting(self) -> None:
        for each in self._closing_together():
            if not each.closed:
                each.stop(aborted(_CLOSED))

    def _mark_closed(self, ending: Ending) -> bool:
        """Only one caller gets True."""
        with self._lock:
            was_open, self.closed = not self.closed, self.closed or ending
        return was_open

    def _leave(self, failure: BaseException | None, finishes: bool) -> list[BaseException]:
        """Returns the failures that the program has not seen."""
        if self.tree.head is self:
            with self.tree.freeing:  # a dropped subgroup may be delivering its last messages
                self.tree.is_closing = True
        while finishes:
            for each in (together := self._closing_together()):
                each._background.finish()
                each.messenger.finish_sends()
            finishes = any(each._background.has_calls for each in together)  # a callback has called another group
        unseen: list[BaseException | None] = []
        with contextlib.ExitStack() as leaving:
            # This group goes first, so that a peer which hears from a subgroup already knows why.
            for each in reversed(self._closing_together()):
                leaving.callback(each._leave_alone, failure, unseen)
        return [error for error in unseen if error]

    def _leave_alone(self, failure: BaseException | None, unseen: list[BaseException | None]) -> None:
        if self._mark_closed(aborted(_CLOSED)):
            unseen.append(self._background.take_unseen_failure())
            try:
                self._say_goodbye(failure)
                unseen.append(None if self._has_aborted else self.messenger.failures.take())
            finally:
                self._release()

    def _release(self) -> None:
        self._forget_exit()
        self.tree.remove(self)
        self._background.close()
        self.messenger.close()
        self.channel.close()
        self.state.resources.close()
        pool.release()

    def _forget_exit(self) -> None:
        atexit.unregister(self._leave_at_exit)
        self._leave_in_child.cancel()

    def _say_goodbye(self, failure: BaseException | None) -> None:
        roster, monitor = self._roster, self.state.monitor
        flushing = set() if roster.stopped else self.messenger.begin_flush()
        self.stop(aborted(_CLOSED))
        calls = self.state.finished()
        how = "left the group"
        if failed := bool(failure and not isinstance(failure, SystemExit)):
            how = f"failed with {type(failure).__name__}{': ' * bool(str(failure))}{failure},"
        message = f"{roster.name([roster.rank])} {how} after {calls} collective{'s' * (calls != 1)}"
        notice = {**self.state.ending(PeerLostError(message, [roster.rank])).notice("left"), "failed": failed}
        monitor.tell({**notice, "flushing": sorted(flushing)})
        self.messenger.flush(flushing)
        monitor.await_release(_FAREWELL_SECS)

    def _leave_at_exit(self) -> None:
        try:
            self.close(uncaught_exception() or sys.exception())  # the second is that of a multiprocessing child
        except Exception:
            fail_at_exit()
            raise

    def stop(self, ending: Ending) -> None:
        self._roster.stop(ending)
        self._react()

    def _react(self) -> None:
        with self._lock:
            if self._roster.stopped or self._roster.endings:
                self.channel.shut()
            self.messenger.react()
            self.named.react()

    def after_fork(self) -> None:
        self.state.inherited = True
        self.channel.after_fork()
