"""Submits deploy/slurm.sbatch to a real Slurm, whose two nodes are network namespaces."""

import contextlib
import json
import os
import secrets
import sys
import time
from pathlib import Path

import pytest

from tests.support.commands import LIMIT_SECS, ROOT, finished, running, write_script
from tests.support.hosts import separate_hosts
from tests.support.processes import wait_until

pytestmark = [pytest.mark.interop, pytest.mark.timeout(300)]
SCRIPT = ROOT / "deploy/slurm.sbatch"
NODES = ["node-0", "node-1"]
POLL_SECS = 0.2

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node-0
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
NodeName=node-[0-1] CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""
TASK = """
    import json, os, pathlib, sys
    import numpy as np
    import eagermesh as em

    with em.init() as world:
        token = pathlib.Path(os.environ["EAGERMESH_TOKEN_FILE"])
        report = {
            "sum": world.all_reduce(np.arange(3) * 10 + world.rank).tolist(),
            "transports": sorted(world.transports.values()),
            "arguments": sys.argv[1:],
            "token": [token.stat().st_mode & 0o777, len(token.read_text().strip()), os.environ.get("EAGERMESH_TOKEN")],
        }
    pathlib.Path(f"{world.rank}.json").write_text(json.dumps(report))
"""


class Slurm:
    def __init__(self, folder, hosts):
        self._folder = folder
        self._hosts = hosts
        self._env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        self._env["SLURM_CONF"] = str(folder / "slurm.conf")

    def _on(self, host, *command):
        """Whatever the command starts ends with it, and it ends with the test."""
        namespaces = ["unshare", "--uts", "--pid", "--mount-proc", "--kill-child"]
        setup = 'mount --bind "$1" /etc/hosts; hostname "$2"; shift 2; exec "$@"'
        named = ["sh", "-ec", setup, "sh", self._folder / "hosts", NODES[host]]
        return [*self._hosts.prefix(host), "setpriv", "--pdeathsig=KILL", *namespaces, *named, *command]

    def start(self, host, *command):
        return running(*self._on(host, *command), env=self._env, stdout=None, stderr=None)

    def run(self, *command, home, **variables):
        env = self._env | {"HOME": str(home), **variables}
        return finished(*self._on(0, *command), env=env, cwd=home, text=True)

    def wait_for_output(self, *command):
        def output():
            time.sleep(POLL_SECS)
            return self.run(*command, home=self._folder).stdout

        return wait_until(output, 2 * LIMIT_SECS)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "munge.key-file").touch(0o600)
    (folder / "munge.key-file").write_bytes(secrets.token_bytes(32))
    munge_files = [f"--{name}={folder}/munge.{name}" for name in ("socket", "key-file", "pid-file", "seed-file")]
    with separate_hosts(len(NODES)) as hosts, contextlib.ExitStack() as daemons:
        (folder / "hosts").write_text("".join(f"{ip} {node}\n" for ip, node in zip(hosts.ips, NODES, strict=True)))
        slurm = Slurm(folder, hosts)
        daemons.enter_context(slurm.start(0, "munged", "--foreground", "--force", *munge_files))
        wait_until((folder / "munge.socket").exists)
        daemons.enter_context(slurm.start(0, "slurmctld", "-D"))
        for host in range(len(NODES)):
            daemons.enter_context(slurm.start(host, "slurmd", "-D"))
        for node in NODES:
            slurm.wait_for_output("sinfo", "--noheader", "--responding", "--states=idle", "--Node", f"--nodes={node}")
        yield slurm


@pytest.fixture
def home(tmp_path):
    (tmp_path / "a home").mkdir()
    return tmp_path / "a home"


def tokens_in(home):
    return list(home.glob(".eagermesh-token.*"))


def test_eight_tasks_on_two_nodes_all_reduce_with_a_private_token(slurm, home):
    script = write_script(home, TASK, "my script.py")
    options = ["--parsable", "--output=log", "--export=HOME,PATH,SLURM_CONF,EAGERMESH_TOKEN"]
    result = slurm.run("sbatch", *options, SCRIPT, script, "two words", "$(x)", home=home, EAGERMESH_TOKEN="old")
    assert result.returncode == 0, result.stderr
    # sbatch --wait soon asks only twice a minute.
    ended = ["squeue", "--noheader", "--states=COMPLETED,FAILED", "--format=%T", f"--jobs={result.stdout.strip()}"]
    assert slurm.wait_for_output(*ended) == "COMPLETED\n", (home / "log").read_text()
    for rank in range(8):
        assert json.loads((home / f"{rank}.json").read_text()) == {
            "sum": [28, 108, 188],
            "transports": ["shm"] * 3 + ["tls"] * 4,
            "arguments": ["two words", "$(x)"],
            "token": [0o600, 64, None],
        }
    assert not tokens_in(home)


def test_a_cancelled_job_removes_its_token(slurm, home):
    script = write_script(home, "import pathlib, signal; pathlib.Path('started').touch(); signal.pause()")
    job = slurm.run("sbatch", "--parsable", "--ntasks-per-node=1", SCRIPT, script, home=home).stdout.strip()
    wait_until((home / "started").exists, LIMIT_SECS)
    assert len(tokens_in(home)) == 1
    assert slurm.run("scancel", job, home=home).returncode == 0
    wait_until(lambda: not tokens_in(home), LIMIT_SECS)


def test_a_job_with_no_script_says_what_to_give(tmp_path):
    result = finished("bash", SCRIPT, env=os.environ | {"HOME": str(tmp_path)}, text=True)
    assert result.returncode == 1 and "name a Python script" in result.stderr
    assert not tokens_in(tmp_path)
