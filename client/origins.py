"""The user's line behind a call."""

import sys
from types import FrameType

_OURS = {"eagermesh.client", "eagermesh.client.functions", "eagermesh.client.gradients", "eagermesh.collectives"}


def users_frame(skip: int = 0) -> FrameType:
    """`skip` counts the frames above the caller's that are known to be ours, since visiting one costs time."""
    frame = sys._getframe(1 + skip)
    while frame.f_globals.get("__package__") in _OURS and frame.f_back:
        frame = frame.f_back
    return frame


def origin(skip: int = 0) -> str:
    frame = users_frame(2 + skip)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
