"""The client's end of one worker's op stream."""

import contextlib
import logging
import queue
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias

from eagermesh.client.devices import next_id
from eagermesh.collectives.engines import backend
from eagermesh.collectives.futures import Errands
from eagermesh.core.deadline import Deadline
from eagermesh.core.dtypes import Array
from eagermesh.core.errors import DeadlineError, PeerLostError
from eagermesh.server.eager_protocol import INLINE_BYTES, POOL_IDLE_SECS, Failure, read_frame, send_frame, widen
from eagermesh.server.eager_transfers import hang_up

log = logging.getLogger("eagermesh")

MAX_BATCH_INSTRUCTIONS = 256
_OPS_BETWEEN_PAUSES = 64

Instruction: TypeAlias = tuple[Any, ...]
Reply: TypeAlias = Future[Any]  # its result may be a Failure


class _Upload(NamedTuple):
    tensor_id: int
    array: Array
    sent: int | None  # the request to answer once the array is no longer needed


class OpStream:
    """Callers only append to a queue, so neither Ctrl-C nor a finalizer can tear a frame.

    One thread sends whatever has gathered there as a batch, and another reads the answers.
    """

    def __init__(self, task: str, sock: socket.socket, timeout: float) -> None:
        self.failure: Failure | None = None
        self.outbox: queue.SimpleQueue[Instruction | weakref.ref[Any] | None] = queue.SimpleQueue()
        self.errands = Errands("results")
        self._task = task
        self._sock = sock
        widen(sock)
        self._timeout = timeout
        self._unmarked = 0
        self._mark: Reply | None = None
        self._lock = threading.Lock()
        self._unanswered: dict[int, tuple[Reply, object]] = {}
        self._ids_to_drop: dict[weakref.ref[Any], int] = {}
        self._threads = [
            threading.Thread(target=self._pump, args=(step,), name=f"eagermesh-{name}", daemon=True)
            for name, step in [("sender", self._send_batch), ("receiver", self._receive_answer)]
        ]
        for thread in self._threads:
            thread.start()

    def drop_with(self, holder: object, held_id: int) -> None:
        """Frees the id on the worker when the holder is collected."""
        # No Python code runs in this finalizer, where it would swallow a KeyboardInterrupt.
        self._ids_to_drop[weakref.ref(holder, self.outbox.put)] = held_id

    def request(self, kind: str, *arguments: object, keep: object = None) -> Reply:
        """`keep` stays alive until the answer comes."""
        number, reply = self._expect(keep)
        self.outbox.put((kind, number, *arguments))
        return reply

    def admit(self, work: int, cap: int) -> None:
        """Waits while too much is in flight. A mark follows each half of the cap, and the one before it is awaited."""
        self._unmarked += work
        if not self._unmarked % _OPS_BETWEEN_PAUSES:
            time.sleep(0)  # or the sender would get the GIL only every 5 ms, and the worker would idle meanwhile
        if 2 * self._unmarked > cap:
            earlier, self._mark, self._unmarked = self._mark, self.request("mark"), work
            if awaited := earlier if cap > 1 else self._mark:
                self.wait(awaited, "an op, held back by max_in_flight,")

    def unanswered(self) -> list[tuple[Reply, object]]:
        with self._lock:
            return list(self._unanswered.values())

    def upload(self, tensor_id: int, array: Array, *, borrowed: bool) -> None:
        if borrowed and array.nbytes > INLINE_BYTES:
            number, sent = self._expect(None)
            self.outbox.put(_Upload(tensor_id, array, number))
            self.wait(sent, "an upload")
        else:
            self.outbox.put(_Upload(tensor_id, array.copy() if borrowed else array, None))

    def wait(self, reply: Reply, call: str) -> Any:
        outcome = self.outcome(reply, call)
        if isinstance(outcome, Failure):
            raise outcome.error()
        return outcome

    def outcome(self, reply: Reply, call: str) -> Any:
        deadline = Deadline(self._timeout)
        while True:
            with contextlib.suppress(TimeoutError):
                return reply.result(deadline.remaining(1))
            waiting = f"{call} has waited {deadline.elapsed:.0f} s for {self._task}"
            if deadline.expired:
                raise DeadlineError(f"{waiting}; to wait longer, raise op_timeout or EAGERMESH_TIMEOUT")
            if deadline.report_due():
                log.warning("%s", waiting)

    def lose(self, reason: object) -> None:
        self.fail(Failure.of(PeerLostError(f"lost {self._task}, and the tensors that it held: {reason}")))

    def fail(self, failure: Failure) -> None:
        """Ends the stream, and gives this failure to all who wait or come later. The first one stands."""
        with self._lock:
            if self.failure:
                return
            self.failure = failure
            unanswered, self._unanswered = self._unanswered, {}
        hang_up(self._sock)
        self.outbox.put(None)
        for reply, _ in unanswered.values():
            reply.set_result(failure)

    def close(self, failure: Failure) -> None:
        self.fail(failure)
        self.failure = failure
        for thread in self._threads:
            thread.join()
        self.errands.close()
        self._sock.close()
        backend.release_pool()
        self._ids_to_drop.clear()
        while not self.outbox.empty():
            self.outbox.get()

    def _expect(self, keep: object) -> tuple[int, Reply]:
        number, reply = next_id(), Reply()
        with self._lock:
            if self.failure:
                reply.set_result(self.failure)
            else:
                self._unanswered[number] = reply, keep
        return number, reply

    def _answer(self, number: int, result: object) -> None:
        with self._lock:
            reply, _ = self._unanswered.pop(number, (None, None))
        if reply:
            reply.set_result(result)

    def _pump(self, step: Callable[[], None]) -> None:
        backend.adopt_pool()
        try:
            while not self.failure:
                step()
        except Exception as error:
            self.lose(error)

    def _send_batch(self) -> None:
        batch: list[Instruction] = []
        uploads: list[_Upload] = []
        room = INLINE_BYTES
        item = self._first_item()
        while item is not None:
            if type(item) is tuple:
                batch.append(item)
            elif isinstance(item, _Upload):
                batch.append(("put", item.tensor_id))
                uploads.append(item)
                room -= item.array.nbytes
            elif isinstance(item, weakref.ref):
                batch.append(("drop", self._ids_to_drop.pop(item, 0)))
            if self.outbox.empty() or len(batch) == MAX_BATCH_INSTRUCTIONS or room < 0:
                self._send(batch, uploads)
                return
            item = self.outbox.get()

    def _first_item(self) -> Instruction | weakref.ref[Any] | None:
        try:
            return self.outbox.get(timeout=POOL_IDLE_SECS)
        except queue.Empty:
            backend.release_pool()
            return self.outbox.get()

    def _send(self, batch: list[Instruction], uploads: Sequence[_Upload]) -> None:
        send_frame(self._sock, batch, [upload.array for upload in uploads])
        for upload in uploads:
            if upload.sent:
                self._answer(upload.sent, None)

    def _receive_answer(self) -> None:
        (number, failure, value), arrays = read_frame(self._sock)
        if number is None:
            self.fail(Failure(*failure))
        else:
            self._answer(number, Failure(*failure) if failure else arrays[0] if arrays else value)
