"""The devices of one context, and which of them a name means."""

import threading
from collections.abc import Callable

from eagermesh.client.devices import Device, LocalDevice
from eagermesh.client.remote_device import RemoteDevice
from eagermesh.core import forking
from eagermesh.core.devices import DeviceName, cpu_of
from eagermesh.core.errors import Error, InvalidArgumentError, StaleHandleError
from eagermesh.server.eager_protocol import Failure

_LOCALHOST = "/job:localhost/replica:0/task:0"
_MAX_NAMES_SHOWN = 8


class DeviceSet:
    def __init__(self, context_id: str) -> None:
        self.context_id = context_id
        self.local = LocalDevice(self, cpu_of(_LOCALHOST))
        self.workers: dict[str, RemoteDevice] = {}
        self.ended: Callable[[], Error] | None = None
        # Held to queue anything that makes one worker wait for another. All workers then see such
        # instructions in one order, and cannot wait for each other in a circle.
        self.lock = threading.Lock()
        self._resolved: dict[DeviceName, Device] = {}

    def check(self) -> None:
        if self.ended:
            raise self.ended()

    def all(self) -> list[Device]:
        return [self.local, *self.workers.values()]

    def replace(self, own_task: str | None, workers: list[RemoteDevice]) -> None:
        """`own_task` is the task that this process is, if it is in the cluster."""
        former, self.workers = self.workers, {worker.task: worker for worker in workers}
        self.local._name = cpu_of(own_task or _LOCALHOST)
        self._resolved = {}
        for task, worker in former.items():
            worker.close(Failure.of(StaleHandleError(f"set_server_def() replaced {task}, and freed its tensors")))

    def resolve(self, name: DeviceName) -> Device:
        device = self._resolved.get(name)
        if device is None:
            device = self._resolved[name] = self._search(name)
        return device

    def close(self) -> None:
        if self.ended:
            return
        message = f"context {self.context_id} is closed, and its tensors are gone; call numpy() before closing it"
        self.ended = lambda: StaleHandleError(message)
        for worker in self.workers.values():
            worker.close(Failure.of(self.ended()))

    def _after_fork(self) -> None:
        self.ended = self.ended or (lambda: forking.inherited_error("context, with its tensors,"))

    def _search(self, name: DeviceName) -> Device:
        found = [device for device in self.all() if name.matches(device._name)]
        if self.local in found and name.job is None:
            if name.task is None:
                return self.local
            if len(found) > 1 and self.local._name == cpu_of(_LOCALHOST):
                found.remove(self.local)  # "/task:0" means the cluster's task 0
        if len(found) == 1:
            return found[0]
        choices = found or self.all()
        shown = ", ".join(map(str, choices[:_MAX_NAMES_SHOWN])) + (", ..." if len(choices) > _MAX_NAMES_SHOWN else "")
        problem = f"{name} matches {len(found)} devices" if found else f"there is no device {name}"
        advice = "" if self.workers else ", or connect() to a cluster first"
        raise InvalidArgumentError(f"{problem}; name one of {shown}{advice}")
