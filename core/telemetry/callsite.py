"""The one way to find the user's source line behind a call."""

import functools
import os
import site
import sys
import sysconfig
import traceback
import warnings
from types import FrameType

# NumPy and PyTorch call us on the user's behalf, as in `np.sum(tensor)` and `torch.distributed.send(tensor, 1)`.
_PASSED_OVER = ("eagermesh", "numpy", "torch")


class _PassedOver(dict[str | None, bool]):
    """Remembers the answer for each package, since every remote op asks."""

    def __missing__(self, package: str | None) -> bool:
        answer = self[package] = str(package).partition(".")[0] in _PASSED_OVER
        return answer


is_passed_over = _PassedOver()


def users_frame(skip: int = 0) -> FrameType:
    """The frame that called eagermesh. `skip` counts frames above the caller's that are known to be ours."""
    frame = sys._getframe(1 + skip)
    while is_passed_over[frame.f_globals.get("__package__")] and frame.f_back:
        frame = frame.f_back
    return frame


def origin(skip: int = 0) -> str:
    """The `path:line` of `users_frame`. The function that asks, and its caller, must both be ours."""
    frame = users_frame(2 + skip)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warns at the user's line, so by default once for each such line."""
    frame = users_frame()
    module, registry = (
        frame.f_globals.get("__name__", "<string>"),
        frame.f_globals.setdefault("__warningregistry__", {}),
    )
    warnings.warn_explicit(message, category, frame.f_code.co_filename, frame.f_lineno, module, registry)


def locate_thread(top: FrameType, is_main: bool) -> tuple[str, str | None] | None:
    """The user's `path:line` in any thread's stack, and the function of eagermesh that this line is in, if any.

    Such a thread may be anywhere, so the standard library and all installed packages are passed over too.
    """
    frames = [frame for frame, _ in traceback.walk_stack(top)]
    if any(frame.f_globals.get("__name__") == "eagermesh.deploy.cli" for frame in frames):
        return None  # the script that started one of our commands is not the user's
    installed, standard = _library_folders()
    others = [frame for frame in frames if not is_ours(frame)]
    users = [frame for frame in others if not frame.f_code.co_filename.startswith(installed + standard)]
    if not users and is_main:  # the user's program may itself be installed
        users = [frame for frame in others if frame.f_code.co_filename.startswith(installed)]
    if not users:
        return None
    called = [frame.f_code.co_name for frame in frames[: frames.index(users[0])] if is_ours(frame)]
    # A method that is written in C has no frame, so the outermost one may be a private helper's.
    is_public = called and (not called[-1].startswith("_") or called[-1].endswith("__"))
    return f"{users[0].f_code.co_filename}:{users[0].f_lineno}", called[-1] if is_public else None


def is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__package__")).partition(".")[0] == "eagermesh"


@functools.cache
def _library_folders() -> tuple[tuple[str, ...], tuple[str, ...]]:
    installed = tuple(os.path.join(folder, "") for folder in (*site.getsitepackages(), site.getusersitepackages()))
    return installed, (os.path.join(sysconfig.get_path("stdlib"), ""), "<frozen ")
