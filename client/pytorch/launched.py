"""PyTorch's env:// under `eagermesh run`, which names no store: the tasks join first, and rank 0 then opens one."""

import importlib
import os
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from eagermesh.client.joining.join import join
from eagermesh.client.pytorch import seats
from eagermesh.collectives.group import Group
from eagermesh.core.cluster import settings
from eagermesh.core.concurrency.deadline import Deadline

_handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
_torch_handler = _handlers["env"]


def install() -> None:
    """Does nothing outside the launcher, or under a torchrun that the launcher started."""
    if settings.variable("EAGERMESH_LAUNCHED") and not dist.is_torchelastic_launched():
        rank, size = _place().values()
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        _handlers["env"] = _rendezvous


def _place() -> dict[str, str]:
    return {"rank": os.environ.get("EAGERMESH_RANK", ""), "world_size": os.environ.get("EAGERMESH_SIZE", "")}


def _rendezvous(url: str, timeout: timedelta = dist.default_pg_timeout, **options: Any) -> Iterator[Any]:
    asked = dict(parse_qsl(urlparse(url).query))
    size = asked.get("world_size", os.environ.get("WORLD_SIZE"))
    if size != _place()["world_size"]:  # a job of the script's own making
        yield from _torch_handler(url, timeout, **options)
        return
    deadline = Deadline(timeout.total_seconds())
    seat = seats.Seat(join(startup_timeout=deadline.seconds), is_launched=True)
    with seats.offering(seat):  # `init_process_group` drops this generator as it returns
        # A restarted task has met the survivors' rejoin(), and from here on makes the same calls as they do.
        is_restarted = bool(seat.group.generation)
        store = seat.new_store(deadline, partial(_rejoin, deadline) if is_restarted else None)
        group = seat.group
        rank = group.rank if is_restarted else int(asked.get("rank", group.rank))
        if not is_restarted and not group.all_reduce(rank == group.rank, "all"):  # the script renumbers the ranks
            seats.withdraw(seat)
        yield store, rank, group.size


def _rejoin(deadline: Deadline, group: Group) -> Group:
    return group.rejoin(timeout=deadline.remaining())
