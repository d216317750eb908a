import contextlib
import dataclasses
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import grpc
import numpy as np
import pytest
import trustme

import eagermesh as em
from eagermesh.core.cluster.encryption import Encryption
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.errors import ConfigError
from eagermesh.core.telemetry import metrics
from eagermesh.links.connector import Connector
from eagermesh.native.loader import IS_NATIVE
from eagermesh.server.rpc import channels
from eagermesh.server.rpc.tunnels import Tunnels
from tests.server.test_server import is_serving, server_at
from tests.support.certificates import Authority, environment
from tests.support.processes import free_addresses, run_tasks
from tests.support.servers import server_ranks

TOKEN = "a token"


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@contextlib.contextmanager
def serving(variables, address="127.0.0.1:0"):
    with contextlib.ExitStack() as running:
        with environment(variables):
            server = running.enter_context(server_at(address, token=TOKEN))
        yield server


def reaches(address, variables):
    with environment(variables), channels.open_channel(address, TOKEN, Deadline(600)) as channel:
        return is_serving(channel)


@pytest.mark.parametrize(("name", "host"), [("127.0.0.1",) * 2, ("localhost",) * 2, ("::1", "[::1]")])
def test_a_certificate_may_name_a_host_or_an_ip(authority, name, host):
    with serving(authority.issue(name), f"{host}:0") as server:
        assert reaches(server.address, authority.trusting)


def test_a_chain_with_its_key_in_one_file_serves_both_ends_of_mutual_tls(authority):
    leaf = authority.ca.create_child_ca().issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
    both = authority.file(b"\xef\xbb\xbf" + leaf.private_key_and_cert_chain_pem.bytes().replace(b"\n", b"\r\n"))
    variables = authority.trusting | {"EAGERMESH_TLS_CERT": both, "EAGERMESH_TLS_MUTUAL": "true"}
    with serving(variables) as server:
        assert reaches(server.address, variables)


def test_the_trusted_authority_need_not_be_a_root(authority):
    authority.ca = authority.ca.create_child_ca()
    authority.trusting = {"EAGERMESH_TLS_CA": authority.file(authority.ca.cert_pem.bytes())}
    variables = authority.issue(mutual=True) | {"EAGERMESH_TRANSPORT": "tcp"}
    with serving(variables) as server:
        with environment(variables), em.connect({"worker": [server.address]}, token=TOKEN) as context:
            assert em.asarray([1, 2], device=context.workers[0]).numpy().tolist() == [1, 2]
        with pytest.raises(ConfigError, match="requires a client certificate"):
            reaches(server.address, authority.trusting)


def test_a_common_name_is_refused_as_the_server_starts_and_not_by_its_first_link(authority):
    variables = authority.issue("127.0.0.1", common_name="localhost")
    with pytest.raises(ConfigError, match="add localhost to its subject alt"), serving(variables, "localhost:0"):
        pass


def test_each_disagreement_is_named_without_waiting_and_the_server_carries_on(authority):
    ours, other = authority.issue(mutual=True), Authority(authority.folder)
    with serving(ours) as server, serving({}) as plain:
        for address, variables, cause in [
            (server.address, {}, "uses TLS with certificate files, and this process does not"),
            (plain.address, ours, f"uses TLS, and the task at {plain.address} does not"),
            (server.address, ours | other.trusting, "unable to get local issuer"),
            (server.address.replace("127.0.0.1", "localhost"), ours, "Hostname mismatch"),
            (server.address, authority.trusting, "requires a client certificate"),
            (server.address, other.issue() | authority.trusting, "refused this process's certificate"),
        ]:
            with pytest.raises(ConfigError, match=cause):
                reaches(address, variables)
        assert reaches(server.address, ours)


def test_a_peer_whose_certificate_has_expired_is_refused(authority):
    leaf = authority.ca.issue_cert("127.0.0.1", not_after=datetime(2001, 1, 1, tzinfo=UTC))
    pair = (leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes())
    with ThreadPoolExecutor(1) as pool:
        mock = grpc.server(pool)
        port = mock.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
        mock.start()
        try:
            with pytest.raises(ConfigError, match="certificate has expired"):
                reaches(f"127.0.0.1:{port}", authority.trusting)
        finally:
            mock.stop(None).wait()


def test_a_server_does_not_start_without_a_certificate_for_its_address(authority):
    for variables, cause in [(authority.trusting, "needs a certificate"), (authority.issue("::1"), "does not name")]:
        with pytest.raises(ConfigError, match=cause), serving(variables):
            pass


def test_a_health_probe_needs_tls_but_no_token(authority):
    credentials = grpc.ssl_channel_credentials(authority.ca.cert_pem.bytes())
    with serving(authority.issue()) as server:
        with grpc.secure_channel(server.address, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
            assert is_serving(channel)
        with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError):
            is_serving(channel)


def test_a_blocked_data_port_falls_back_to_the_tunnel(authority):
    variables = authority.issue()
    with serving(variables) as server, environment(variables), Tunnels(TOKEN) as tunnels, socket.socket() as blocked:
        blocked.bind(("127.0.0.1", 0))
        connector = Connector(TOKEN, "auto", tunnels, Encryption.configured(TOKEN)).over_the_network()
        server.listener.serve("test", lambda sock, note: sock.sendall(b"!"))
        for port, transport in [(server.card.data_port, "tls"), (blocked.getsockname()[1], "grpc")]:
            with connector.connect(dataclasses.replace(server.card, data_port=port), "test", Deadline(10)) as sock:
                assert (sock.transport, sock.recv(1)) == (transport, b"!")


@pytest.mark.skipif(not IS_NATIVE, reason="needs shared memory")
def test_pairs_on_one_host_keep_shared_memory_and_others_are_encrypted(authority):
    with environment(authority.issue(mutual=True)), server_ranks(3, ["auto", "auto", "tcp"]) as ranks:
        outcomes = ranks.each(lambda world: (world.transports, world.all_reduce(np.array([3**world.rank])).item()))
    assert outcomes == [({1: "shm", 2: "tls"}, 13), ({0: "shm", 2: "tls"}, 13), ({0: "tls", 1: "tls"}, 13)]


def test_ops_mirrors_and_fetches_cross_encrypted_links(authority):
    values = np.arange(300_000.0)
    with (
        environment(authority.issue(mutual=True) | {"EAGERMESH_TRANSPORT": "tcp"}),
        em.LocalCluster(2) as cluster,
        em.connect(cluster) as context,
    ):
        before = metrics.received["tls", "fetches"]
        first, second = context.workers
        x = em.asarray(values, device=first)
        assert [float(x[i] * 2) for i in range(50)] == list(range(0, 100, 2))
        np.testing.assert_array_equal((em.asarray(x, device=second) + 1).numpy(), values + 1)
        assert metrics.received["tls", "fetches"] - before >= values.nbytes


def refusal_of_init(addresses):
    with pytest.raises(ConfigError) as caught:
        em.init(em.ServerDef({"worker": addresses}, "worker", int(os.environ["EAGERMESH_RANK"])))
    return str(caught.value)


@pytest.mark.slow
def test_tls_on_one_task_only_ends_init_on_both(authority):
    variables, addresses = authority.issue(), free_addresses(2)
    with_tls, without = run_tasks(refusal_of_init, 2, addresses, env=lambda rank: {} if rank else variables)
    assert f"the task at {addresses[1]} does not" in with_tls
    assert f"the task at {addresses[0]} uses TLS" in without
