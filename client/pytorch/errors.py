"""Our errors, as a program written for Gloo expects to catch them."""

import functools
import sys
import threading
from types import FrameType
from typing import Any

import torch.distributed as dist

from eagermesh.collectives.sequencing.channel import TIMEOUT_ADVICE
from eagermesh.core.errors import Error
from eagermesh.core.telemetry.callsite import is_passed_over

_PLUMBING = ("contextlib", "threading")

followed = threading.local()  # `line`, on a thread that runs the callbacks of the call that was made there


def users_line() -> str | None:
    """The `path:line` behind a call. For one that PyTorch's hook makes in a callback, that of the call it follows."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if not is_passed_over[frame.f_globals.get("__package__")] and frame.f_globals.get("__name__") not in _PLUMBING:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return getattr(followed, "line", None)


def for_torch(error: BaseException, line: str | None = None) -> BaseException:
    """The same error, which is now also a RuntimeError, and names the line that made the call."""
    if not isinstance(error, Error) or isinstance(error, dist.DistBackendError):
        return error
    kind: type = type(error)
    message = str(error).replace(TIMEOUT_ADVICE, "give the process group a longer timeout to wait longer")
    converted = _torch_kind(kind)(f"{message} (called at {line})" if line else message)
    vars(converted).update(vars(error))
    return converted.with_traceback(error.__traceback__)


@functools.cache
def _torch_kind(kind: type[Error]) -> type[Error]:
    def reduce(error: Error) -> tuple[Any, ...]:
        return kind, error.args, vars(error)

    return type(kind.__name__, (kind, dist.DistBackendError), {"__module__": kind.__module__, "__reduce__": reduce})
