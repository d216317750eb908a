"""Starts the ranks of one measurement, on loopback, and collects their answer."""

import contextlib
import dataclasses
import json
import os
import re
import secrets
import select
import socket
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.network import LOOPBACK, Interface
from benchmarks.peers import PEERS
from benchmarks.timing import Job
from eagermesh.core.concurrency.deadline import Deadline
from eagermesh.deploy.processes.children import KeptProcess, close_all

ROOT = Path(__file__).resolve().parent.parent
LIMIT_SECS = 300

# A command, and the variables that it adds to the environment.
Process = tuple[list[object], dict[str, str]]

_ENVIRONMENT = {
    "PYTHONPATH": str(ROOT),
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def measure(
    library: str,
    ranks: int,
    workloads: list[str],
    sizes: dict[str, int],
    *,
    tcp: bool = False,
    refuse_reads: bool = False,
    interface: Interface = LOOPBACK,
    plaintext: bool = False,
) -> dict[str, Any]:
    """Figures by workload and size. Those of an MPI are paired with eagermesh's."""
    print(f"  {library}, {ranks} ranks: {', '.join(workloads)}", flush=True)
    link = {"GLOO_SOCKET_IFNAME": interface.name, "EAGERMESH_PLAINTEXT": "1" * plaintext}
    if interface != LOOPBACK:
        link |= {
            "EAGERMESH_RENDEZVOUS": f"{interface.address}:{free_ports(1)[0]}",
            "EAGERMESH_TOKEN": secrets.token_hex(),
        }
    with tempfile.NamedTemporaryFile("r") as answer:
        job = json.dumps(dataclasses.asdict(Job(library, workloads, sizes, refuse_reads, answer.name)))
        if library in ("openmpi", "mpich", "intelmpi"):
            command, env = _mpiexec(library, ranks, job, tcp, refuse_reads, interface)
            output_of([(command, env | link)])
        else:
            python = PEERS[library].python if library in PEERS else sys.executable
            command = [python, "-m", "benchmarks.lone_rank", job]
            output_of([(command, env | link) for env in _rank_environments(library, ranks, tcp)])
        return json.load(answer)


def measure_in_torch(peer: str, ranks: int, module: str, sizes: dict[str, int]) -> dict[str, Any]:
    """Paired figures of the PyTorch backend and Gloo, by size or model."""
    print(f"  eagermesh and gloo, {ranks} ranks: {module}", flush=True)
    with tempfile.NamedTemporaryFile("r") as answer:
        job = json.dumps(dataclasses.asdict(Job(peer, [], sizes, False, answer.name)))
        command: list[object] = [PEERS[peer].python, "-m", f"benchmarks.{module}", job]
        common = {
            "BENCH_EAGERMESH_SITE": sysconfig.get_path("platlib"),
            "EAGERMESH_TRANSPORT": "shm",
            "HF_HUB_OFFLINE": "1",  # the model was fetched before leaving the network
        }
        output_of([(command, env | common) for env in _rank_environments("gloo", ranks, tcp=False)])
        return json.load(answer)


def figures_of(library: str, module: str, *arguments: object) -> dict[str, Any]:
    """Runs a module that starts its own workers, and prints one line of figures."""
    print(f"  {library}", flush=True)
    python = PEERS[library].python if library in PEERS else sys.executable
    [line] = re.findall(r"^figures: (.+)", output_of([([python, "-m", module, *arguments], {})]), re.MULTILINE)
    return json.loads(line)


def output_of(job: list[Process]) -> str:
    """Runs the processes together. The first to fail ends the benchmark."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("EAGERMESH_")}
    processes: list[KeptProcess] = []
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        try:
            for command, env in job:
                words, env = [str(word) for word in command], inherited | _ENVIRONMENT | env
                processes.append(KeptProcess(words, env, stdout=log.fileno(), stderr=log.fileno()))
            problem = _wait(processes)
        finally:
            close_all(processes)
        log.seek(0)
        output = log.read()
    if problem:
        sys.exit(f"{output[-4000:]}\n{job[0][0][0]} {problem}")
    return output


def _wait(processes: list[KeptProcess]) -> str | None:
    deadline = Deadline(LIMIT_SECS)
    while True:
        statuses = {process: process.returncode for process in processes}
        if any(statuses.values()):
            return "failed"
        running = [process for process, status in statuses.items() if status is None]
        if not running:
            return None
        if deadline.expired:
            return f"did not finish in {LIMIT_SECS} s"
        select.select(running, [], [], deadline.remaining(LIMIT_SECS))


def _mpiexec(library: str, ranks: int, job: str, tcp: bool, refuse_reads: bool, interface: Interface) -> Process:
    python = PEERS[library].python
    env = _eagermesh_environment(ranks, tcp) | {"BENCH_EAGERMESH_SITE": sysconfig.get_path("platlib")}
    flags = []
    if library == "openmpi":
        flags = ["--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ob1"]
        flags += ["--mca", "btl_tcp_if_include", interface.name, "--mca", "btl", "tcp,self" if tcp else "sm,self"]
    if library == "intelmpi":
        flags = ["-bootstrap", "fork", "-localhost", "127.0.0.1"]
        env |= {"I_MPI_FABRICS": "shm", "LD_LIBRARY_PATH": str(python.parent.parent / "lib")}
    elif ranks <= len(os.sched_getaffinity(0)):
        # Unbound, two spinning MPI ranks may land on one core, where each call costs a time slice.
        # Intel MPI binds its ranks unasked.
        flags += ["--bind-to", "core:overload-allowed"] if library == "openmpi" else ["-bind-to", "core"]
    if refuse_reads:
        env |= {"OMPI_MCA_smsc": "^cma", "MPIR_CVAR_CH4_CMA_ENABLE": "0"}
    return [python.with_name("mpiexec"), *flags, "-n", ranks, python, "-m", "benchmarks.mpi_rank", job], env


def _rank_environments(library: str, ranks: int, tcp: bool) -> list[dict[str, str]]:
    if library == "tensorflow":
        cluster = {"worker": [f"127.0.0.1:{port}" for port in free_ports(ranks)]}
        tasks = [{"type": "worker", "index": rank} for rank in range(ranks)]
        return [{"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})} for task in tasks]
    if library == "gloo":
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(*free_ports(1)), "WORLD_SIZE": str(ranks)}
        return [env | {"RANK": str(rank)} for rank in range(ranks)]
    env = _eagermesh_environment(ranks, tcp)
    return [env | {"EAGERMESH_RANK": str(rank)} for rank in range(ranks)]


def _eagermesh_environment(ranks: int, tcp: bool) -> dict[str, str]:
    """Naming the transport turns a fallback, which would spoil the figures, into an error."""
    return {
        "EAGERMESH_SIZE": str(ranks),
        "EAGERMESH_RENDEZVOUS": f"127.0.0.1:{free_ports(1)[0]}",
        "EAGERMESH_TRANSPORT": "tcp" if tcp else "shm",
    }


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
