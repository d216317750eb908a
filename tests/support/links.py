"""Both ends of one link, in the test's process."""

import contextlib
import queue

from eagermesh.core.cluster.encryption import Encryption, token_credentials
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.links.connector import Connector
from eagermesh.links.link import Card
from eagermesh.links.listener import Listener

TOKEN = "a token for links"


class Served:
    """A listener on loopback, which hands over the links that it admits."""

    def __init__(self, tls):
        self.listener = Listener("127.0.0.1", TOKEN, 0, tls)
        self.admitted = queue.SimpleQueue()
        self.listener.serve("test", lambda link, note: self.admitted.put(type(link).from_socket(link)))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.listener.close()

    @contextlib.contextmanager
    def link(self, encryption, port=None, host="127.0.0.1", token=TOKEN):
        card = Card(f"{host}:0", port or self.listener.port, self.listener.incarnation)
        with (
            Connector(token, "tcp", None, encryption).connect(card, "test", Deadline(20)) as dialled,
            self.admitted.get(timeout=20) as accepted,
        ):
            yield dialled, accepted


@contextlib.contextmanager
def encrypted_pair():
    with Served(token_credentials(TOKEN)) as served, served.link(Encryption(TOKEN)) as ends:
        yield ends
