"""Times the collectives of some groups, and of those that they split or shrink into."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from eagermesh.collectives.channel import Channel, Request, is_name
from eagermesh.collectives.group import Group
from eagermesh.collectives.participant import Participant
from eagermesh.core.deadline import Deadline
from eagermesh.core.timeline import BACKGROUND, Swaps, Timeline, lasting, now


class CollectiveWatch:
    def __init__(self, timeline: Timeline, line: Callable[[], str]) -> None:
        self._timeline, self._line = timeline, line
        self._swaps = Swaps()
        self._watched: weakref.WeakSet[object] = weakref.WeakSet()
        # A call's deadline is made on the caller's thread, and goes with it to whichever thread performs it.
        self._calls: weakref.WeakKeyDictionary[Deadline, tuple[int, int, str]] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()
        self._closed = False

    def add(self, group: Group) -> None:
        with self._lock:
            if self._is_new(group._lineage):
                self._swaps.wrap(group._lineage, "_pass_to", self._add_result)
            self._add_participant(group._lineage.participant)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._swaps.close()

    def _is_new(self, thing: object) -> bool:
        is_new = not self._closed and thing not in self._watched
        self._watched.add(thing)
        return is_new

    def _add_participant(self, participant: Participant) -> None:
        if not self._is_new(participant):
            return
        channel = participant.channel
        self._swaps.wrap(participant, "form_part", self._add_result)
        self._swaps.wrap(channel, "deadline_of", self._note_call)
        self._swaps.wrap(channel, "_take_part", partial(self._take_part, participant))
        # A claim sends every call through Python, where its number is known for certain.
        _claim(channel, 1)
        self._swaps.callback(_claim, channel, -1)
        if twin := participant._named._twin:
            self._add_participant(cast(Participant, twin))

    def _add_result(self, form: Callable[..., Group], *arguments: Any) -> Group:
        group = form(*arguments)
        self.add(group)
        return group

    def _note_call(self, deadline_of: Callable[[Request], Deadline], request: Request) -> Deadline:
        deadline = deadline_of(request)
        self._calls[deadline] = now(), threading.get_ident(), self._line()
        return deadline

    def _take_part(
        self,
        participant: Participant,
        take_part: Callable[..., Any],
        request: Request,
        deadline: Deadline,
        records: Any,
    ) -> Any:
        seat = participant.seat
        called, thread, line = self._calls.pop(deadline, None) or (now(), None, "")
        args = {
            "line": line,
            "group": participant.channel._key,
            "number": participant.channel._engine.number + (records is None),
            "rank": seat.roster.rank,
            "size": len(seat.roster.tasks),
        }
        name = request.kind.__name__ + (f" {request.name}" if is_name(request.name) else "")
        track = "" if thread == threading.get_ident() else BACKGROUND
        with lasting(self._timeline.begin("collective", name, args, track, called)):
            return take_part(request, deadline, records)


def _claim(channel: Channel, count: int) -> None:
    with channel._lock:
        channel._engine.claims += count
