"""The benchmarks' own network: a namespace that reaches nothing else, an address beyond loopback, and a slow link."""

import contextlib
import ctypes
import fcntl
import os
import select
import socket
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

_CLONE_NEWNET, _SIOCSIFFLAGS, _IFF_UP = 0x40000000, 0x8914, 1
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x1, 0x1000
# Packets as large as loopback's, so that the thread that delays them costs little.
_LARGEST_PACKET = 65535


class Interface(NamedTuple):
    name: str
    address: str


LOOPBACK = Interface("lo", "127.0.0.1")
# A task that listens here encrypts, though its packets take the same path as loopback's.
BEYOND_LOOPBACK = Interface("lo", "10.78.0.1")
DELAYED = Interface("delayed", "10.78.1.1")


def isolate() -> bool:
    """Some peers listen on every interface, so later processes get a network that has only loopback, if they can."""
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        print("no right to make a network namespace: traffic stays on loopback, but peers may listen beyond it")
        return False
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    return True


@contextlib.contextmanager
def address_beyond_loopback() -> Iterator[None]:
    _ip(f"address add {BEYOND_LOOPBACK.address}/32 dev lo")
    try:
        yield
    finally:
        _ip(f"address delete {BEYOND_LOOPBACK.address}/32 dev lo")


@contextlib.contextmanager
def delayed_link(seconds: float) -> Iterator[None]:
    """Each packet for DELAYED leaves by a TUN device and comes back that much later. Not every kernel has netem."""
    name, address = DELAYED
    with open("/dev/net/tun", "r+b", buffering=0) as device, contextlib.ExitStack() as cleanup:
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN | _IFF_NO_PI))
        with open(f"/proc/sys/net/ipv4/conf/{name}/accept_local", "w") as setting:
            setting.write("1")
        _ip(
            f"link set {name} mtu {_LARGEST_PACKET} txqueuelen 10000 up",
            f"address add {address}/24 dev {name}",
            f"route add {address} dev {name} table 100",
            # The rule for local addresses comes first unless it is moved.
            "rule add priority 2 table local",
            "rule delete priority 0",
            f"rule add priority 1 iif lo to {address} table 100",
        )
        cleanup.callback(_ip, "rule add priority 0 table local", "rule delete priority 1", "rule delete priority 2")
        is_over = threading.Event()
        relay = threading.Thread(target=_echo_late, args=(device.fileno(), seconds, is_over))
        relay.start()
        cleanup.callback(relay.join)
        cleanup.callback(is_over.set)
        yield


def _echo_late(device: int, seconds: float, is_over: threading.Event) -> None:
    held: deque[tuple[float, bytes]] = deque()
    while not is_over.is_set():
        if select.select([device], [], [], max(held[0][0] - time.monotonic(), 0) if held else 0.1)[0]:
            held.append((time.monotonic() + seconds, os.read(device, _LARGEST_PACKET)))
        while held and held[0][0] <= time.monotonic():
            os.write(device, held.popleft()[1])


def _ip(*commands: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)
