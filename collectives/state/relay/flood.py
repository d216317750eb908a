"""What one rank does with each frame that reaches it. There is no I/O here. native/lane/relay.c does the same.

A frame is a notice with its origin and a serial number. A rank passes each frame on once, over all its links but the
one that brought it. Links keep order, so a notice never overtakes one that its origin had heard before it.
"""

import struct
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from eagermesh.native.codes import Framing

# The length of the body, with MARK added; then the origin, the serial number, the subject and the framing.
HEADER = struct.Struct("<IIIII")
# A plain note, which a rank sends if it fails before its relay has started, begins with its length alone.
MARK = 1 << 31
LONGEST_BODY = 1 << 24
_LENGTH = struct.Struct("<I")


class Frame(NamedTuple):
    origin: int
    serial: int
    subject: int  # the rank that it is addressed to, or that was lost
    framing: int
    body: bytes

    def encode(self) -> bytes:
        return HEADER.pack(MARK | len(self.body), *self[:4]) + self.body


def take_frames(received: bytearray, size: int) -> Iterator[Frame | bytes]:
    """Removes the whole frames, and the bodies of plain notes. Raises ValueError at one that is malformed."""
    while len(received) >= _LENGTH.size:
        (marked,) = _LENGTH.unpack_from(received)
        length, head = marked & ~MARK, HEADER.size if marked & MARK else _LENGTH.size
        if length > LONGEST_BODY:
            raise ValueError("a frame is too long")
        if len(received) < head + length:
            return
        taken: Frame | bytes = bytes(received[head : head + length])
        if marked & MARK:
            taken = Frame._make((*HEADER.unpack_from(received)[1:], taken))
            if max(taken.origin, taken.subject) >= size or taken.framing >= len(Framing):
                raise ValueError("a frame's header is malformed")
        del received[: head + length]
        yield taken


@dataclass
class _Origin:
    serial: int = 0  # of its latest frame for everyone
    addressed_serial: int = 0
    route: Hashable = None  # the link that brought the former first
    is_gone: bool = False  # it has said so, or a rank has reported it lost


class Flood:
    """Links are named by any hashable values. Methods return the links on which to send the frame."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.links: dict[Hashable, int] = {}  # with their peers
        self.lasting: list[Frame] = []  # what a new link is sent first
        self.heard: list[Frame] = []  # for this rank, which takes them away
        self._origins: dict[int, _Origin] = {}
        self._serial = 0
        self._has_left = False

    def send(self, framing: int, subject: int, body: bytes) -> tuple[Frame, list[Hashable]]:
        self._serial += 1
        frame = Frame(self.rank, self._serial, subject, framing, body)
        if framing == Framing.LOSS and (self._has_left or self._of(subject).is_gone):
            return frame, []
        self._has_left |= framing == Framing.LAST
        return frame, self._pass_on(frame, None)

    def receive(self, frame: Frame, link: Hashable) -> list[Hashable]:
        origin, is_addressed = self._of(frame.origin), frame.framing == Framing.ADDRESSED
        if frame.origin == self.rank or frame.serial <= (origin.addressed_serial if is_addressed else origin.serial):
            return []
        if is_addressed:
            origin.addressed_serial = frame.serial
        else:
            origin.serial, origin.route = frame.serial, link
        if not is_addressed or frame.subject == self.rank:
            self.heard.append(frame)
        return self._pass_on(frame, link)

    def _pass_on(self, frame: Frame, source: Hashable) -> list[Hashable]:
        others = [link for link in self.links if link != source]
        if frame.framing == Framing.ADDRESSED:
            if frame.subject == self.rank:
                return []
            direct = [link for link in others if self.links[link] == frame.subject]
            return direct[:1] or [link for link in others if link == self._of(frame.subject).route] or others
        if frame.framing != Framing.PASSING:
            self.lasting.append(frame)
        if frame.framing in (Framing.LAST, Framing.LOSS):
            self._of(frame.origin if frame.framing == Framing.LAST else frame.subject).is_gone = True
        return others

    def _of(self, rank: int) -> _Origin:
        return self._origins.get(rank) or self._origins.setdefault(rank, _Origin())
