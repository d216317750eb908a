"""A worker, as a device of one context."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from eagermesh.client.devices import Device, Handle, Operand, cannot_leave
from eagermesh.client.lease import Lease
from eagermesh.client.op_stream import OpStream
from eagermesh.core.devices import cpu_of
from eagermesh.core.dtypes import Array, packed
from eagermesh.core.ops import Op, Spec
from eagermesh.server.eager_protocol import Failure, encode_member, encode_scalar

if TYPE_CHECKING:
    from eagermesh.client.device_set import DeviceSet


class RemoteDevice(Device):
    """Takes its lease on first use, so that the tasks of a large group do not all connect to each other for nothing."""

    def __init__(self, owner: "DeviceSet", task: str, take_lease: Callable[[], Lease]) -> None:
        super().__init__(owner, cpu_of(task))
        self.task = task
        self.lease: Lease | None = None
        self._take_lease = take_lease
        self._opening = threading.Lock()
        self._closed: Failure | None = None

    def open(self) -> Lease:
        """Raises if the worker is lost."""
        lease = self.lease
        if lease is None:
            with self._opening:
                if self._closed:
                    raise self._closed.error()
                lease = self.lease = self.lease or self._take_lease()
            if self._closed:
                self.close(self._closed)
        if lease.stream.failure:
            raise lease.stream.failure.error()
        return lease

    def close(self, failure: Failure) -> None:
        self._closed = failure
        if self.lease:
            self.lease.close(failure)

    def new_handle(self, stream: OpStream, spec: Spec) -> Handle:
        handle = Handle(self, spec)
        stream.drop_with(handle, handle.id)
        return handle

    @property
    def _usable(self) -> bool:
        return not self._closed and not (self.lease and self.lease.stream.failure)

    def _execute(self, op: Op, attrs: str, operands: Sequence[Operand], specs: Sequence[Spec]) -> list[Handle]:
        stream = self.open().stream
        encoded: list[object] = []
        for operand in operands:
            if isinstance(operand, Handle):
                if operand.device is not self and self not in operand.mirrors:
                    self._mirror(stream, operand)
                encoded.append(operand.id)
            else:
                encoded.append(encode_scalar(operand))
        outputs = [self.new_handle(stream, spec) for spec in specs]
        stream.outbox.put(("op", op.name, attrs, encoded, [output.id for output in outputs]))
        return outputs

    def _put(self, array: Array, *, borrowed: bool) -> Handle:
        stream = self.open().stream
        handle = self.new_handle(stream, Spec(array.shape, array.dtype))
        stream.upload(handle.id, array, borrowed=borrowed)
        return handle

    def _read(self, handle: Handle) -> Array:
        if handle.array is not None:  # the mirror in this process saves a fetch, and outlives the worker
            return handle.array.copy()
        stream = self.open().stream
        array: Array = stream.wait(stream.request("fetch", handle.id), "a fetch")
        return array

    def _mirror(self, stream: OpStream, handle: Handle) -> None:
        home = handle.device
        with self._owner.lock:
            if self in handle.mirrors:
                return
            stream.drop_with(handle, handle.id)
            if isinstance(home, RemoteDevice):
                # Keeping the handle until the pull is over stops its home from freeing it first.
                stream.request("mirror", handle.id, encode_member(home.open().member), keep=handle)
            elif handle.array is not None:
                stream.upload(handle.id, packed(handle.array), borrowed=False)
            else:
                raise cannot_leave(handle)
            handle.mirrors += (self,)
