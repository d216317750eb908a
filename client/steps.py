"""Steps, and the resources and channels that end with one."""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from eagermesh.client.device_set import DeviceSet
from eagermesh.client.devices import Device, Handle
from eagermesh.client.effects import issue, out_of_turn
from eagermesh.client.executors import Executor
from eagermesh.client.recording import Recorder
from eagermesh.core.errors import Error, StaleHandleError


class Resource:
    """A client's hold on a variable or a queue."""

    def __init__(self, kind: str, handle: Handle, *, shared: bool) -> None:
        self.kind, self.device, self.is_shared = kind, handle.device, shared
        self._handle: Handle | None = handle
        if not shared and (step := _innermost(self.device._owner)):
            step.resources.add(self)

    @property
    def handle(self) -> Handle:
        handle = self._handle
        if handle is None:
            raise StaleHandleError(
                f"this {self.kind} was made in a step, and was freed at its end; make it outside ctx.step() to keep it"
            )
        return handle

    def free(self) -> None:
        handle, self._handle = self._handle, None
        if handle and self.kind == "queue":
            with contextlib.suppress(Error):  # a lost worker has nobody left to release
                issue("queue_close", self.device, handle)


class EarlyRecv(NamedTuple):
    slot: Handle
    executor: Executor  # kept so that no other takes its id, and waits behind it
    recorders: weakref.WeakSet[Recorder]  # those that saw it


class Step:
    """Also stands for a whole context, which has channels of its own."""

    def __init__(self, owner: DeviceSet) -> None:
        self.owner = owner
        self.resources: weakref.WeakSet[Resource] = weakref.WeakSet()
        # By destination and name. Each holds only sends that await a recv, or only recvs that await a send.
        self.channels: dict[tuple[Device, str], deque[Handle | EarlyRecv]] = {}
        self.lock = threading.RLock()
        self.has_ended = False

    def check(self) -> None:
        if self.has_ended:
            raise StaleHandleError("this code belongs to a step that has ended; finish it inside the `with` block")

    def end(self) -> None:
        with self.lock, out_of_turn():
            self.has_ended = True
            channels, self.channels = self.channels, {}
            for resource in list(self.resources):
                resource.free()
            for (device, name), unmatched in channels.items():
                for recv in (each for each in unmatched if isinstance(each, EarlyRecv)):
                    with contextlib.suppress(Error):
                        issue("slot_abandon", device, recv.slot, reason=f"its step ended with no send of {name!r}")


_entered: ContextVar[tuple[Step, ...]] = ContextVar("eagermesh steps", default=())


@contextlib.contextmanager
def step_of(owner: DeviceSet) -> Iterator[None]:
    owner.check()
    step = Step(owner)
    token = _entered.set((*_entered.get(), step))
    try:
        yield
    finally:
        _entered.reset(token)
        step.end()


def current_step(owner: DeviceSet) -> Step:
    step: Step = _innermost(owner) or owner.extras.get("step") or owner.extras.setdefault("step", Step(owner))
    return step


def _innermost(owner: DeviceSet) -> Step | None:
    step = next((step for step in reversed(_entered.get()) if step.owner is owner), None)
    if step:
        step.check()
    return step
