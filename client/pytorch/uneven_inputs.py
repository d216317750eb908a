"""Keeps alive the `Work` with which a `Join` counts the ranks that still have inputs.

DDP hands it to its reducer, which holds only the C++ part. Without the Python part, a wait for that would never end.
"""

import weakref
from types import FrameType
from typing import Any

from torch.distributed.algorithms.join import Join

_NOTIFY = Join.notify_join_context.__code__

_latest: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by the model that joins


def keep_if_counting(work: Any, all_reduce: FrameType) -> None:
    """The frame is that of `dist.all_reduce`, which has one decorator."""
    caller = all_reduce.f_back and all_reduce.f_back.f_back
    if caller and caller.f_code is _NOTIFY:
        _latest[caller.f_locals["joinable"]] = work
