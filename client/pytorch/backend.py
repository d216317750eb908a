"""Registers the backend, and forms a group each time that PyTorch asks for one."""

import contextlib
import hashlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch.distributed as dist

from eagermesh.client.joining.join import join_through
from eagermesh.client.pytorch import dispatching, launched, seats
from eagermesh.client.pytorch.errors import for_torch, users_line
from eagermesh.client.pytorch.futures import join_settlers
from eagermesh.client.pytorch.process_group import NAME, ProcessGroup
from eagermesh.collectives.group import Group
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.concurrency.shielding import WatchedDeadline
from eagermesh.core.errors import Error

# By parent, how many subgroups each list of ranks has had.
_subgroups: weakref.WeakKeyDictionary[Group, Counter[str]] = weakref.WeakKeyDictionary()


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
    launched.install()


def _create(request: Any, backend_options: None) -> ProcessGroup:
    """Only the members of a subgroup call this."""
    world, seconds = dist.group.WORLD, request.timeout.total_seconds()
    dispatching.serve_compiled_graphs()
    if isinstance(world, ProcessGroup):
        return _Factory().part_of(world.group, request.global_ranks_in_group, request.store, seconds)
    place = request.store, request.group_rank, request.group_size
    if world is not None:  # of another backend
        return _Factory().through(*place, seconds)
    with _errors_for_torch():
        seat = seats.claim() or seats.Seat(join_through(*place, Deadline(seconds)))
    group = seat.take()
    return _wrap(group, partial(_leave, partial(seat.leave, group)), request.store, seconds)


class _Factory:
    def part_of(self, parent: Group, ranks: list[int], store: Any, seconds: float) -> ProcessGroup:
        with _errors_for_torch():
            group = _form_subgroup(parent, ranks, Deadline(seconds))
        if seat := seats.current():
            seat.subgroups.add(group)
        return _wrap(group, group.close, store, seconds)

    def through(self, store: Any, rank: int, size: int, seconds: float) -> ProcessGroup:
        with _errors_for_torch():
            membership = join_through(store, rank, size, Deadline(seconds))
        return _wrap(membership.group, partial(_leave, membership.close), store, seconds)


@contextlib.contextmanager
def _errors_for_torch() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise for_torch(error, users_line()) from None


def _wrap(group: Group, close: Callable[[], None], store: Any, seconds: float) -> ProcessGroup:
    group.timeout = seconds
    return ProcessGroup(group, close, store, _Factory())


def _leave(close: Callable[[], None]) -> None:
    close()
    join_settlers()


def _form_subgroup(parent: Group, ranks: list[int], deadline: Deadline) -> Group:
    """PyTorch's own names for groups can repeat, and a label must not."""
    digest, counts = hashlib.sha256(repr(ranks).encode()).hexdigest()[:16], _subgroups.setdefault(parent, Counter())
    counts[digest] += 1
    roster = parent.state.roster  # which is stopped if a member has begun to recover, and so will never come
    watched = WatchedDeadline(deadline, lambda: roster.refusal("new_group") if roster.stopped else None)
    group: Group = parent.participant.form_part(f"torch.{digest}.{counts[digest]}", ranks, watched)
    return group
