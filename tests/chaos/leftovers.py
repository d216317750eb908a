"""Finds what a job has left behind."""

import contextlib
import os
import re
import threading
import time
from collections import Counter
from pathlib import Path


def holdings():
    """This process's threads, segments and descriptors, whose sockets are all its ports."""
    found = Counter(f"thread {thread.name}" for thread in threading.enumerate())
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            found["descriptor " + re.sub(r":\[\d+\]", "", os.readlink(descriptor))] += 1
    found["mapped segment"] = len(re.findall("memfd:|/dev/shm", Path("/proc/self/maps").read_text()))
    return found


def lingering(find, patience=10):
    """What `find` still gives once other threads have had a moment to let go."""
    end = time.monotonic() + patience
    while (found := find()) and time.monotonic() < end:
        time.sleep(0.02)
    return found


def held_beyond(allowed, patience=10):
    return dict(lingering(lambda: holdings() - allowed, patience))


def processes_marked(mark):
    """Those whose environment holds this text, which descendants inherit."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if mark.encode() in path.read_bytes():
                found.append(int(path.parent.name))
    return found


def named_segments():
    return {path.name for path in Path("/dev/shm").glob("*eagermesh*")}
