"""What each program under test has in common: it takes orders from files, and reports all that it sees to a pipe."""

import contextlib
import ctypes
import faulthandler
import json
import os
import signal
import sys
import time
from pathlib import Path

_PR_SET_PDEATHSIG = 1


class Program:
    def __init__(self):
        folder, self.seed, reports, index = sys.argv[1:]
        self.folder, self._reports, self.index = Path(folder), int(reports), int(index)
        self._heeds_ctrl_c = self._owes_ctrl_c = False
        faulthandler.register(signal.SIGUSR2)
        signal.signal(signal.SIGINT, self._on_ctrl_c)
        sys.unraisablehook = self._on_unraisable
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def is_ordered_to(self, order):
        return (self.folder / order).exists()

    def report(self, kind, **details):
        event = {"kind": kind, "task": self.index, "pid": os.getpid(), "time": time.monotonic(), **details}
        os.write(self._reports, json.dumps(event).encode() + b"\n")  # short writes to a pipe do not interleave

    @contextlib.contextmanager
    def interruptible(self):
        """Ctrl-C may land on any bytecode in here. One that comes outside waits for the next such block."""
        try:
            self._heeds_ctrl_c = True
            if self._owes_ctrl_c:
                self._on_ctrl_c()
            yield
        finally:
            self._heeds_ctrl_c = False

    def _on_ctrl_c(self, *_):
        self._owes_ctrl_c = not self._heeds_ctrl_c
        if self._heeds_ctrl_c:
            self._heeds_ctrl_c = False
            raise KeyboardInterrupt

    def _on_unraisable(self, unraisable):
        """Python drops a Ctrl-C that lands in a finalizer. A user would press it again."""
        if unraisable.exc_type is KeyboardInterrupt:
            self._owes_ctrl_c = True
        else:
            sys.__unraisablehook__(unraisable)


def index_of(task):
    return int(task.rpartition(":")[2])
