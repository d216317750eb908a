"""What `probe` tells of a message, and its short way through the lanes."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from eagermesh.collectives.messages.message import FIXED, Envelope, Tag
from eagermesh.core.dtypes import DType
from eagermesh.links.lanes import Lane
from eagermesh.native.loader import IS_NATIVE

if TYPE_CHECKING or IS_NATIVE:
    peek_at_once = Lane.peek_at_once
else:

    def peek_at_once(lane: Lane, tag: object, timeout: object, waits: object) -> None:
        """Only a ring in shared memory can be read without taking from it."""


class MessageInfo(NamedTuple):
    """A message that has not been received. An object or a container has no shape or dtype."""

    src: int
    tag: Tag
    shape: tuple[int, ...] | None
    dtype: DType | None


def info_of(source: int, envelope: Envelope) -> MessageInfo:
    if envelope.flavour is None:
        return MessageInfo(source, envelope.tag, None, None)
    return MessageInfo(source, envelope.tag, envelope.shape, envelope.dtype)


@functools.lru_cache(256)
def read_info(source: int, header: bytes) -> MessageInfo | None:
    """None for a malformed header, which the inbox then reports."""
    try:
        return info_of(source, Envelope.decode(header[: FIXED.size], header[FIXED.size :]))
    except ConnectionError:
        return None


class Rotation:
    """Looks at every lane, starting after the last that had a message, so that no sender is starved."""

    def __init__(self, lanes: Mapping[int, Lane]) -> None:
        self._added = list(lanes.items())
        self._lanes: list[tuple[int, Lane]] = []  # in the order of their turns

    def add(self, source: int, lane: Lane) -> None:
        self._added.append((source, lane))

    def peek(self, tag: Any, timeout: Any, wait: bool) -> MessageInfo | bool | None:
        """False if no lane has anything, and None if only the inbox can tell."""
        lanes = self._lanes
        if len(lanes) < len(self._added):
            lanes = self._lanes = lanes + self._added[len(lanes) :]
        for place, (source, lane) in enumerate(lanes, 1):
            if header := peek_at_once(lane, tag, timeout, wait and len(lanes) == 1):
                self._lanes = lanes[place:] + lanes[:place]
                return read_info(source, header)
            if header is None:
                return None
        return False if lanes else None
