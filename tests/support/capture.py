"""Records the traffic of one of the hosts that a test has made."""

import contextlib
import socket
import struct
import subprocess
import sys

_OPEN = """
import socket, sys
capture = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
capture.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE
capture.bind(("eth0", 3))  # all protocols
socket.send_fds(socket.socket(fileno=0), [b"!"], [capture.fileno()])
"""
_SOL_PACKET, _PACKET_STATISTICS = 263, 6
_ETHERNET_BYTES = 14


class Traffic:
    def __init__(self):
        self.frames = []

    def __contains__(self, text):
        return any(text in frame for frame in self.frames)

    def bytes_at(self, port):
        """Of the frames of TCP over IPv4 that come from this port or go to it."""
        total = 0
        for frame in self.frames:
            packet = frame[_ETHERNET_BYTES:]
            if frame[12:_ETHERNET_BYTES] == b"\x08\x00" and packet[9] == socket.IPPROTO_TCP:
                total += len(frame) * (port in struct.unpack_from("!HH", packet, 4 * (packet[0] & 15)))
        return total


@contextlib.contextmanager
def captured(hosts, host):
    """The traffic holds every frame that crossed the host's interface, once the block has ended."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        subprocess.run([*hosts.prefix(host), sys.executable, "-c", _OPEN], stdin=theirs, check=True, timeout=60)
        (descriptor,) = socket.recv_fds(ours, 1, 1)[1]
    with socket.socket(fileno=descriptor) as capture:
        yield (traffic := Traffic())
        capture.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:
                traffic.frames.append(capture.recv(1 << 17))
        _, dropped = struct.unpack("II", capture.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
        assert not dropped
