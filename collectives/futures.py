"""The futures of background calls, and the threads that complete them."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any

_IDLE_SECS = 2.0


class CallFuture(Future[Any]):
    """Awaitable. It can be cancelled only if `withdraw` takes the call back, since peers count on most calls."""

    def __init__(self) -> None:
        super().__init__()
        self.withdraw: Callable[[], bool] = lambda: False

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        return asyncio.wrap_future(self).__await__()

    def cancel(self) -> bool:
        if not self.done() and self.withdraw() and super().cancel():
            self.set_running_or_notify_cancel()
        return self.cancelled()

    def settle(self, compute: Callable[[], Any]) -> None:
        try:
            result = compute()
        except Exception as error:
            self.set_exception(error)
        else:
            self.set_result(result)


class Errands:
    """Runs jobs in order on a thread that exists only while there are some, and a moment longer."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False

    @property
    def is_current(self) -> bool:
        """Whether the caller is a job, or the callback of a future that a job settles."""
        return self._thread is threading.current_thread()

    def add(self, job: Callable[[], None]) -> None:
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()
            if not self._thread:
                self._thread = threading.Thread(target=self._run, name=f"eagermesh-{self._name}", daemon=True)
                self._thread.start()

    def close(self) -> None:
        """The jobs that are left must end by themselves."""
        with self._changed:
            self._closed, thread = True, self._thread
            self._changed.notify()
        if thread and not self.is_current:
            thread.join()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._closed, _IDLE_SECS)
                if not self._jobs:
                    self._thread = None
                    return
            self._jobs.popleft()()
