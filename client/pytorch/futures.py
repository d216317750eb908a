"""A call's future: one kind for Python, which may add callbacks to it, and one for PyTorch's C++."""

import atexit
import functools
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from eagermesh.client.pytorch.compiling import never_compiled
from eagermesh.client.pytorch.errors import followed
from eagermesh.collectives.sequencing.callbacks import Callbacks, CollectiveFuture
from eagermesh.core.concurrency.futures import CallFuture

_SETTLER = "eagermesh-torch-future"

_RETYPE = """
def after(done: Future[int], tensors: List[Tensor]):
    torch.wait(done)
    return tensors

def retype(done: Future[int], tensors: List[Tensor]):
    return torch.jit.fork(after, done, tensors)
"""


@atexit.register  # before any group's handler, so it runs after them all
def join_settlers() -> None:
    """A thread that is inside PyTorch when the interpreter ends would abort the process."""
    for thread in threading.enumerate():
        if thread.name == _SETTLER and thread is not threading.current_thread():
            thread.join()


class _Failure:
    """The value of a failed `Future`, since a subclass cannot tell C++ of an error.

    DDP reads the future that a hook returns. It prints a value that is not a tensor, or pickles it to find the tensors
    in it, and so meets the error either way.
    """

    def __init__(self, error: BaseException) -> None:
        # C++ holds this where the collector cannot look, so it must not keep a traceback, whose frames hold the future.
        if not isinstance(error, dist.DistBackendError):
            story = "".join(traceback.format_exception(error))
            error = RuntimeError(f"Got the following error when running the callback: {story}")  # as PyTorch words it
        self._kind, self._args, self._fields = type(error), error.args, dict(vars(error))

    def fail(self, *unused: object) -> NoReturn:
        error = self._kind(*self._args)
        vars(error).update(self._fields)
        raise error

    __str__ = __reduce__ = fail


@never_compiled
class Future(torch.futures.Future):  # type: ignore[misc]
    """Has a collective that is made in a callback pair by the call that it follows.

    A callback runs on whichever thread finds the future done, so only a wrapper around it can say what it follows.
    """

    def __init__(self, callbacks: Callbacks | None) -> None:
        super().__init__()
        self._callbacks, self._known = callbacks, CallFuture()

    def wait(self) -> Any:
        self._known.result()  # PyTorch's own wait is deaf to Ctrl-C
        return super().wait()

    def add_done_callback(self, callback: Callable[[Any], Any]) -> None:
        wrapped = self._wrap(callback)
        super().add_done_callback(lambda _: wrapped(self))

    def then(self, callback: Callable[[Any], Any]) -> "Future":
        wrapped, following = self._wrap(callback), Future(self._callbacks and self._callbacks.chained())
        super().add_done_callback(lambda _: following.settle(lambda: wrapped(self)))
        return following

    def settle(self, compute: Callable[[], Any]) -> None:
        try:
            value = compute()
        except BaseException as error:
            value = _Failure(error)
            self._set_unwrap_func(value.fail)
        self._known.set_result(None)
        self.set_result(value)

    def _wrap(self, callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return self._callbacks.wrap(callback) if self._callbacks else callback


def for_python(call: CallFuture | None, outcome: Callable[[], Any], line: str | None) -> Future:
    future = Future(call.callbacks.chained() if isinstance(call, CollectiveFuture) else None)
    _after(call, lambda: future.settle(outcome), line)
    return future


def for_cpp(call: CallFuture | None, outcome: Callable[[], Any], tensors: list[torch.Tensor], in_backward: bool) -> Any:
    trigger = torch.futures.Future()
    future = trigger.then(lambda _: outcome())  # to C++, only what a callback raises is an error
    if call and in_backward:  # the reducer's callbacks never wait, so they need no thread
        call.add_done_callback(lambda _: trigger.set_result(None))
    else:
        _after(call, lambda: trigger.set_result(None), None)
    # DDP's built-in FP16 hook asserts that the value is a C++ list of tensors, which only TorchScript can give.
    is_half = len(tensors) == 1 and tensors[0].dtype is torch.float16
    return _scripts().retype(future, tensors) if is_half else future


def _after(call: CallFuture | None, settle: Callable[[], None], line: str | None) -> None:
    """Callbacks, such as DDP's hooks, may wait for later calls, so they cannot use the calls' thread."""

    def run() -> None:
        followed.line = line
        settle()

    if call and not call.done():
        settler = threading.Thread(target=run, name=_SETTLER, daemon=True)
        call.add_done_callback(lambda _: settler.start())
    else:
        settle()


@functools.cache
def _scripts() -> Any:
    return torch.jit.CompilationUnit(_RETYPE)
