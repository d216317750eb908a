"""What someone who reads the network between hosts finds. With --plaintext, each search must succeed."""

import contextlib
import json
import logging
import os
import secrets

import numpy as np
import pytest

import eagermesh as em
from eagermesh.core.telemetry import metrics
from tests.support.capture import captured
from tests.support.certificates import Authority
from tests.support.commands import EAGERMESH, finished, running
from tests.support.hosts import GRPC_PORT, separate_hosts

pytestmark = pytest.mark.slow

TOKEN = secrets.token_hex(32)
DATA_PORT = 7001
TENSOR_BYTES = 1 << 18
SETTINGS = {"EAGERMESH_TOKEN": TOKEN, "EAGERMESH_DATA_PORT": str(DATA_PORT)}


def tensor_of(marker):
    return np.frombuffer(marker * (TENSOR_BYTES // len(marker)), np.uint8)


def check(traffic, words, is_plain, tensors):
    assert [word for word in words if word in traffic] == (words if is_plain else [])
    assert TOKEN.encode() not in traffic
    assert traffic.bytes_at(DATA_PORT) > tensors * TENSOR_BYTES
    assert traffic.bytes_at(GRPC_PORT) < TENSOR_BYTES


def work_together(profile):
    logging.basicConfig(level=logging.DEBUG)
    sent, gathered, uploaded = map(tensor_of, (b"sent-to-a-peer..", b"gathered-by-all.", b"put-on-a-worker."))
    with em.init() as world, em.profile(profile):
        peer = 1 - world.rank
        world.send(sent, peer)
        assert world.recv(peer).tobytes() == sent.tobytes()
        assert np.asarray(world.all_gather(gathered)).tobytes() == 2 * gathered.tobytes()
        remote = em.asarray(uploaded, device=f"/job:worker/task:{peer}")
        assert em.bitwise_or(remote, remote).numpy().tobytes() == uploaded.tobytes()
        world.store.set(f"a-stored-key/{world.rank}", "a-stored-value")
        assert world.store.get(f"a-stored-key/{peer}") == "a-stored-value"
        world.barrier()
        return world.transports[peer]


@pytest.mark.parametrize("setting", ["default", "files", "plaintext"])
def test_every_task_runs_the_script(tmp_path, setting):
    is_plain, authority = setting == "plaintext", Authority(tmp_path)
    with separate_hosts(2) as hosts:

        def env(rank):
            files = authority.issue(hosts.ips[rank], mutual=True) if setting == "files" else {}
            return SETTINGS | files | {"EAGERMESH_PLAINTEXT": "1" * is_plain}

        with captured(hosts, 0) as traffic, hosts.start(work_together, [0, 1], tmp_path / "trace", env=env) as tasks:
            assert tasks.results() == ["tcp" if is_plain else "tls"] * 2
            assert TOKEN not in tasks.output(0) + tasks.output(1)
    words = [b"sent-to-a-peer", b"gathered-by-all", b"put-on-a-worker", b"bitwise_or", b"a-stored-key"]
    check(traffic, [*words, b"a-stored-value", b"/job:worker", b"test_wire.py"], is_plain, tensors=8)


def drive_workers(cluster, profile):
    uploaded = tensor_of(b"put-on-a-worker.")
    with em.connect(cluster) as context, em.profile(profile):
        first, second = context.workers
        # The host that is recorded sees the first pattern in a mirror alone, and the second in a fetch alone.
        source = em.bitwise_invert(em.asarray(~tensor_of(b"only-in-a-mirror"), device=second))
        with em.device(first):
            inverse = em.bitwise_invert(source)
            fetched = em.bitwise_xor(inverse, ~tensor_of(b"only-in-a-mirror") ^ tensor_of(b"fetched-by-user."))
        assert fetched.numpy().tobytes() == tensor_of(b"fetched-by-user.").tobytes()
        assert em.asarray(uploaded, device=first).numpy().tobytes() == uploaded.tobytes()


@contextlib.contextmanager
def workers(hosts, folder, places, *flags, env=SETTINGS):
    cluster = folder / "cluster.json"
    cluster.write_text(json.dumps({"worker": [hosts.meeting_point(host) for host in places]}))
    with contextlib.ExitStack() as started:
        processes = []
        for task, host in enumerate(places):
            command = [*EAGERMESH, "worker", "--cluster", cluster, "--job", "worker", "--task", task, *flags]
            processes.append(started.enter_context(running(*hosts.prefix(host), *command, env=os.environ | env)))
        for process in processes:
            assert b"is listening" in process.stdout.readline(), process.stderr.read()
        yield cluster
        for process in processes:
            process.terminate()
            assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 0)


def status(hosts, host, target, *flags, token=TOKEN):
    command = [*hosts.prefix(host), *EAGERMESH, "status", target, "--timeout", 30, *flags]
    result = finished(*command, env=os.environ | {"EAGERMESH_TOKEN": token}, text=True)
    assert not result.stderr
    return result.returncode, " ".join(result.stdout.split())


@pytest.mark.parametrize("is_plain", [False, True], ids=["default", "plaintext"])
def test_one_client_drives_workers(tmp_path, is_plain):
    flags, env = ["--plaintext"] * is_plain, SETTINGS | {"EAGERMESH_PLAINTEXT": "1" * is_plain}
    with (
        separate_hosts(3) as hosts,
        captured(hosts, 1) as traffic,
        workers(hosts, tmp_path, [1, 2], *flags) as cluster,
        hosts.start(drive_workers, [0], cluster, tmp_path / "trace", env=lambda rank: env) as client,
    ):
        assert client.results() == [None]
        assert status(hosts, 0, cluster, *flags)[0] == 0
        code, report = status(hosts, 0, cluster, *["--plaintext"] * (not is_plain))
        assert code == 3 and "--plaintext" in report
    words = [b"put-on-a-worker", b"only-in-a-mirror", b"fetched-by-user", b"bitwise_xor", b"/job:worker"]
    check(traffic, words, is_plain, tensors=5)


def save_and_restore_shards(cluster, folder):
    values = np.arange(4e5).reshape(400, 1000)
    with em.connect(cluster) as context:
        x = em.asarray(values, device=em.ShardedDevice(context.workers))
        np.testing.assert_allclose((x @ x.T).numpy(), values @ values.T)
        em.checkpoint.save(folder, x, step=1)
        restored = em.Variable(x * 0)
        em.checkpoint.restore(folder, into=restored)
        np.testing.assert_array_equal(restored.numpy(), values)
        return metrics.received["tls", "fetches"] >= values.nbytes


def test_shards_and_checkpoints_are_encrypted_over_ipv6(tmp_path):
    with separate_hosts(3) as hosts:
        for host in range(3):
            hosts.run(host, "ip", f"address add fd77::{host + 1}/64 dev eth0 nodad")
        hosts.meeting_point = lambda host: f"[fd77::{host + 1}]:{GRPC_PORT}"
        with (
            workers(hosts, tmp_path, [1, 2], "--checkpoint-root", tmp_path) as cluster,
            hosts.start(save_and_restore_shards, [0], cluster, tmp_path / "run", env=lambda rank: SETTINGS) as client,
        ):
            assert client.results() == [True]


def test_a_probe_asks_one_task_whatever_the_others_do(tmp_path):
    path = tmp_path / "cluster.json"
    with separate_hosts(2) as hosts:
        path.write_text(json.dumps({"worker": [hosts.meeting_point(0), hosts.meeting_point(1)]}))
        command = [*hosts.prefix(0), *EAGERMESH, "worker", "--cluster", path, "--job", "worker", "--task", 0]
        with running(*command, env=os.environ | SETTINGS) as worker:
            assert worker.stdout.readline()
            assert [status(hosts, 1, hosts.meeting_point(0), *flags)[0] for flags in ([], ["--only"])] == [3, 0]
    assert b"give its HOST:PORT" in finished(*EAGERMESH, "status", "--only", path).stderr


def use_by_loopback():
    with em.connect({"worker": [f"127.0.0.1:{GRPC_PORT}"]}) as context:
        mesh = em.ShardedDevice(context.workers)
        return em.map_shards(np.negative, em.asarray(np.arange(3), device=mesh)).numpy().tolist()


def test_a_worker_that_binds_every_address_encrypts_on_loopback_too_and_may_take_code(tmp_path):
    with (
        separate_hosts(1) as hosts,
        workers(hosts, tmp_path, [0], "--allow-code", env=SETTINGS | {"EAGERMESH_BIND": "0.0.0.0"}),
    ):
        for transport in ("auto", "tcp", "grpc"):
            env = SETTINGS | {"EAGERMESH_TRANSPORT": transport}
            with hosts.start(use_by_loopback, [0], env=lambda rank, env=env: env) as client:
                assert client.results() == [[0, -1, -2]]
                assert client.output(0) == ""
        address = f"127.0.0.1:{GRPC_PORT}"
        assert status(hosts, 0, address, "--only")[0] == 0
        assert "different token" in status(hosts, 0, address, token="another")[1]
        assert "encrypts, and this process has --plaintext" in status(hosts, 0, address, "--plaintext")[1]


def join_by_store(through_pytorch):
    from eagermesh.client.joining.join import memberships

    with contextlib.ExitStack() as joined:
        if through_pytorch:
            import torch.distributed as dist

            import eagermesh.torch  # noqa: F401

            dist.init_process_group("eagermesh")
            joined.callback(dist.destroy_process_group)
            dist.barrier()
        else:
            joined.enter_context(em.init()).barrier()
        (membership,) = memberships.values()
        return membership.token, list(membership.group.transports.values())


@pytest.mark.interop
@pytest.mark.parametrize("through_pytorch", [False, True], ids=["init", "backend"])
def test_hosts_that_share_no_secret_put_none_in_pytorchs_store(tmp_path, through_pytorch):
    with separate_hosts(2) as hosts:

        def env(rank):
            ours = dict.fromkeys(["EAGERMESH_RANK", "EAGERMESH_SIZE", "EAGERMESH_RENDEZVOUS", "EAGERMESH_TOKEN"], "")
            store = {"MASTER_ADDR": hosts.ips[0], "MASTER_PORT": str(GRPC_PORT), "WORLD_SIZE": "2", "RANK": str(rank)}
            return ours | store | {"XDG_CONFIG_HOME": str(tmp_path / str(rank))}

        with captured(hosts, 0) as traffic, hosts.start(join_by_store, [0, 1], through_pytorch, env=env) as tasks:
            (token, transports), other = tasks.results()
    assert (token, ["tls"]) == (token, transports) == other
    assert b"notice/roll" in traffic and b'"token": [' in traffic  # the store's own traffic is plain
    assert token.encode() not in traffic
