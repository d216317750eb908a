"""What the commands expose: their ports, their arguments and their logs."""

import contextlib
import os
import resource
import socket
import sys
from pathlib import Path

import numpy as np
import pytest

import eagermesh as em
from eagermesh.core.cluster.addresses import split_address
from eagermesh.core.cluster.encryption import Encryption
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.core.errors import AuthError, ConfigError
from eagermesh.links.connector import Connector
from tests.deploy.workers.test_serving import worker_command
from tests.support.certificates import Authority, as_flags, environment
from tests.support.commands import EAGERMESH, finished, running, write_script

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")]

TOKEN = "a-token-that-is-easy-to-spot"


def listening_at(pid):
    """The process's TCP listeners, as the kernel writes their hosts, and their ports."""
    owned = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            owned.add(os.readlink(descriptor))
    tables = [Path(f"/proc/{pid}/net/{name}").read_text().splitlines()[1:] for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables for line in table]
    found = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in owned]
    return {int(port, 16): host for host, port in found}


@pytest.mark.parametrize("with_tls", [False, True])
def test_a_worker_binds_only_its_address_and_checks_the_token_on_both_planes(tmp_path, with_tls):
    variables = Authority(tmp_path).issue(mutual=True) if with_tls else {}
    command = worker_command(tmp_path, "127.0.0.1:0", *(as_flags(variables) if with_tls else ()), token=TOKEN)
    with running(*command, text=True) as worker, environment(variables):
        printed = worker.stdout.readline()
        cluster = {"worker": [address := printed.split()[-1]]}
        listeners = listening_at(worker.pid)
        assert len(listeners) == 2
        assert set(listeners.values()) <= {"0100007F", "0000000000000000FFFF00000100007F"}
        with em.connect(cluster, token=TOKEN) as context:
            assert (em.asarray(np.arange(3), device="/job:worker/task:0") + 2).numpy().tolist() == [2, 3, 4]
            card = context._devices.workers["/job:worker/replica:0/task:0"].lease.member.card
        for token in (None, "wrong"):
            with pytest.raises(AuthError):
                em.connect(cluster, token=token)
            for transport in ["shm", "tcp"]:
                with pytest.raises(AuthError):
                    Connector(token, transport, None, Encryption.configured(token)).connect(card, "any", Deadline(10))
        if with_tls:
            anonymous = environment({"EAGERMESH_TLS_CERT": "", "EAGERMESH_TLS_KEY": ""})
            with anonymous, pytest.raises(ConfigError, match=f"{address} requires a client certificate"):
                em.connect(cluster, token=TOKEN)
        worker.terminate()
        assert TOKEN not in printed + "".join(worker.communicate())


def test_a_worker_with_nowhere_to_keep_a_token_says_what_to_set(tmp_path):
    result = finished(*worker_command(tmp_path, "127.0.0.1:0"), env=os.environ | {"XDG_CONFIG_HOME": os.devnull})
    assert result.returncode == 1
    assert b"set EAGERMESH_TOKEN" in result.stderr


def test_connections_past_the_limit_are_refused_and_a_client_is_still_served(tmp_path):
    def few_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))

    command = worker_command(tmp_path, "127.0.0.1:0", token=TOKEN)
    with running(*command, text=True, preexec_fn=few_descriptors) as worker, contextlib.ExitStack() as held:
        address = worker.stdout.readline().split()[-1]
        held.enter_context(em.connect({"worker": [address]}, token=TOKEN))
        greeted = 0
        for _ in range(220):
            with contextlib.suppress(ConnectionResetError):
                greeted += len(held.enter_context(socket.create_connection(split_address(address), 20)).recv(1))
        assert 140 <= greeted <= 150
        assert (em.asarray(np.arange(3), device="/job:worker/task:0") + 2).numpy().tolist() == [2, 3, 4]


def test_the_launcher_takes_tls_flags_and_keeps_its_token_out_of_arguments_and_logs(tmp_path):
    script = write_script(
        tmp_path,
        """
        import logging, os, pathlib, sys
        import eagermesh as em

        logging.basicConfig(level=logging.DEBUG)
        with em.init() as world:
            pid, arguments = os.getpid(), ""
            while pid != int(sys.argv[2]):
                arguments += pathlib.Path(f"/proc/{pid}/cmdline").read_text()
                pid = int(pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
            print(arguments.split("\\0"), "total", world.all_reduce(world.rank + 3), os.environ["EAGERMESH_TLS_MUTUAL"])
            pathlib.Path(sys.argv[1], f"token{world.rank}").write_text(os.environ["EAGERMESH_TOKEN"])
        """,
    )
    flags = as_flags(Authority(tmp_path).issue(mutual=True))
    result = finished(*EAGERMESH, "run", "-n", 2, *flags, script, tmp_path, os.getpid(), text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("total 7 1") == result.stdout.count("'--tls-mutual'") == 2
    token = (tmp_path / "token0").read_text()
    assert len(token) >= 32
    assert token not in result.stdout + result.stderr


@pytest.mark.parametrize("command", [["run", "-n", 1, "x.py"], ["up", "-n", 1, "--cluster-file", "x"], ["bench"]])
def test_a_missing_file_is_one_line(tmp_path, command):
    path = tmp_path / "[/red] none.pem"
    result = finished(*EAGERMESH, command[0], "--tls-ca", path, *command[1:], text=True, cwd=tmp_path)
    assert result.stderr == f"eagermesh: cannot read EAGERMESH_TLS_CA {path}: No such file or directory\n"


def test_up_and_status_take_the_flags(tmp_path):
    variables, path = Authority(tmp_path).issue(mutual=True), tmp_path / "cluster.json"
    with running(*EAGERMESH, "up", "-n", 2, "--cluster-file", path, *as_flags(variables), text=True) as up:
        assert all(up.stdout.readline() for _ in range(3))
        with environment(variables), em.connect(path):
            x = em.asarray(np.arange(100_000), device="/job:worker/task:0")
            with em.device("/job:worker/task:1"):
                np.testing.assert_array_equal((x * 3).numpy(), np.arange(100_000) * 3)
        assert finished(*EAGERMESH, "status", path, "--timeout", 30, *as_flags(variables)).returncode == 0
        without = finished(*EAGERMESH, "status", path, "--timeout", 30, text=True)
        assert without.returncode
        assert "uses TLS" in " ".join((without.stdout + without.stderr).split())
