"""Real processes on hosts that share nothing but a network."""

import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import eagermesh as em
from tests.support.exercises import every_collective, exercise, reduce_until_lost
from tests.support.hosts import GRPC_PORT, bytes_sent, separate_hosts
from tests.support.reference import assert_same_bits

pytestmark = pytest.mark.slow

TWO_BY_TWO = [0, 0, 1, 1]


@pytest.fixture
def hosts():
    with separate_hosts(3) as hosts:
        yield hosts


def transports(placement, rank, across="tls"):
    return {peer: "shm" if host == placement[rank] else across for peer, host in enumerate(placement) if peer != rank}


def at_fixed_ports(hosts, placement):
    addresses = [f"{hosts.ips[host]}:{GRPC_PORT + rank}" for rank, host in enumerate(placement)]
    unset = dict.fromkeys(["EAGERMESH_RANK", "EAGERMESH_SIZE", "EAGERMESH_RENDEZVOUS"], "")
    cluster = {"worker": addresses}
    return lambda rank: (
        unset | {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})}
    )


def make_every_call():
    with em.init() as world:
        for length, dtype in [(7, "f2"), (20_011, "f8"), (1_300_003, "f4")]:
            every_collective(world, length, dtype)
        return world.transports, world.local_rank, world.local_size


@pytest.mark.parametrize("placement", [TWO_BY_TWO, [0, 0, 0, 1, 2, 2], [0, 1, 0, 2, 1]], ids=str)
def test_every_collective_is_exact(hosts, placement):
    with hosts.start(make_every_call, placement) as tasks:
        for rank, result in enumerate(tasks.results()):
            host = placement[rank]
            assert result == (transports(placement, rank), placement[:rank].count(host), placement.count(host))
            assert "uses tcp" not in tasks.output(rank)


def measure_traffic():
    with em.init() as world:
        x = np.arange(4 << 20, dtype="f8") + world.rank
        before = bytes_sent()
        world.barrier()
        world.all_reduce(x, out=x)
        world.barrier()
        assert_same_bits(x, np.arange(x.size, dtype="f8") * world.size + sum(range(world.size)))
        return (bytes_sent() - before) / x.nbytes


@pytest.mark.parametrize("ranks_per_host", [2, 4])
def test_a_large_all_reduce_leaves_each_host_once(hosts, ranks_per_host):
    with hosts.start(measure_traffic, [0] * ranks_per_host + [1] * ranks_per_host) as tasks:
        assert tasks.results() == pytest.approx([1] * 2 * ranks_per_host, rel=0.15)


@pytest.mark.parametrize("victim", [0, 3])
def test_a_killed_rank_is_named_on_every_host(hosts, victim):
    with hosts.start(reduce_until_lost, TWO_BY_TWO) as tasks:
        tasks.wait_for_output(victim, "reducing")
        os.kill(tasks.pids[victim], signal.SIGKILL)
        struck = time.monotonic()
        for rank in {0, 1, 2, 3} - {victim}:
            ranks, _, noticed = tasks.result(rank)
            assert ranks == (victim,) and noticed - struck < 2


def test_one_open_port_for_each_task_is_enough(hosts):
    for host in (0, 1):
        hosts.open_only(host, f"{GRPC_PORT}-{GRPC_PORT + 3}")
    with hosts.start(make_every_call, TWO_BY_TWO, env=at_fixed_ports(hosts, TWO_BY_TWO)) as tasks:
        for rank, (used, _, _) in enumerate(tasks.results()):
            assert used == transports(TWO_BY_TWO, rank, "grpc")
            reports = [line for line in tasks.output(rank).splitlines() if "using grpc" in line]
            assert len(reports) == (2 if rank >= 2 else 0)
            assert all("data port" in line and "timed out" in line for line in reports)


def mirror_between_hosts():
    with em.init() as world:
        if world.rank == 0:
            x = np.random.default_rng(0).random(1 << 20)
            there = em.asarray(x, device="/job:worker/task:1")
            with em.device("/job:worker/task:2"):
                assert_same_bits((there * 2).numpy(), x * 2)
        return exercise(world)


def test_only_the_blocked_peer_is_reached_by_grpc_and_remote_ops_follow(hosts):
    hosts.open_only(1, GRPC_PORT + 1)
    with hosts.start(mirror_between_hosts, [0, 1, 2], env=at_fixed_ports(hosts, [0, 1, 2])) as tasks:
        assert tasks.results() == [{1: "tls", 2: "tls"}, {0: "tls", 2: "grpc"}, {0: "tls", 1: "grpc"}]
        assert [tasks.output(rank).count("using grpc") for rank in range(3)] == [1, 0, 1]


def join_and_exercise():
    with em.init() as world:
        return exercise(world)


def test_a_bridge_with_the_same_address_on_every_host_is_not_chosen(hosts):
    for host in (0, 1):
        hosts.run(host, "ip", "link add docker0 type bridge", "address add 10.78.0.1/24 dev docker0")
        hosts.run(host, "ip", "link set docker0 up")
    with hosts.start(join_and_exercise, [0, 1]) as tasks:
        assert tasks.results() == [{1: "tls"}, {0: "tls"}]


def count_internet_sockets():
    rows = [line.split() for table in Path("/proc/self/net").glob("tcp*") for line in table.read_text().splitlines()]
    held = {Path(os.path.realpath(link)).name for link in Path("/proc/self/fd").iterdir()}
    return len(held & {f"socket:[{row[9]}]" for row in rows})


def count_sockets_here_and_in_a_child():
    with em.init() as world:
        world.barrier()
        if not (child := os.fork()):
            os._exit(count_internet_sockets())
        return count_internet_sockets(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), world.barrier()


def test_a_forked_child_lets_go_of_a_wildcard_listener_and_its_tunnels(hosts):
    env = {"EAGERMESH_BIND": "0.0.0.0", "EAGERMESH_TRANSPORT": "grpc"}
    with hosts.start(count_sockets_here_and_in_a_child, [0, 1], env=lambda rank: env) as tasks:
        assert [(here > 0, in_child) for here, in_child, _ in tasks.results()] == [(True, 0)] * 2


def test_a_task_behind_address_translation_binds_one_address_and_advertises_another(hosts):
    public = "10.77.0.100"
    hosts.run(1, "ip", f"route add {public} via {hosts.ips[0]}")
    hosts.run(
        0,
        "nft",
        "add table ip nat",
        *(f"add chain ip nat {hook} {{ type nat hook {hook} priority -100; }}" for hook in ("prerouting", "output")),
        *(f"add rule ip nat {hook} ip daddr {public} dnat to {hosts.ips[0]}" for hook in ("prerouting", "output")),
    )

    def env(rank):
        behind = {"EAGERMESH_INTERFACE": public, "EAGERMESH_BIND": "0.0.0.0"} if rank == 0 else {}
        return {"EAGERMESH_RENDEZVOUS": f"{public}:{GRPC_PORT}", **behind}

    with hosts.start(join_and_exercise, [0, 1], env=env) as tasks:
        assert tasks.results() == [{1: "tls"}, {0: "tls"}]
