"""A call's events in `torch.profiler`, which are named as Gloo's are."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from eagermesh.client.pytorch.operators import Operator
from eagermesh.client.pytorch.work import Work

is_on = torch._C._autograd._profiler_enabled


def record(backend: str, operator: Operator, operands: Sequence[Any], start: Callable[[], Any]) -> Any:
    """One event has the operands' shapes and lasts until the method returns. The other lasts as long as the call."""
    with (
        torch._C._profiler._RecordFunctionFast(f"c10d::{operator.name}", list(operands)),
        torch.profiler.record_function(f"{backend}:{operator.title}") as event,
    ):
        work = start()
        if isinstance(work, Work) and work.call and not work.call.done():
            ended, lock = torch.futures.Future(), threading.Lock()
            event._call_end_callbacks_on_future(ended)

            def end(*unused: object) -> None:
                with lock:
                    if not ended.done():
                        ended.set_result(None)

            work.call.add_done_callback(end)
            work.on_wait = [*work.on_wait, end]  # a wait may return, and the profile stop, before the callback runs
    return work
