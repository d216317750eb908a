"""Where labelled lines go: a pipe or file, which gets finished lines only, or a terminal, which shows drafts too.

A draft is a line with no newline yet, such as a prompt or one frame of a progress bar.
"""

import os
import select
import shutil
from collections import deque

_UP = b"\x1b[A"
_ERASE_BELOW = b"\r\x1b[J"
_PLAIN = b"\x1b[m"
# A draft that wrapped would take more rows than are erased later.
_UNWRAPPED = b"\x1b[?7l%b\x1b[?7h"
_LONGEST_DRAFT_BYTES = 8192
_MOST_ROWS_REOPENED = 100


class Screen:
    """A pipe or a file. After a failed write, `error` is set and output is dropped."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.error: OSError | None = None
        self._pending = bytearray()

    def add_line(self, source: object, label: bytes, text: bytes) -> None:
        self._pending += b"%b%b\n" % (label, text)

    def set_draft(self, source: object, label: bytes, text: bytearray) -> None:
        """Replaces the source's draft. Empty text removes it."""

    def reopen_line(self, source: object) -> bytes | None:
        """Takes back the last line and returns its text, if it is the source's and can be erased."""
        return None

    def flush(self) -> None:
        while self._pending and not self.error:
            try:
                del self._pending[: os.write(self.fd, self._pending)]
            except BlockingIOError:
                select.select([], [self.fd], [])
            except OSError as error:
                self.error = error
        self._pending.clear()


class Terminal(Screen):
    """Keeps each source's draft on a row of its own, below all finished lines."""

    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        self._drafts: dict[object, bytes] = {}
        self._rows_drawn = 0
        self._recent: deque[tuple[object, bytes]] = deque(maxlen=_MOST_ROWS_REOPENED)

    def size(self) -> os.terminal_size:
        size = os.get_terminal_size(self.fd)
        return size if all(size) else shutil.get_terminal_size()

    def add_line(self, source: object, label: bytes, text: bytes) -> None:
        self._erase_drafts()
        super().add_line(source, label, _ending_plain(text))
        self._recent.append((source, text[:_LONGEST_DRAFT_BYTES]))

    def set_draft(self, source: object, label: bytes, text: bytearray) -> None:
        if text:
            self._drafts[source] = label + _ending_plain(bytes(text[:_LONGEST_DRAFT_BYTES]))
        else:
            self._drafts.pop(source, None)

    def reopen_line(self, source: object) -> bytes | None:
        if not self._recent or self._recent[-1][0] is not source:
            return None
        self._erase_drafts()
        self._pending += _UP + _ERASE_BELOW
        return self._recent.pop()[1]

    def flush(self) -> None:
        self._erase_drafts()
        if self._drafts and not self.error:
            try:
                rows = sorted(self._drafts.values())[: self.size().lines]
            except OSError as error:
                self.error = error
            else:
                self._pending += _UNWRAPPED % b"\n".join(rows)
                self._rows_drawn = len(rows)
        super().flush()

    def _erase_drafts(self) -> None:
        if self._rows_drawn:
            self._pending += _UP * (self._rows_drawn - 1) + _ERASE_BELOW
            self._rows_drawn = 0


def standard_screens() -> tuple[Screen, Screen]:
    """Standard output and standard error. They are one screen when they are one terminal."""
    out, err = (Terminal(fd) if os.isatty(fd) else Screen(fd) for fd in (1, 2))
    return (out, out) if isinstance(out, Terminal) and os.path.sameopenfile(1, 2) else (out, err)


def _ending_plain(text: bytes) -> bytes:
    """Keeps one task's colours out of the next task's line."""
    return text + _PLAIN if b"\x1b" in text else text
