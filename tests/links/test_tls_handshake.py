"""Who may open an encrypted link, and what the others are told."""

import contextlib
import dataclasses
import socket
import ssl
import subprocess
import sys
from datetime import UTC, datetime

import pytest
import trustme

from eagermesh.core.cluster.encryption import Encryption, token_credentials
from eagermesh.core.cluster.tls import Tls
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.errors import AuthError, ConfigError, PeerLostError
from eagermesh.links import handshake, listener
from eagermesh.links.connector import Connector
from eagermesh.links.link import Card
from eagermesh.links.tls.endpoint import MAX_HANDSHAKE_BYTES
from eagermesh.links.wire import read_exactly
from tests.support.links import TOKEN, Served
from tests.support.relays import Relay

OURS, OTHER = trustme.CA(), trustme.CA()
EXPIRED = {"not_after": datetime(2001, 1, 1, tzinfo=UTC)}


def issued(issuer=OURS, name="127.0.0.1", mutual=True, **options):
    leaf = issuer.issue_cert(name, **options)
    chain = b"".join(pem.bytes() for pem in leaf.cert_chain_pems)
    return Tls(OURS.cert_pem.bytes(), chain, leaf.private_key_pem.bytes(), mutual)


def using(tls):
    return Encryption(TOKEN, tls)


ANONYMOUS = Tls(OURS.cert_pem.bytes(), None, None, False)
AGREEMENTS = {
    "the token": lambda: (token_credentials(TOKEN), Encryption(TOKEN), "127.0.0.1"),
    "an address": lambda: (issued(), using(issued()), "127.0.0.1"),
    "a name": lambda: (issued(name="localhost"), using(issued()), "localhost"),
    "a shared name": lambda: (issued(name="job"), using(dataclasses.replace(issued(), name="job")), "127.0.0.1"),
    "a wildcard": lambda: (issued(name="*.b.c"), using(dataclasses.replace(issued(), name="a.b.c")), "127.0.0.1"),
    "an intermediate": lambda: (issued(OURS.create_child_ca()), using(issued(OURS.create_child_ca())), "127.0.0.1"),
    "no client certificate": lambda: (issued(mutual=False), using(ANONYMOUS), "127.0.0.1"),
}
DISAGREEMENTS = {
    "encrypts its data with TLS, and this process does not": lambda: (issued(), Encryption(TOKEN, plaintext=True)),
    "this process encrypts its data with TLS, and the task at .* does not": lambda: (None, using(issued())),
    "unable to get local issuer": lambda: (issued(OTHER), using(issued())),
    "IP address mismatch": lambda: (issued(name="127.0.0.2"), using(issued())),
    "hostname mismatch": lambda: (issued(name="job"), using(dataclasses.replace(issued(), name="another"))),
    "refused: hostname mismatch": lambda: (issued(common_name="job"), using(dataclasses.replace(issued(), name="job"))),
    "no certificate can name": lambda: (issued(name="a.job"), using(dataclasses.replace(issued(), name=".job"))),
    "certificate has expired": lambda: (issued(**EXPIRED), using(issued())),
    "requires a client certificate": lambda: (issued(), using(ANONYMOUS)),
    "refused this process's certificate": lambda: (issued(), using(issued(OTHER))),
    "refused this process's certificate; .* in date": lambda: (issued(), using(issued(**EXPIRED))),
}


@pytest.mark.parametrize("case", AGREEMENTS)
def test_ends_that_agree_get_an_encrypted_link(case):
    tls, encryption, host = AGREEMENTS[case]()
    with Served(tls) as served, served.link(encryption, host=host) as (near, far):
        far.sendall(b"!")
        assert (near.recv(1), near.transport, far.transport, far.tells_of_death) == (b"!", "tls", "tls", True)


@pytest.mark.parametrize("cause", DISAGREEMENTS)
def test_a_disagreement_is_named_and_nothing_is_admitted(cause):
    tls, encryption = DISAGREEMENTS[cause]()
    with Served(tls) as served, pytest.raises(ConfigError, match=cause), served.link(encryption):
        pass
    assert served.admitted.empty()


@pytest.mark.parametrize("credentials", ["of the token", "from files"])
def test_another_token_is_named(credentials):
    files = issued() if credentials == "from files" else None
    with (
        Served(files or token_credentials(TOKEN)) as served,
        pytest.raises(AuthError, match="holds a different token"),
        served.link(Encryption("another", files), token="another"),
    ):
        pass


def test_a_dialler_that_must_encrypt_sends_a_plain_listener_nothing():
    with Served(None) as served, Relay(served.listener.port) as relay:
        relay.change = untouched = bytes
        with pytest.raises(ConfigError), served.link(using(issued()), relay.port):
            pass
    assert relay.change is untouched


def test_a_changed_handshake_opens_no_link():
    with Served(token_credentials(TOKEN)) as served, Relay(served.listener.port) as relay:
        relay.change = lambda hello: hello[:20] + bytes([hello[20] ^ 1]) + hello[21:]
        with pytest.raises(PeerLostError), served.link(Encryption(TOKEN), relay.port):
            pass
    assert served.admitted.empty()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Unix links")
def test_a_link_within_the_host_stays_plain():
    with Served(issued()) as served:
        card = Card("127.0.0.1:0", served.listener.port, served.listener.incarnation)
        with (
            Connector(TOKEN, "auto", None, using(issued())).connect(card, "test", Deadline(20)) as near,
            served.admitted.get(timeout=20) as far,
        ):
            assert (near.transport, near.session, far.session) == ("unix", None, None)


def stranger(served):
    sock = socket.create_connection(("127.0.0.1", served.listener.port), 20)
    assert read_exactly(sock, 16) == b"eagermesh-tls/1\n"
    return sock


def await_closing(sock):
    with contextlib.suppress(ConnectionError):
        while sock.recv(1 << 16):
            pass


def test_another_library_finds_tls_1_3_with_aes_128_and_nothing_older():
    context = ANONYMOUS.client_context()
    with Served(issued(mutual=False)) as served:
        with context.wrap_socket(stranger(served), server_hostname="127.0.0.1") as sock:
            assert sock.cipher()[:2] == ("TLS_AES_128_GCM_SHA256", "TLSv1.3")
            handshake.introduce(sock, TOKEN, served.listener.incarnation, "there", lambda: None)
            session = sock.session
        with context.wrap_socket(stranger(served), server_hostname="127.0.0.1", session=session) as sock:
            assert not sock.session_reused
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        with pytest.raises(ssl.SSLError, match="PROTOCOL_VERSION"):
            context.wrap_socket(stranger(served), server_hostname="127.0.0.1")


def test_a_trickle_does_not_extend_the_time_for_a_handshake(monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_SECS", 0.3)
    with Served(issued()) as served, stranger(served) as sock:
        sock.sendall(b"\x16\x03\x01\x3f\xff")
        sock.settimeout(0.02)
        for _ in range(1000):
            with contextlib.suppress(TimeoutError):
                try:
                    sock.sendall(b"\x01")
                    if not sock.recv(1):
                        break
                except ConnectionError:
                    break
        else:
            pytest.fail("the listener never closed the connection")


def test_a_handshake_that_never_ends_is_cut_by_its_length(monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_SECS", 3600)
    hello = b"\x01" + (MAX_HANDSHAKE_BYTES + 20_000).to_bytes(3) + bytes(MAX_HANDSHAKE_BYTES)
    pieces = [hello[at : at + 10_000] for at in range(0, len(hello), 10_000)]
    with Served(issued()) as served, stranger(served) as sock:
        with contextlib.suppress(ConnectionError):
            sock.sendall(b"".join(b"\x16\x03\x01" + len(piece).to_bytes(2) + piece for piece in pieces))
        await_closing(sock)


def test_strangers_that_stall_in_the_handshake_make_room_for_a_client(monkeypatch):
    monkeypatch.setattr(listener, "MAX_UNPROVEN", 3)
    monkeypatch.setattr(listener, "GRACE_SECS", 0.05)
    monkeypatch.setattr(handshake, "HANDSHAKE_SECS", 3600)
    with Served(issued()) as served, contextlib.ExitStack() as held:
        idle = [held.enter_context(stranger(served)) for _ in range(3)]
        with served.link(using(issued())):
            await_closing(idle[0])


def test_a_process_that_encrypts_nothing_does_not_load_openssl_for_it():
    program = (
        "import sys; from eagermesh.links import connector, lanes, listener; "
        "listener.Listener('127.0.0.1', 'token').close(); sys.exit('cryptography' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=60, check=False).returncode == 0
