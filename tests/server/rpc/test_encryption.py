"""Encryption with credentials that come from the token. Here 127.0.0.2 stands for an address beyond loopback."""

import contextlib
import datetime
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import grpc
import numpy as np
import pytest
from cryptography import x509

import eagermesh as em
from eagermesh.core.cluster import encryption, token_certificates
from eagermesh.core.cluster.addresses import is_loopback
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.server.rpc import channels, event_loop, tls_diagnosis
from tests.server.test_addressing import form_pair
from tests.server.test_server import is_serving, server_at
from tests.support.certificates import Authority, environment
from tests.support.commands import EAGERMESH, finished
from tests.support.processes import free_addresses

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")

AWAY = "127.0.0.2"
TOKEN, OTHER = "a token that is long enough", "another token of some length"
PLAINTEXT = {"EAGERMESH_PLAINTEXT": "1"}


@pytest.fixture(autouse=True)
def beyond_loopback(monkeypatch):
    for module in ("core.cluster.encryption", "server.server"):
        monkeypatch.setattr(f"eagermesh.{module}.is_loopback", lambda host: host != AWAY and is_loopback(host))


@contextlib.contextmanager
def serving(variables=(), host=AWAY, **options):
    with contextlib.ExitStack() as running:
        with environment(variables):
            server = running.enter_context(server_at(f"{host}:0", **({"token": TOKEN} | options)))
        yield server


def blocking(server, token):
    with channels.open_channel(server.address, token, Deadline(600)) as channel:
        assert is_serving(channel)


def on_the_loop(server, token):
    async def dial():
        async with channels.async_channel(server.address, token, 30):
            pass

    event_loop.run(server.loop, dial)


either_dial = pytest.mark.parametrize("dial", [blocking, on_the_loop])


def doubled(server, **options):
    with em.connect({"worker": [server.address]}, **options) as context:
        return (em.asarray(np.arange(3), device=context.workers[0]) * 2).numpy().tolist()


@either_dial
def test_one_process_may_hold_several_tokens_and_a_wrong_one_is_named(dial):
    with serving() as first, serving(token=OTHER) as second:
        for server, right, wrong in [(first, TOKEN, OTHER), (second, OTHER, TOKEN), (first, TOKEN, None)]:
            with pytest.raises(em.AuthError, match=f"{server.address} holds a different token; give"):
                dial(server, wrong)
            dial(server, right)


@either_dial
def test_each_mismatch_is_named_without_waiting(dial, tmp_path):
    files = Authority(tmp_path).issue(AWAY)
    with serving() as default, serving(PLAINTEXT) as plain, serving(files) as certified:
        for server, variables, cause in [
            (default, PLAINTEXT, "encrypts, and this process has --plaintext"),
            (certified, PLAINTEXT, "encrypts, and this process has --plaintext"),
            (plain, {}, "this process encrypts, and the task .* does not: it has --plaintext"),
            (plain, files, "does not; set .* leave out --plaintext"),
            (default, files, "does not, but encrypts with its token"),
            (certified, {}, "with certificate files, and this process does not"),
        ]:
            with environment(variables), pytest.raises(em.ConfigError, match=cause):
                dial(server, TOKEN)
        for server, variables in [(default, {}), (plain, PLAINTEXT), (certified, files)]:
            with environment(variables):
                dial(server, TOKEN)


@pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"])
def test_loopback_may_lead_to_a_task_that_encrypts(monkeypatch, transport):
    with serving() as server:
        monkeypatch.undo()
        monkeypatch.setenv("EAGERMESH_TRANSPORT", transport)
        assert doubled(server, token=TOKEN) == [0, 2, 4]
        with pytest.raises(em.AuthError, match="holds a different token"):
            doubled(server, token=OTHER)


def test_a_plain_task_on_loopback_that_was_slow_to_answer_is_not_blamed():
    settings = encryption.Encryption(TOKEN)
    with socket.create_server(("127.0.0.1", 0)) as starting, mock.patch.object(tls_diagnosis, "PROBE_SECS", 0.01):
        address = f"127.0.0.1:{starting.getsockname()[1]}"
        guess = tls_diagnosis.second_try(settings, None, "127.0.0.1", address)
    assert guess
    with serving(host="127.0.0.1") as server:
        assert tls_diagnosis.second_try(settings, guess, "127.0.0.1", server.address) is None


@pytest.mark.parametrize("hosts", [(AWAY, "127.0.0.1"), ("127.0.0.1", AWAY)])
def test_a_group_may_mix_loopback_with_other_addresses(monkeypatch, hosts):
    monkeypatch.setenv("EAGERMESH_TRANSPORT", "tcp")
    addresses = [free_addresses(1, host)[0] for host in hosts]
    (_, first), (_, second) = form_pair(addresses)
    assert first[1] == second[0] == ("tls" if hosts[0] == AWAY else "tcp")  # the higher rank dials


def test_a_task_with_no_token_encrypts_too_and_serves_only_a_client_that_was_given_none():
    with serving(token=None, insecure=True) as server:
        assert doubled(server) == [0, 2, 4]
        with pytest.raises(em.AuthError, match="without --insecure"):
            doubled(server, token=TOKEN)
        with environment(PLAINTEXT), pytest.raises(em.ConfigError, match="encrypts"):
            doubled(server)


def test_a_caller_without_the_token_cannot_finish_the_handshake():
    authority, options = encryption.token_credentials(TOKEN), [("grpc.enable_http_proxy", 0)]
    named = [*options, ("grpc.ssl_target_name_override", authority.name)]

    def presenting(tls):
        credentials = grpc.ssl_channel_credentials(authority.authorities, tls and tls.key, tls and tls.chain)
        return grpc.secure_channel(server.address, credentials, named)

    with serving() as server:
        strangers = [None, encryption.token_credentials(OTHER), encryption.token_credentials(None)]
        for channel in [grpc.insecure_channel(server.address, options), *map(presenting, strangers)]:
            with channel, pytest.raises(grpc.RpcError):
                is_serving(channel)
        with presenting(authority) as channel:
            assert is_serving(channel)


def test_the_certificates_suit_any_clock_and_each_process_has_a_key_of_its_own():
    (authority, chain, key), (again, _, other_key) = (token_certificates.issue(TOKEN, "name") for _ in range(2))
    assert key != other_key
    x509.load_pem_x509_certificate(chain).verify_directly_issued_by(x509.load_pem_x509_certificate(again))
    for certificate in x509.load_pem_x509_certificates(authority + chain):
        assert certificate.not_valid_before_utc < datetime.datetime.fromtimestamp(0, datetime.UTC)
        assert certificate.not_valid_after_utc.year == 9999


def test_credentials_are_derived_once_and_never_for_loopback(monkeypatch):
    issued, issue = [], token_certificates.issue
    monkeypatch.setattr(encryption, "_derived", {})
    monkeypatch.setattr(token_certificates, "issue", lambda token, name: (issued.append(token), issue(token, name))[1])
    monkeypatch.setenv("EAGERMESH_TRANSPORT", "tcp")
    with serving(host="127.0.0.1") as server:
        assert doubled(server, token=TOKEN) == [0, 2, 4]
    assert not issued
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(encryption.token_credentials, [TOKEN] * 4))) == 1
    assert issued == [TOKEN]


def test_a_short_token_draws_a_warning_only_where_strangers_can_test_it(caplog):
    with serving(), serving(host="127.0.0.1", token="tiny"):
        assert not caplog.messages
    with serving(token="tiny"):
        assert ["is short" in line and "tiny" not in line for line in caplog.messages] == [True]


def test_code_is_allowed_beyond_loopback_unless_the_traffic_is_plain():
    with serving(allow_code=True), serving(PLAINTEXT, host="127.0.0.1", allow_code=True):
        pass
    with pytest.raises(em.ConfigError, match="--allow-code with --plaintext"), serving(PLAINTEXT, allow_code=True):
        pass


def test_settings_that_contradict_each_other_are_refused(tmp_path):
    files = Authority(tmp_path).issue(AWAY)
    with pytest.raises(em.ConfigError, match="turns encryption off, but a TLS flag"), serving(files | PLAINTEXT):
        pass
    with pytest.raises(em.ConfigError, match="EAGERMESH_PLAINTEXT is 'no'"), serving({"EAGERMESH_PLAINTEXT": "no"}):
        pass
    result = finished(*EAGERMESH, "run", "-n", 1, "--plaintext", "--tls-mutual", "x.py", text=True)
    assert result.stderr.count("\n") == result.returncode == 1 and "turns encryption off" in result.stderr
