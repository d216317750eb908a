"""The interface that every transport implements."""

import contextlib
import select
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Protocol, Self

from eagermesh.core.system import forking

if TYPE_CHECKING:
    from eagermesh.native.extension import Session

# What `poll` reports when the other end has closed a link, even if some of its bytes are still unread.
HANG_UP_EVENT: int = getattr(select, "POLLRDHUP", select.POLLHUP)


@dataclass(frozen=True)
class Card:
    """All that a peer needs to reach one incarnation of a task. A task that restarts is a new incarnation."""

    address: str  # of its gRPC server, as host:port
    data_port: int  # on the same host; 0 if it takes data by gRPC alone
    incarnation: str

    @property
    def host(self) -> str:
        return self.address.rpartition(":")[0].strip("[]")


class Liveness(Protocol):
    """Tells when a peer has frozen or become unreachable. The server layer supplies it."""

    def watch(self, peer: Card, on_silence: Callable[[str], None]) -> Callable[[], None]:
        """Starts to watch a peer without blocking, and returns the function that stops watching.

        `on_silence(reason)` is called at most once, from any thread, when the peer's server has gone or has
        not answered for the heartbeat timeout. A peer that is slow or holds the GIL still answers.
        """


class ControlPlane(Liveness, Protocol):
    """What the server layer does for links through peers' gRPC ports."""

    def tunnel(self, peer: Card) -> "Link":
        """Does not block. If the peer cannot be reached, the link ends and its `failure` says why."""


class Link(socket.socket):
    """One end of an ordered, reliable stream of bytes. Each transport is a subclass.

    A link is a socket because its users poll it, and because the native module reads and writes its descriptor
    without the GIL. A transport that is not a socket by nature gives out one end of a socket pair, as the tunnel does.
    """

    transport: ClassVar[str]  # its name in metrics, in errors and in `Group.transports`
    setting: ClassVar[str]  # the value of EAGERMESH_TRANSPORT that asks for it
    is_available: ClassVar[bool] = True  # on this platform
    # The peer is on this host and can be sent descriptors. A group uses such a link only to set up shared memory.
    is_local: ClassVar[bool] = False
    is_confidential: ClassVar[bool] = False  # it needs no TLS around it, since it has its own or stays on this host
    tells_of_death: ClassVar[bool] = True  # if it ends with no error, its peer has closed it, and is not merely silent

    failure: Exception | None = None  # why it ended, if the transport knows more than that it closed
    session: "Session | None" = None  # if it is encrypted, whatever moves its bytes must go through this

    @classmethod
    def listening_socket(cls, host: str, port: int, incarnation: str) -> AbstractContextManager[socket.socket] | None:
        """A listening socket, or a context manager that gives one and cleans up after it.

        None means that this transport's links reach the listener through `Listener.adopt`.
        """
        return None

    @classmethod
    def open(cls, peer: Card, seconds: float, control: ControlPlane | None) -> "Link":
        """Connects to the peer, or raises an OSError so that the next transport is tried."""
        raise NotImplementedError

    @classmethod
    def from_socket(cls, sock: socket.socket) -> Self:
        """Takes over the descriptor of a connected socket."""
        link = cls(fileno=sock.detach())
        forking.close_in_child(link)
        return link

    @classmethod
    def describe_failure(cls, peer: Card, error: OSError) -> str:
        """Why the peer could not be reached in this way, for the user."""
        return str(error)

    def peer_pid(self) -> int | None:
        """The process at the other end, if it is on this host and visible from this process."""
        return None

    def hang_up(self) -> None:
        """Wakes every thread that is blocked on the link. Its owner must still close it."""
        with contextlib.suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)
