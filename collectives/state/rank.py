"""All that one rank holds and knows of itself in one group, which its collectives, messages and store share."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from eagermesh.collectives.state.late_links import LateLinks
from eagermesh.collectives.state.layout import Layout
from eagermesh.collectives.state.linker import Lanes, Linker
from eagermesh.collectives.state.monitor import Monitor
from eagermesh.collectives.state.roster import Ending, Roster
from eagermesh.collectives.state.tensor_support import TensorSupport
from eagermesh.core.concurrency.deadline import Deadline, checked_seconds
from eagermesh.core.errors import Error
from eagermesh.core.system import forking
from eagermesh.core.telemetry import events
from eagermesh.links.arena import Arena

# (a label that is new in this group, the ranks in their new order, deadline, default timeout) to a Group
PartFormer: TypeAlias = Callable[[str, Sequence[int], Deadline, float], Any]


@dataclass(eq=False)
class RankState:
    key: str  # no other group has it
    roster: Roster
    monitor: Monitor
    layout: Layout
    lanes: Lanes
    message_lanes: Lanes
    arena: Arena | None
    resources: contextlib.ExitStack  # releases all of the above
    form_part: PartFormer
    timeout: float  # of a call that states none
    # These open a large group's further links.
    linker: Linker | None = None
    late_links: LateLinks | None = None
    hook: events.Hook = events.hook

    tensors: TensorSupport = field(default_factory=TensorSupport)
    generation: int = 0
    joined: Sequence[int] = ()  # the ranks that are new in this generation
    inherited: bool = False  # this process is a forked child
    end_is_reported: bool = False  # the program has had an error since the collectives ended
    # The channel sets this to read its engine's count of finished collectives.
    finished: Callable[[], int] = int
    _peers_are_told: bool = False

    @property
    def transports(self) -> dict[int, str]:
        return dict(sorted((self.message_lanes.transports | self.lanes.transports).items()))

    def deadline(self, timeout: Any) -> Deadline:
        return Deadline(self.timeout if timeout is None else checked_seconds(timeout, "timeout"))

    def require_own_process(self) -> None:
        if self.inherited:
            raise forking.inherited_error("group")

    def ending(self, error: Error) -> Ending:
        return Ending.of(error, self.finished())

    def end(self, cause: Error | Ending) -> None:
        """Ends this generation's collectives here, and tells the peers why.

        If Ctrl-C cuts it short, a second call finishes the job.
        """
        roster = self.roster
        if roster.stopped or self._peers_are_told:
            return
        ending = replace(cause, finished=self.finished()) if isinstance(cause, Ending) else self.ending(cause)
        ending = roster.endings.setdefault(roster.rank, ending)
        self.monitor.on_change()
        self.monitor.tell(ending.notice("ended"))
        self._peers_are_told = True

    def note_reported(self) -> None:
        """A call's error has reached the program."""
        self.end_is_reported |= bool(self.roster.stopped or self.roster.rank in self.roster.endings)
