"""Works out from the environment which task of which job this process is."""

import fcntl
import os
import socket
import struct
from dataclasses import dataclass

from eagermesh.core import settings
from eagermesh.core.addresses import as_ip, checked_address, checked_host, split_address
from eagermesh.core.cluster import ServerDef
from eagermesh.core.errors import ConfigError

MAX_SIZE = 1 << 14

_RENDEZVOUS_VARIABLES = ("EAGERMESH_RANK", "EAGERMESH_SIZE", "EAGERMESH_RENDEZVOUS")
# By launcher: the variables with the job's size and with this task's rank.
_OTHER_LAUNCHERS = {
    "torchrun": ("WORLD_SIZE", "RANK"),
    "Open MPI": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    "MPI": ("PMI_SIZE", "PMI_RANK"),
    "srun": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
}
_SIOCGIFADDR = 0x8915


@dataclass(frozen=True)
class Rendezvous:
    """A job whose tasks bind port 0 and meet at one address."""

    rank: int
    size: int
    address: str
    hosted_here: bool
    own_host: str | None  # None means whichever address leads to the rendezvous

    @property
    def launched(self) -> bool:
        return bool(settings.variable("EAGERMESH_LAUNCHED"))


def describe_job() -> Rendezvous | ServerDef | None:
    """None means that this process is on its own."""
    if any(map(settings.variable, _RENDEZVOUS_VARIABLES)):
        return _rendezvous()
    if settings.tf_config():
        return ServerDef.from_env()
    for launcher, (size_name, rank_name) in _OTHER_LAUNCHERS.items():
        if (size := settings.variable(size_name)) not in (None, "1"):
            raise ConfigError(
                f"{size_name}={size} shows a {launcher} job of several tasks, but nothing says where they meet; in "
                f"each task set EAGERMESH_RANK=${rank_name}, EAGERMESH_SIZE=${size_name} and EAGERMESH_RENDEZVOUS "
                "to a free host:port on rank 0's machine, or pass a ServerDef to init()"
            )
    return None


def _rendezvous() -> Rendezvous | None:
    def required(name: str) -> str:
        value = settings.variable(name)
        if value is None:
            raise ConfigError(f"{name} is not set; set all of {', '.join(_RENDEZVOUS_VARIABLES)}, or none")
        return value

    size = settings.whole_number(required("EAGERMESH_SIZE"), "EAGERMESH_SIZE", 1, MAX_SIZE)
    rank = settings.whole_number(required("EAGERMESH_RANK"), "EAGERMESH_RANK", 0, size - 1)
    if size == 1 and not settings.variable("EAGERMESH_RENDEZVOUS"):
        return None
    address = checked_address(required("EAGERMESH_RENDEZVOUS"), "EAGERMESH_RENDEZVOUS")
    if not split_address(address)[1]:
        raise ConfigError(f"EAGERMESH_RENDEZVOUS is {address!r}, but every task must know the port; choose a free one")
    hosted_here = rank == 0 and not settings.variable("EAGERMESH_LAUNCHED")
    return Rendezvous(rank, size, address, hosted_here, interface_address())


def interface_address() -> str | None:
    name = settings.variable("EAGERMESH_INTERFACE")
    if name is None:
        return None
    if as_ip(name.strip("[]")):
        return checked_host(name, "EAGERMESH_INTERFACE")
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
            request = fcntl.ioctl(sock, _SIOCGIFADDR, struct.pack("40s", os.fsencode(name)))
    except OSError as error:
        names = ", ".join(name for _, name in socket.if_nameindex())
        raise ConfigError(
            f"EAGERMESH_INTERFACE is {name!r}, which gives no IPv4 address ({error.strerror}); "
            f"use one of {names}, or an IP address of this machine"
        ) from None
    return socket.inet_ntoa(request[20:24])
