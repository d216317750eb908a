"""Holds the connections that peers open for a group until its member here asks for them."""

import socket
import threading
from typing import Any

from eagermesh.collectives.links.endpoint import Endpoint
from eagermesh.core import forking

SERVICE = "group"


class Switchboard:
    def __init__(self, endpoint: Endpoint) -> None:
        self._held: dict[str, socket.socket] = {}
        self._arrived = threading.Condition()
        self._closed = False
        endpoint.serve(SERVICE, self._hold)

    def take(self, label: str, seconds: float) -> socket.socket | None:
        with self._arrived:
            self._arrived.wait_for(lambda: label in self._held, seconds)
            return self._held.pop(label, None)

    def has(self, label: str) -> bool:
        return label in self._held

    def drop(self, prefix: str) -> None:
        with self._arrived:
            for label in [label for label in self._held if label.startswith(prefix)]:
                self._held.pop(label).close()

    def close(self) -> None:
        self._closed = True
        self.drop("")

    def _hold(self, sock: socket.socket, note: dict[str, Any]) -> None:
        label = str(note.get("label"))
        with self._arrived:
            if not self._closed and label not in self._held:
                self._held[label] = forking.close_in_child(sock.dup())
                self._arrived.notify_all()
