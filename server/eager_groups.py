"""The groups that workers form for a client's parallel devices."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from eagermesh.collectives.group import Group
from eagermesh.collectives.mesh import Member, Mesh
from eagermesh.core.deadline import Deadline
from eagermesh.core.dtypes import Array
from eagermesh.core.errors import Error, InvalidArgumentError
from eagermesh.core.ops import kernel_error
from eagermesh.server.eager_protocol import Failure

_T = TypeVar("_T")


class Groups:
    """One context's groups, by id. A task that is several components holds several ranks of one group.

    Any thread may call `interrupt`; the executor calls the rest.
    """

    def __init__(self, task: str, mesh: Mesh, timeout: float) -> None:
        self.transports: dict[str, str] = {}
        self._task = task
        self._mesh = mesh
        self._timeout = timeout
        self._groups: dict[int, list[Group] | Failure] = {}
        self._forming = Deadline(timeout)
        self._lock = threading.Lock()
        self._interrupted = False

    def form(self, group_id: int, key: str, members: Sequence[Member], ranks: Sequence[int]) -> None:
        """If this fails, so does each later call on the group."""
        if not ranks or len(set(ranks)) < len(ranks) or not set(ranks) <= set(range(len(members))):
            raise InvalidArgumentError(f"{ranks!r:.80} are not ranks in a group of {len(members)}")
        with self._lock:
            deadline = self._forming = Deadline(0 if self._interrupted else self._timeout)
        outcomes = self._together(
            "forming a group",
            len(ranks),
            lambda i: self._mesh.form_group(key, members, ranks[i], deadline, self._timeout),
        )
        groups = [group for group in outcomes if not isinstance(group, Failure)]
        failure = next((outcome for outcome in outcomes if isinstance(outcome, Failure)), None)
        for group in groups:
            if failure:
                group.abort()
                group.close()
            else:
                peers = {members[rank].task: transport for rank, transport in group.transports.items()}
                self.transports |= {task: transport for task, transport in peers.items() if task != self._task}
        with self._lock:
            self._groups[group_id] = failure or groups

    def all_reduce(self, group_id: int, reduction: str, inputs: Sequence[Array | Failure]) -> list[Array | Failure]:
        groups = self._groups[group_id]
        if isinstance(groups, Failure):
            return [groups] * len(inputs)
        if len(inputs) != len(groups):
            raise InvalidArgumentError(f"all_reduce got {len(inputs)} inputs for {len(groups)} ranks")

        def take_part(i: int) -> Array | Failure:
            value = inputs[i]
            if not isinstance(value, Failure):
                reduced: Array = groups[i].all_reduce(value, reduction)
                return reduced
            with contextlib.suppress(Error):  # the input's own failure says more
                groups[i]._refuse("all_reduce", value.message)
            return value

        return self._together("all_reduce", len(groups), take_part)

    def drop(self, group_id: int) -> None:
        with self._lock:
            groups = self._groups.pop(group_id, None)
        if isinstance(groups, list):
            for group in groups:
                group.close()

    def interrupt(self) -> None:
        with self._lock:
            self._interrupted = True
            self._forming.seconds = 0
            formed = [group for groups in self._groups.values() if isinstance(groups, list) for group in groups]
        for group in formed:
            group.abort()

    def close(self) -> None:
        for group_id in list(self._groups):
            self.drop(group_id)

    def _together(self, call: str, count: int, function: Callable[[int], _T]) -> list[_T | Failure]:
        """Ranks wait for each other, so each needs a thread."""
        outcomes: dict[int, _T | Failure] = {}

        def attempt(i: int) -> None:
            try:
                outcomes[i] = function(i)
            except Exception as error:
                outcomes[i] = Failure.of(error if isinstance(error, Error) else kernel_error(call, self._task, error))

        threads = [
            threading.Thread(target=attempt, args=(i,), name="eagermesh-component", daemon=True)
            for i in range(1, count)
        ]
        for thread in threads:
            thread.start()
        attempt(0)
        for thread in threads:
            thread.join()
        return [outcomes[i] for i in range(count)]
