"""The relay in plain Python, for where there is no native module. It needs the GIL, so a long C call holds it up."""

import select
import threading
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import cast

from eagermesh.collectives.state.relay.flood import Flood, Frame, take_frames
from eagermesh.core.concurrency.alarm import Alarm
from eagermesh.links.portable_lane import Lane, sleep_on
from eagermesh.native.codes import Framing

_READ_BYTES = 64 << 10
_LONGEST_SLEEP_SECS = 1.0  # in case Ctrl-C has kept a sender from ringing


@dataclass(eq=False)
class _Link:
    lane: Lane
    peer: int
    unsent: bytearray
    received: bytearray = field(default_factory=bytearray)
    has_explained: bool = False  # by a plain note, so that its end is no loss


class Relay:
    def __init__(self, rank: int, size: int) -> None:
        self._flood = Flood(rank, size)
        self._links: list[_Link] = []
        self._outgoing: deque[tuple[int, int, bytes]] = deque()  # so that a send is one step, which Ctrl-C cannot tear
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._lock = threading.Lock()
        self._is_closed = False
        self._alarm = Alarm()
        try:
            self._bell = Alarm()
        except OSError:
            self._alarm.close()
            raise
        self._thread = threading.Thread(target=self._run, name="eagermesh-relay", daemon=True)
        self._thread.start()

    def attach(self, peer: int, lane: Lane) -> None:
        with self._lock:
            if self._is_closed:
                raise ConnectionAbortedError("the relay cannot take this lane")
            link = _Link(lane, peer, bytearray().join(frame.encode() for frame in self._flood.lasting))
            self._links.append(link)
            self._flood.links[link] = peer
        self._alarm.ring()

    def send(self, framing: int, subject: int, body: bytes) -> None:
        if not self._is_closed:
            self._outgoing.append((framing, subject, body))
            self._alarm.ring()

    def take(self) -> bytes:
        with self._lock:
            self._bell.reset()
            self._pump()
            heard, self._flood.heard = self._flood.heard, []
        return b"".join(frame.encode() for frame in heard)

    def fileno(self) -> int:
        return self._bell.fileno()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._alarm.ring()
        self._thread.join()
        with self._lock:
            self._pump()
            while self._links:
                self._links.pop().lane.close()
        self._alarm.close()
        self._bell.close()

    def after_fork(self) -> None:
        self._is_closed = True

    def _run(self) -> None:
        while not self._is_closed:
            with self._lock:
                self._pump()
                if self._flood.heard:
                    self._bell.ring()
                needs = [(link.lane, select.POLLIN | select.POLLOUT * bool(link.unsent)) for link in self._links]
            sleep_on(needs, _LONGEST_SLEEP_SECS, self._alarm.fileno())
            self._alarm.reset()

    def _pump(self) -> None:
        while self._outgoing:
            self._queue(*self._flood.send(*self._outgoing.popleft()))
        for link in list(self._links):
            self._read(link)
        for link in self._links:
            if link.unsent:
                del link.unsent[: link.lane.move(memoryview(bytes(link.unsent)), select.POLLOUT)]
        is_stuck = any(link.unsent for link in self._links) and threading.current_thread() is not self._thread
        if is_stuck or any(link.lane.error for link in self._links):
            self._alarm.ring()

    def _read(self, link: _Link) -> None:
        flood = self._flood
        try:
            while count := link.lane.move(self._buffer, select.POLLIN):
                link.received += self._buffer[:count]
                for frame in take_frames(link.received, flood.size):
                    if isinstance(frame, Frame):
                        self._queue(frame, flood.receive(frame, link))
                    else:
                        link.has_explained = True
                        flood.heard.append(Frame(link.peer, 0, 0, Framing.PASSING, frame))
            if not link.lane.error:
                return
        except ValueError:
            pass
        self._links.remove(link)
        del flood.links[link]
        link.lane.close()
        flood.heard.append(Frame(flood.rank, 0, link.peer, Framing.LOSS, b""))
        if not link.has_explained:
            self._queue(*flood.send(Framing.LOSS, link.peer, b""))

    @staticmethod
    def _queue(frame: Frame, links: Iterable[Hashable]) -> None:
        encoded = frame.encode()
        for link in links:
            cast(_Link, link).unsent += encoded
