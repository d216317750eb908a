"""Opens PyTorch's store for a group that has already formed. Its rank 0 hosts it."""

import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from eagermesh.collectives.calls.signature import name_ranks
from eagermesh.collectives.group import Group
from eagermesh.core.errors import ConfigError

LOOPBACK = "127.0.0.1"

_CONNECT_SECS = 10.0  # the store already listens, and PyTorch's own retries are deaf to Ctrl-C and to its host's death


def open_store(group: Group, own_host: str, seconds: float) -> Any:
    """Every rank calls this. It raises what a collective would if one of them is lost meanwhile."""
    store = problem = None
    if group.rank == 0:
        store = _host(own_host, group.size)
    host, port = group.broadcast_object(store and (own_host, store.port), timeout=seconds)
    if group.rank:
        try:
            socket.create_connection((host, port), _CONNECT_SECS).close()
            store = dist.TCPStore(host, port, group.size, timeout=timedelta(seconds=_CONNECT_SECS))
        except (OSError, RuntimeError) as error:
            problem = str(error).partition("\n")[0]
    problems = {rank: each for rank, each in enumerate(group.all_gather_object(problem, timeout=seconds)) if each}
    if problems:
        raise ConfigError(
            f"{name_ranks(problems)} cannot reach PyTorch's store on rank 0, at {host}, port {port}: "
            f"{problems[min(problems)]}"
        )
    return store


def _host(host: str, size: int) -> Any:
    """Left to bind a port itself, the store would listen on every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family, backlog=2 * size) as listener:
        port, descriptor = listener.getsockname()[1], listener.detach()
    return dist.TCPStore(host, port, size, is_master=True, wait_for_workers=False, master_listen_fd=descriptor)
