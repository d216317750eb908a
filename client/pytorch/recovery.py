"""Gives the ranks that outlive a failure a new default process group."""

import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

# Its functions' default arguments would keep, for good, whichever default group exists when it is first imported.
import torch.distributed.nn.functional  # noqa: F401

from eagermesh.client.pytorch import leftovers, seats
from eagermesh.client.pytorch.errors import for_torch, users_line
from eagermesh.client.pytorch.seats import Seat
from eagermesh.collectives.calls.signature import name_ranks
from eagermesh.collectives.group import Group
from eagermesh.core.concurrency.deadline import Deadline, checked_seconds
from eagermesh.core.concurrency.shielding import Shield
from eagermesh.core.errors import ConfigError, Error, InvalidArgumentError


def shrink(*, force: bool = False, timeout: float | timedelta | None = None) -> Any:
    """Replaces the default group with that of the survivors, renumbered in order, and returns it.

    Every survivor calls it. All other process groups are destroyed. `force` is that of `Group.shrink`.
    """
    if not isinstance(force, bool):
        raise InvalidArgumentError(f"force must be True or False, not {force!r:.80}")
    return _recover(_seat("shrink"), "shrink", partial(Group.shrink, force=force), timeout)


def rejoin(*, timeout: float | timedelta | None = None) -> Any:
    """Replaces the default group with that of all the job's tasks, at their original ranks, and returns it.

    Every running task calls it, and every restarted one `init_process_group`. All other process groups are destroyed.
    """
    return _recover(_launched_seat("rejoin"), "rejoin", Group.rejoin, timeout)


def waiting_tasks(*, timeout: float | timedelta = 1.0) -> list[str]:
    """The names of the tasks that the default group lacks, and that now wait for it to `rejoin`."""
    return _launched_seat("waiting_tasks").group.waiting_tasks(timeout=_seconds(timeout))


def _seat(call: str) -> Seat:
    if not (seat := seats.current()):
        found = f"its backend is {dist.get_backend()!r}" if dist.is_initialized() else "there is none"
        raise ConfigError(
            f'{call}() needs the default group of init_process_group("eagermesh"), but {found}; '
            "do not destroy it after a failure"
        )
    return seat


def _launched_seat(call: str) -> Seat:
    if not (seat := _seat(call)).is_launched:
        raise ConfigError(
            f"{call}() needs a job that meets at `eagermesh run`, and this one met through PyTorch's store; start it "
            "with that command and pass init_process_group no store, init_method or other rank, or else use shrink()"
        )
    return seat


def _seconds(timeout: float | timedelta) -> float:
    return checked_seconds(timeout.total_seconds() if isinstance(timeout, timedelta) else timeout, "timeout")


def _recover(seat: Seat, call: str, successor: Callable[..., Group], timeout: float | timedelta | None) -> Any:
    """PyTorch keeps the old default group until the new one is certain, so that a call which fails can be repeated."""
    deadline = Deadline(seat.group.timeout if timeout is None else _seconds(timeout))

    def change(group: Group) -> Group:
        return successor(group, timeout=round(deadline.remaining(), 1))

    try:
        seat.end_groups(_reason(seat.group, call))
        seat.group = change(seat.group)
        store = seat.new_store(deadline, change)
    except Error as error:
        raise for_torch(error, users_line()) from None
    leftovers.clear_caches()
    Shield[None]().run(partial(_replace_default_group, seat, store))
    return dist.group.WORLD


def _reason(group: Group, call: str) -> str:
    states = group.task_states()
    gone = [rank for rank, task in enumerate(group.tasks) if states[task].state != "connected"]
    return f"it called eagermesh.torch.{call}(){f' after losing {name_ranks(gone)}' * bool(gone)}, as every rank must"


def _replace_default_group(seat: Seat, store: Any) -> None:
    group, backend, hook = seat.group, dist.get_backend(), sys.excepthook
    timeout = timedelta(seconds=group.timeout)
    store.set_timeout(timeout)
    store = dist.PrefixStore("default_pg", store)  # as PyTorch does for a restarted task, which passes no store
    seat.vacate()
    with seats.offering(seat):
        dist.destroy_process_group()
        leftovers.disarm_reducers()
        # Each init wraps the hook to put the rank before a traceback's lines, which would then bear every past rank.
        is_pytorchs = getattr(hook, "__module__", None) == dist.init_process_group.__module__
        sys.excepthook = seat.excepthook
        try:
            dist.init_process_group(backend, timeout=timeout, world_size=group.size, rank=group.rank, store=store)
        finally:
            if not is_pytorchs:
                sys.excepthook = hook
