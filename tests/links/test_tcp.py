import socket

import pytest

from eagermesh.links.transports import tcp


def congestion_control_after_linking(algorithm):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sock:
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, algorithm)
        except OSError as error:
            pytest.skip(f"{algorithm} cannot be chosen here: {error}")
        with tcp.TcpLink.from_socket(sock) as link:
            return link.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")


@pytest.mark.parametrize(("given", "used"), [(b"bbr", b"reno"), (b"cubic", b"cubic")])
def test_only_bbr_is_replaced(monkeypatch, given, used):
    monkeypatch.setattr(tcp, "_NEARBY_MICROSECONDS", 1_000_000)  # a busy machine may stall even loopback's handshake
    assert congestion_control_after_linking(given) == used


def test_bbr_stays_on_a_long_path(monkeypatch):
    monkeypatch.setattr(tcp, "_NEARBY_MICROSECONDS", 0)
    assert congestion_control_after_linking(b"bbr") == b"bbr"
