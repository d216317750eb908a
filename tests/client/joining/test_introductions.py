"""Joining through a store, with tasks as threads."""

import base64
import contextlib
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives.serialization import load_der_public_key

from eagermesh.client.joining import introductions
from eagermesh.client.joining.exchanges import StoreExchange
from eagermesh.client.joining.join import join_through
from eagermesh.core.cluster.tokens import user_token
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.errors import ConfigError, DeadlineError, PeerLostError
from eagermesh.server.observe.records import notice_posted, private_folder, read_notice


class Store(dict):
    def __init__(self):
        self.ever_set = []

    def set(self, key, value):
        self.ever_set.append(f"{key} {value}")
        self[key] = value.encode()

    def check(self, keys):
        return all(key in self for key in keys)


@pytest.fixture(autouse=True)
def own_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def separate_machines(monkeypatch):
    monkeypatch.setattr(introductions, "_network", map(str, range(100)).__next__)
    monkeypatch.setenv("EAGERMESH_INTERFACE", "127.0.0.2")


def together(function, size):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(function, range(size)))


@contextlib.contextmanager
def job(store, size=2):
    members = together(lambda rank: join_through(store, rank, size, Deadline(30)), size)
    try:
        sums = together(lambda rank: members[rank].group.all_reduce(rank + 1), size)
        assert sums == [size * (size + 1) // 2] * size
        yield members
    finally:
        together(lambda rank: members[rank].close(), size)


def test_one_machine_stays_on_loopback_and_keeps_the_token_out_of_a_store_that_is_used_twice():
    store, tokens = Store(), []
    for _ in range(2):
        with job(store, 3) as members:
            assert all(member.server.address.startswith("127.0.0.1:") for member in members)
            tokens.append(members[0].token)
            assert tokens[-1] not in repr(store.ever_set)
            assert list(private_folder().iterdir()) == []
    assert tokens[0] != tokens[1]


@pytest.mark.parametrize("given", ["", "the user's own"])
def test_between_machines_no_token_shows_in_the_store(separate_machines, monkeypatch, given):
    monkeypatch.setenv("EAGERMESH_TOKEN", given)
    store = Store()
    with job(store) as members:
        assert members[1].server.address.startswith("127.0.0.2:")
        token = members[1].token.encode()
        for spelling in (token, token.hex().encode(), base64.b64encode(token)[:16]):
            assert spelling.decode() not in repr(store.ever_set)
        posted = json.loads(store["eagermesh/key/roll"])[1]["value"]
        assert posted is None if given else load_der_public_key(base64.b64decode(posted)).key_size >= 2048
        assert members[1].token == (given or members[0].token)


def test_the_tasks_of_one_agent_take_no_token_from_a_store_that_says_they_are_apart(separate_machines, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    store = Store()
    with job(store) as members:
        assert json.loads(store["eagermesh/notice/roll"])[0]["value"]["token"] is None
        assert members[0].token == members[1].token == user_token()


def test_machines_with_no_route_between_them_are_told_what_to_set(separate_machines, monkeypatch):
    monkeypatch.delenv("EAGERMESH_INTERFACE")
    monkeypatch.setattr("socket.gethostname", lambda: "localhost")
    store = Store()

    def join(rank):
        with pytest.raises(ConfigError, match="set EAGERMESH_INTERFACE"):
            join_through(store, rank, 2, Deadline(30))

    together(join, 2)


@pytest.mark.parametrize(("lost", "apart"), [(0, False), (1, False), (0, True)])
def test_a_restarted_task_rejoins(lost, apart, request):
    if apart:
        request.getfixturevalue("separate_machines")
    store = Store()
    with job(store) as members:
        members[lost].close()

        def come_back(rank):
            if rank == lost:
                members[rank] = join_through(store, rank, 2, Deadline(30))
            group = members[rank].group if rank == lost else members[rank].group.rejoin(timeout=30)
            return group.generation, group.all_gather(10 + rank).tolist()

        assert together(come_back, 2) == [(1, [10, 11])] * 2


@pytest.mark.parametrize(("rank", "missing"), [(0, "rank 1, rank 2"), (2, "rank 0")])
def test_what_an_earlier_attempt_left_in_the_store_is_not_believed(rank, missing):
    store = Store()
    assert together(lambda rank: StoreExchange(store, rank, 3).gather("t", -rank, Deadline(30)), 3) == [[0, -1, -2]] * 3
    with pytest.raises(DeadlineError, match=f"for {missing} to come"):
        StoreExchange(store, rank, 3).gather("t", "again", Deadline(0.02))


def test_sizes_must_agree():
    store = Store()

    def gather(rank):
        with pytest.raises(ConfigError, match="the same WORLD_SIZE"):
            StoreExchange(store, rank, 2 + rank).gather("t", None, Deadline(30))

    together(gather, 2)


def test_a_broken_store_is_explained():
    class Broken(Store):
        def set(self, key, value):
            raise RuntimeError("Broken pipe\nframe #0")

    with pytest.raises(PeerLostError, match=r"lost the store.*Broken pipe$"):
        join_through(Broken(), 0, 2, Deadline(30))


def test_the_notice_of_a_killed_task_is_ignored_and_then_removed():
    with notice_posted("job", {"address": "a:1"}):
        assert (read_notice("job"), read_notice("another job")) == ({"address": "a:1"}, None)
        (path,) = private_folder().iterdir()
        assert path.stat().st_mode & 0o777 == 0o600
        content = path.read_bytes()
    path.touch(0o600)
    path.write_bytes(content)
    assert read_notice("job") is None
    with notice_posted("another job", {"address": "b:2"}):
        assert not path.exists()
