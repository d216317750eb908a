"""Keeps `torch.compile` out of this backend, which it would take for a part of the user's model."""

import inspect
from typing import TypeVar

import torch

_T = TypeVar("_T")

_frames = torch._C._dynamo.eval_frame
_SKIP_WITH_CALLEES = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)


def never_compiled(target: _T) -> _T:
    """Marks a function, or each method of a class.

    `torch.compiler.disable` would import the compiler, which takes seconds, and would slow every call with a wrapper.
    """
    for function in vars(target).values() if isinstance(target, type) else [target]:
        if inspect.isfunction(function):
            _frames.set_code_exec_strategy(function.__code__, _SKIP_WITH_CALLEES)  # as a frame of its own
            vars(function)["_torchdynamo_disable"] = True  # inlined in a caller's
    return target
