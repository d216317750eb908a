"""Carries the tasks' output to the launcher's own, in whole lines labelled by rank. It is bytes throughout."""

import os
import re
import selectors
import termios
import threading
from collections.abc import Callable

from eagermesh.deploy.screens import Screen, Terminal

LONGEST_LINE_BYTES = 16 << 20

# Newline, carriage return, erase line, cursor up, and hide or show the cursor.
_CONTROL = re.compile(rb"(\n|\r|\x1b\[2K|\x1b\[\d{0,3}A|\x1b\[\?25[lh])")
_CUT_ESCAPE = re.compile(rb"\x1b(\[[\d;?]{0,24})?\Z")


class Labeller:
    """Turns one output stream of one task into lines. Text after a carriage return replaces the line so far."""

    def __init__(self, label: bytes, screen: Screen, on_line: Callable[[bytes], None] = lambda line: None) -> None:
        self.label = label
        self.screen = screen
        self._on_line = on_line
        self._draft = bytearray()
        self._returned = False
        self._cut_escape = b""

    def feed(self, data: bytes) -> None:
        data = self._cut_escape + data
        cut = _CUT_ESCAPE.search(data)
        self._cut_escape = cut[0] if cut else b""
        for position, piece in enumerate(_CONTROL.split(data[: cut.start()] if cut else data)):
            if position % 2:
                self._obey(piece)
            elif piece:
                self._add_text(piece)
        self._show()

    def finish(self) -> None:
        self._draft += self._cut_escape
        if self._draft:
            self._end_line()
        self._show()

    def _obey(self, control: bytes) -> None:
        if control == b"\n":
            self._end_line()
        elif control == b"\r":
            self._returned = True
        elif control.endswith(b"K"):
            self._draft.clear()
        elif control.endswith(b"A"):
            for _ in range(int(control[2:-1] or 1)):
                self._draft[:] = self.screen.reopen_line(self) or b""

    def _add_text(self, text: bytes) -> None:
        if self._returned:
            self._draft.clear()
            self._returned = False
        if len(self._draft) + len(text) > LONGEST_LINE_BYTES:
            self._end_line()
        self._draft += text

    def _end_line(self) -> None:
        line = bytes(self._draft)
        self._draft.clear()
        self._on_line(line)
        self.screen.add_line(self, self.label, line)

    def _show(self) -> None:
        self.screen.set_draft(self, self.label, self._draft)
        self.screen.flush()


class Relay(threading.Thread):
    """Copies on a thread of its own, so that a reader who stalls cannot keep the launcher from stopping the tasks."""

    def __init__(self) -> None:
        super().__init__(name="eagermesh-output", daemon=True)
        self._selector = selectors.DefaultSelector()
        self._finishing, self._finish = os.pipe()
        self._selector.register(self._finishing, selectors.EVENT_READ)

    def open_stream(self, labeller: Labeller) -> int:
        """A descriptor for a task to write to, which the caller closes. It is a terminal if the screen is one."""
        if isinstance(labeller.screen, Terminal):
            ours, theirs = os.openpty()
            columns, rows = labeller.screen.size()
            termios.tcsetwinsize(theirs, (rows, max(1, columns - len(labeller.label))))
        else:
            ours, theirs = os.pipe()
        self._selector.register(ours, selectors.EVENT_READ, labeller)
        return theirs

    def finish(self) -> None:
        """Lets the thread end when it has copied what was written so far."""
        os.close(self._finish)

    def run(self) -> None:
        with self._selector as selector:
            while streams := [key for key, _ in selector.select() if key.data]:
                for stream in streams:
                    try:
                        data = os.read(stream.fd, 1 << 16)
                    except OSError:  # How a pseudo-terminal says that its last writer has gone.
                        data = b""
                    if data:
                        stream.data.feed(data)
                    else:
                        self._close(stream)
            for stream in list(selector.get_map().values()):
                self._close(stream)

    def _close(self, stream: selectors.SelectorKey) -> None:
        self._selector.unregister(stream.fd)
        os.close(stream.fd)
        if stream.data:
            stream.data.finish()
