"""What PyTorch gets back from a call."""

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from eagermesh.client.pytorch import futures
from eagermesh.client.pytorch.compiling import never_compiled
from eagermesh.client.pytorch.errors import for_torch
from eagermesh.core.concurrency.futures import CallFuture
from eagermesh.core.errors import DeadlineError


@never_compiled
class Work(dist.Work):  # type: ignore[misc]
    """Without a `call`, it has already succeeded."""

    call: CallFuture | None = None
    line: str | None = None  # the user's, which made the call
    on_wait: Sequence[Callable[[], object]] = ()  # for when a wait finds it finished
    _future: Any = None

    def __init__(self, tensors: list[torch.Tensor], call: CallFuture | None = None, line: str | None = None) -> None:
        dist.Work.__init__(self)
        self.tensors = tensors
        if call:
            self.call, self.line = call, line

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Running out of `timeout` leaves the call going. Zero means no limit beyond the call's own."""
        error = None
        if self.call:
            seconds = timeout.total_seconds() if timeout else None
            try:
                error = self.call.exception(seconds)
            except TimeoutError:
                late = DeadlineError(f"the call has not finished after a wait of {seconds:g} s; it is still going on")
                raise for_torch(late, self.line) from None
        for function in self.on_wait:
            function()
        if error:
            raise for_torch(error, self.line)
        return True

    def is_completed(self) -> bool:
        return not self.call or self.call.done()

    def is_success(self) -> bool:
        return self.is_completed() and not self.exception()

    def exception(self) -> BaseException | None:
        error = self.call.exception() if self.call and self.call.done() else None
        return error and for_torch(error, self.line)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.tensors

    def _source_rank(self) -> Any:
        """Of a receive."""
        self.wait()
        return self.call and self.call.result()

    source_rank = _source_rank

    def get_future(self) -> Any:
        caller = sys._getframe().f_back
        if not caller or "get_future" not in caller.f_code.co_names:  # so C++ asks, as DDP's reducer does
            return self.future_for_cpp(in_backward=not caller or caller.f_code.co_name == "_engine_run_backward")
        if self._future is None:
            self._future = futures.for_python(self.call, self.result, self.line)
        return self._future

    def future_for_cpp(self, in_backward: bool = False) -> Any:
        return futures.for_cpp(self.call, self.result, self.tensors, in_backward)


def all_of(works: Sequence[Work], line: str | None) -> Work:
    """Finishes when they all have, with the first of their errors."""
    calls, whole = [work.call for work in works if work.call], CallFuture()

    def settle(_: object) -> None:
        if all(call.done() for call in calls):
            whole.settle(lambda: [work.wait() for work in works])

    for call in calls:
        call.add_done_callback(settle)
    return Work([tensor for work in works for tensor in work.tensors], whole if calls else None, line)
