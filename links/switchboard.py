"""Holds the connections that peers open for a group until its member here asks for them."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from eagermesh.links.link import Link
from eagermesh.links.listener import Listener

SERVICE = "group"
_MOST_REFUSALS = 256


class Switchboard:
    def __init__(self, listener: Listener) -> None:
        self._held: dict[str, Link] = {}
        self._refusals: dict[str, bytes] = {}  # by the labels' prefix, oldest first
        self._expected: dict[str, Callable[[str], None]] = {}  # by the labels' prefix
        self._arrived = threading.Condition()
        self._closed = False
        listener.serve(SERVICE, self._hold)

    def take(self, label: str, seconds: float) -> Link | None:
        with self._arrived:
            self._arrived.wait_for(lambda: label in self._held, seconds)
            return self._held.pop(label, None)

    def has(self, label: str) -> bool:
        return label in self._held

    def expect(self, prefix: str, on_arrival: Callable[[str], None]) -> None:
        """Gives the label of each such connection, held now or yet to come, until they are dropped."""
        with self._arrived:
            self._expected[prefix] = on_arrival
            labels = [label for label in self._held if label.startswith(prefix)]
        for label in labels:
            on_arrival(label)

    def refuse(self, prefix: str, answer: bytes) -> None:
        """Sends the answer on these connections and closes them, now and whenever one arrives."""
        with self._arrived:
            self._refusals[prefix] = answer
            if len(self._refusals) > _MOST_REFUSALS:
                del self._refusals[next(iter(self._refusals))]
            for label in [label for label in self._held if label.startswith(prefix)]:
                with self._held.pop(label) as sock, contextlib.suppress(OSError):
                    sock.sendall(answer)

    def drop(self, prefix: str) -> None:
        with self._arrived:
            self._expected = {its: call for its, call in self._expected.items() if not its.startswith(prefix)}
            for label in [label for label in self._held if label.startswith(prefix)]:
                self._held.pop(label).close()

    def close(self) -> None:
        self._closed = True
        self.drop("")

    def _hold(self, sock: Link, note: dict[str, Any]) -> None:
        label, expecting = str(note.get("label")), []
        with self._arrived:
            if answers := [answer for prefix, answer in self._refusals.items() if label.startswith(prefix)]:
                sock.sendall(answers[0])
            elif not self._closed and label not in self._held:
                # Taken over, and not duplicated, which could fail for want of a descriptor.
                self._held[label] = type(sock).from_socket(sock)
                self._arrived.notify_all()
                expecting = [call for prefix, call in self._expected.items() if label.startswith(prefix)]
        for on_arrival in expecting:
            on_arrival(label)
