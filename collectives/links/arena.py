"""The memory behind `Group.empty`: one sparse anonymous file for each rank, which its local peers map whole."""

import bisect
import contextlib
import math
import mmap
import os
import resource
import threading
import weakref
from collections import deque

import numpy as np

from eagermesh.collectives.links.segments import anonymous_file
from eagermesh.core.dtypes import Array, DType
from eagermesh.core.errors import ResourceExhaustedError

_ADDRESS_SPACE = 1 << 44  # for the arenas of one group together


class Arena:
    def __init__(self, ranks: int) -> None:
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        space = _ADDRESS_SPACE if limit == resource.RLIM_INFINITY else limit // 8
        size = min(os.sysconf("SC_PHYS_PAGES"), space // ranks // mmap.PAGESIZE) * mmap.PAGESIZE
        self.file = anonymous_file("arrays", size)
        try:
            self._memory = mmap.mmap(self.file.fileno(), size)
        except BaseException:
            self.file.close()
            raise
        self._memory.madvise(mmap.MADV_DONTDUMP)  # a core dump would fill every hole
        self.extent: tuple[int, int] = (np.frombuffer(self._memory, np.uint8).ctypes.data, size)
        self._free = [(0, size)]  # starts and ends, in order
        self._returned: deque[tuple[int, int]] = deque()  # by finalizers, which must take no lock
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        start, end = self._take(-(-size // mmap.PAGESIZE) * mmap.PAGESIZE)
        block = np.frombuffer(self._memory, np.uint8, size, start)
        weakref.finalize(block, _give_back, self._memory, self._returned, start, end, os.getpid()).atexit = False
        try:  # reserved now, so that a shortage is an error here and not a signal later
            os.posix_fallocate(self.file.fileno(), start, end - start)
        except OSError as error:
            raise ResourceExhaustedError(f"cannot reserve {size} bytes of shared memory: {error}") from error
        return np.ndarray(shape, dtype, block)

    def close(self) -> None:
        """Arrays that are still in use keep the mapping."""
        self.file.close()
        del self._memory

    def _take(self, size: int) -> tuple[int, int]:
        with self._lock:
            while self._returned:
                self._join(*self._returned.popleft())
            for position, (start, end) in enumerate(self._free):
                if end - start >= size:
                    self._free[position : position + 1] = [(start + size, end)] if end - start > size else []
                    return start, start + size
        raise ResourceExhaustedError(f"{size} bytes do not fit in this rank's {self.extent[1]} bytes of shared memory")

    def _join(self, start: int, end: int) -> None:
        position = bisect.bisect(self._free, (start, end))
        if position < len(self._free) and self._free[position][0] == end:
            end = self._free.pop(position)[1]
        if position and self._free[position - 1][1] == start:
            position -= 1
            start = self._free.pop(position)[0]
        self._free.insert(position, (start, end))


def _give_back(memory: mmap.mmap, returned: deque[tuple[int, int]], start: int, end: int, owner: int) -> None:
    if os.getpid() != owner:
        return
    try:
        memory.madvise(mmap.MADV_REMOVE, start, end - start)
    except OSError:  # a failed call made some pages private, so the range can never be shared again
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_DONTNEED, start, end - start)
    else:
        returned.append((start, end))
