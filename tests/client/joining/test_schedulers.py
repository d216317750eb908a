"""`em.init()` with no arguments under the real launchers, and in steps that Slurm's variables describe."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

import eagermesh as em
from benchmarks.peers import PEERS
from eagermesh.client.joining.environment import describe_job
from eagermesh.client.joining.pmi import PmiExchange
from eagermesh.core.cluster.addresses import split_address
from eagermesh.core.concurrency.deadline import Deadline
from tests.support.processes import free_addresses
from tests.support.slurm import one_node_cluster

SCRIPT = """
import json, os, sys, eagermesh as em

def meet():
    with em.init(startup_timeout=60) as world:
        return world.rank, world.all_gather(int(sys.argv[1]) + world.rank).tolist()

{before}
rank, first = meet()
{between}
with open(f"{{sys.argv[1]}}-{{rank}}.json", "w") as file:
    json.dump([first, meet()[1]], file)
"""
GLOO = "import torch.distributed as dist; dist.init_process_group('gloo'); dist.barrier()"
MPI4PY = "from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
LAUNCHER = ["-m", "eagermesh", "run", "-n", "2", "task.py", "10"]


class Jobs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        (folder / "tmp").mkdir()
        self.write()

    def write(self, before="", between=""):
        (self.folder / "task.py").write_text(SCRIPT.format(before=before, between=between))

    def run(self, *commands):
        """Runs them all at once. Each is a list of arguments and a dict of variables."""
        base = os.environ | {"TMPDIR": str(self.folder / "tmp"), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

        def run(arguments, env):
            # A launcher that is asked to end takes its tasks with it, and one that is killed does not.
            arguments = ["timeout", "100", *arguments]
            options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "check": False}
            return subprocess.run(arguments, env=base | env, cwd=self.folder, **options)

        with ThreadPoolExecutor(len(commands)) as pool:
            return list(pool.map(run, *zip(*commands, strict=True)))

    def check(self, commands, marks):
        for done in self.run(*commands):
            assert done.returncode == 0, done.stdout + done.stderr
        for mark in marks:
            for rank in range(2):
                assert json.loads((self.folder / f"{mark}-{rank}.json").read_text()) == [[mark, mark + 1]] * 2
        assert list(self.folder.glob("tmp/eagermesh-*/*")) == []

    def check_two_at_once(self, launch, env):
        self.check([([*launch, "task.py", str(mark)], env) for mark in (10, 20)], (10, 20))

    def check_that_the_launcher_refuses(self, launch, env):
        (done,) = self.run(([*launch, *LAUNCHER], env))
        assert done.returncode and "each would start a separate group" in " ".join(done.stderr.split())


@pytest.fixture
def jobs(tmp_path_factory):
    return Jobs(tmp_path_factory.mktemp("job"))  # a short path, since launchers put sockets under it


def task(mark, env):
    return [sys.executable, "task.py", str(mark)], env


def step(job, rank, nodes=1):
    return {
        "SLURM_JOB_ID": str(job),
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_PROCID": str(rank),
        "SLURM_STEP_NUM_NODES": str(nodes),
        "SLURM_NODEID": str(rank % nodes),
        "SLURM_STEP_NODELIST": "127.0.0.[2-3]",
    }


def job_with_a_free_port():
    for job in itertools.count(os.getpid()):
        env = step(job, 0, nodes=2) | {"EAGERMESH_TOKEN": "secret"}
        with mock.patch.dict(os.environ, env), contextlib.suppress(OSError):
            socket.create_server(split_address(describe_job().address)).close()
            return job


@pytest.mark.slow
@pytest.mark.parametrize(("leader", "evaluator_is_listed"), [("master", False), ("chief", True)])
def test_tf_config_gives_side_jobs_groups_of_their_own(jobs, leader, evaluator_is_listed):
    names = ["worker", leader, "ps", "evaluator"]
    cluster = {name: [address] for name, address in zip(names, free_addresses(4), strict=True)}
    if not evaluator_is_listed:
        del cluster["evaluator"]

    def env(name):
        config = {"cluster": cluster, "task": {"type": name, "index": "0"}, "environment": "cloud"}
        return {"TF_CONFIG": json.dumps(config)}

    jobs.check([task(10, env(leader)), task(20, env("worker"))], [])  # while the side jobs are not running
    jobs.check([task(30, env("ps")), task(40, env("evaluator"))], [])
    gathered = {path.stem: json.loads(path.read_text())[0] for path in jobs.folder.glob("*.json")}
    assert gathered == {"10-0": [10, 21], "20-1": [10, 21], "30-0": [30], "40-0": [40]}


@pytest.mark.slow
def test_steps_on_one_node_do_not_mix_even_with_one_token(jobs):
    token = {"EAGERMESH_TOKEN": "the same for both"}
    jobs.check([task(job, step(job, rank) | token) for job in (10, 20) for rank in range(2)], (10, 20))


@pytest.mark.slow
def test_a_step_on_two_nodes_needs_only_a_token_file(jobs):
    (jobs.folder / "token").write_text("secret\n")
    job = job_with_a_free_port()
    envs = [step(job, rank, nodes=2) | {"EAGERMESH_TOKEN_FILE": "token"} for rank in range(2)]
    jobs.check([task(10, env) for env in envs], [10])


@pytest.mark.slow
def test_steps_whose_ports_collide_refuse_each_other(jobs):
    job = job_with_a_free_port()
    envs = [step(job + 10000 * rank, rank, nodes=2) | {"EAGERMESH_TOKEN": "secret"} for rank in range(2)]
    for done in jobs.run(*(task(10, env) for env in envs)):
        assert "ConfigError" in done.stderr and f"step {job + 10000}.0" in done.stderr


@pytest.mark.parametrize(("ips", "message"), [(["127.0.1.1"], "resolves to 127.0.1.1"), (None, "does not resolve")])
def test_a_first_node_that_cannot_be_reached_by_name_is_an_error_at_once(monkeypatch, ips, message):
    def resolve(host):
        if ips is None:
            raise OSError(-2, "Name or service not known")
        return ips

    monkeypatch.setattr("eagermesh.server.rpc.channels.resolve", resolve)
    for name, value in (step(1, 0, nodes=2) | {"SLURM_STEP_NODELIST": "n[1-2]", "EAGERMESH_TOKEN": "t"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(em.ConfigError, match=f"n1, {message}.*set EAGERMESH_RENDEZVOUS"):
        em.init()


def test_a_descriptor_that_is_not_mpiexecs_is_left_alone(tmp_path):
    with open(tmp_path / "file", "wb") as file, pytest.raises(em.ConfigError, match="socket is not open there"):
        PmiExchange(file.fileno(), 0, 2).gather("topic", 1, Deadline(5))
    assert (tmp_path / "file").read_bytes() == b""


@pytest.mark.interop
def test_torchrun_with_a_restart_and_a_process_group(jobs):
    once = "os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' and (meet(), sys.exit(3))"
    jobs.write(before=once, between=GLOO)
    port = free_addresses(1)[0].partition(":")[2]
    options = ["--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    jobs.check([([*TORCHRUN, *options, sys.executable, "task.py", "10"], {})], [10])


@pytest.mark.interop
@pytest.mark.parametrize("when", ["before", "between"])
def test_plain_torch_variables_share_the_port_with_a_process_group(jobs, when):
    jobs.write(**{when: GLOO})
    host, port = free_addresses(1)[0].split(":")
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": host, "MASTER_PORT": port}
    jobs.check([task(10, env | {"RANK": str(rank)}) for rank in range(2)], [10])


def mpiexec(library):
    peer = PEERS[library]
    peer.install()
    flags = ["--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl", "sm,self"]
    return [peer.python.with_name("mpiexec"), *(flags if library == "openmpi" else []), "-n", "2"]


@pytest.mark.interop
@pytest.mark.parametrize("library", ["openmpi", "mpich"])
def test_mpiexec(jobs, library):
    launch = [*mpiexec(library), sys.executable]
    jobs.check_two_at_once(launch, {})
    jobs.check_that_the_launcher_refuses(launch, {})


@pytest.mark.interop
@pytest.mark.parametrize("library", ["openmpi", "mpich"])
def test_mpi_itself_still_works_between_two_inits(jobs, library):
    jobs.write(between=MPI4PY)
    ours = f"import site, runpy; site.addsitedir({sysconfig.get_path('platlib')!r}); runpy.run_path('task.py')"
    jobs.check([([*mpiexec(library), PEERS[library].python, "-c", ours, "10"], {})], [10])


@pytest.mark.interop
def test_mpich_introduces_tasks_that_share_neither_a_proxy_nor_a_folder(jobs):
    jobs.write(before="os.environ['TMPDIR'] += os.environ['PMI_RANK']; os.mkdir(os.environ['TMPDIR'])")
    two_proxies = ["-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", "127.0.0.2,127.0.0.3"]
    jobs.check([([*mpiexec("mpich"), *two_proxies, sys.executable, "task.py", "10"], {})], [10])


RECORD_PMI = """
from eagermesh.client.joining import join, pmi
os.environ["TMPDIR"] += os.environ["PMI_RANK"]
os.mkdir(os.environ["TMPDIR"])
sent, ask = [], pmi.PmiExchange._ask
pmi.PmiExchange._ask = lambda *args: sent.append(args[-1]) or ask(*args)
with em.init() as world:
    (token,) = [membership.token for membership in join.memberships.values()]
    posted = bytes.fromhex("".join(line.partition("value=")[2].rstrip(".") for line in sent)).decode()
    assert ('"token": [' in posted) == (world.rank == 0) and token not in posted + repr(sent)
"""


@pytest.mark.interop
def test_no_token_passes_through_mpiexec(jobs):
    jobs.write(before=RECORD_PMI)
    jobs.check([([*mpiexec("mpich"), sys.executable, "task.py", "10"], {})], [10])


@pytest.mark.interop
def test_srun(jobs):
    with one_node_cluster(jobs.folder / "slurm") as inside:
        launch = [*inside, "srun", "-n", "2", sys.executable]
        jobs.check_two_at_once(launch, {})
        jobs.check([([*inside, "srun", "--mpi=pmi2", "-n", "2", sys.executable, "task.py", "30"], {})], [30])
        jobs.check_that_the_launcher_refuses(launch, {})
