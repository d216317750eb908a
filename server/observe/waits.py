"""What a task waits for, and where its threads are, as `eagermesh status` shows them."""

import sys
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from eagermesh.core.concurrency.waits import current_waits
from eagermesh.core.telemetry.callsite import locate_thread
from eagermesh.protos import status_pb2 as pb

MOST_LISTED = 100  # of one kind, in one group or context

# A wait of one of these kinds may enclose others, or lie inside one. A thread shows only the one that says most.
_VAGUE_KINDS = ("join", "other")


class UserThread(NamedTuple):
    name: str
    source: str  # the user's file and line
    call: str | None  # the function of eagermesh that this line has called


def as_utf8(text: str) -> str:
    """A path or an error may hold surrogates, which protobuf refuses."""
    return text.encode(errors="backslashreplace").decode()


def user_threads() -> dict[int, UserThread]:
    """The threads that run the user's code, by id, the main one first."""
    frames, main = sys._current_frames(), threading.main_thread().ident
    del frames[threading.get_ident()]
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    # The commonest collectives have no Python frame, but the title of their wait begins with their name.
    waits = [wait for wait in current_waits() if wait.kind in ("collective", "other")]
    collectives = {wait.thread: wait.call.partition(" ")[0] for wait in waits}
    found = {}
    for ident, frame in frames.items():
        if place := locate_thread(frame, is_main=ident == main):
            source, call = place
            found[ident] = UserThread(names.get(ident, str(ident)), source, call or collectives.get(ident))
    return dict(sorted(found.items(), key=lambda item: (item[0] != main, item[1].name)))


def wait_reports(owners: Mapping[object, str | None], threads: Mapping[int, UserThread]) -> Iterator[pb.WaitReport]:
    """`owners` has what owns this task's waits: each group's roster with the group's id, and each scheduler."""
    listed, explained = Counter[tuple[object, str]](), set[int | None]()
    for wait in sorted(current_waits(), key=lambda wait: (wait.kind in _VAGUE_KINDS, wait.kind == "other")):
        thread = threads.get(wait.thread) if wait.thread else None
        if wait.kind in _VAGUE_KINDS:
            if not thread or wait.thread in explained:
                continue
        elif wait.owner not in owners or listed[wait.owner, wait.kind] >= MOST_LISTED:
            continue
        listed[wait.owner, wait.kind] += 1
        explained.add(wait.thread)
        source = thread.source if thread else wait.source
        yield pb.WaitReport(
            kind=wait.kind,
            call=as_utf8(wait.call),
            secs=wait.deadline.elapsed,
            background=not thread and wait.kind != "op",
            source=source and as_utf8(source),
            group=owners.get(wait.owner),
            number=wait.number,
            waits_for=wait.tasks(),
        )
