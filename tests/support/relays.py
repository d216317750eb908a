"""A relay on loopback, which stands for the network between two ends of a link."""

import contextlib
import socket
import threading


class Relay:
    """Carries each connection to `port`, and records it. `change` alters the next bytes that a dialler sends."""

    def __init__(self, port):
        self.seen = bytearray()
        self.change = None
        self._target = port
        self._listening = socket.create_server(("127.0.0.1", 0))
        self.port = self._listening.getsockname()[1]
        self._sockets, self._pumps = [], []
        self._acceptor = threading.Thread(target=self._accept)
        self._acceptor.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        _hang_up(self._listening)
        self._acceptor.join()
        _hang_up(*self._sockets)
        for pump in self._pumps:
            pump.join()
        for sock in (self._listening, *self._sockets):
            sock.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._sockets.append(near := self._listening.accept()[0])
                self._sockets.append(far := socket.create_connection(("127.0.0.1", self._target)))
                for route in [(near, far, True), (far, near, False)]:
                    self._pumps.append(threading.Thread(target=self._pump, args=route))
                    self._pumps[-1].start()

    def _pump(self, source, sink, is_from_dialler):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.seen += data
                if is_from_dialler and self.change:
                    change, self.change = self.change, None
                    data = change(data)
                sink.sendall(data)
        _hang_up(source, sink)


def _hang_up(*sockets):
    for sock in sockets:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
