"""Runs the commands and environments of the Compose file and the manifests, each on a host of its own."""

import itertools
import secrets
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from eagermesh.core.cluster.settings import TLS_FILES
from tests.support.certificates import Authority
from tests.support.commands import finished
from tests.support.containers import build_image, engine_with
from tests.support.manifests import compose_services, compose_spec, container_of, kubernetes_objects, pod_name, pod_spec

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]
TOKEN = secrets.token_hex(32)

PROBE = """
import socket, sys
socket.create_connection((sys.argv[1], int(sys.argv[2])), 30).close()
"""
CLIENT = """
import numpy as np, eagermesh as em
with em.connect("/etc/eagermesh/cluster.json") as ctx:
    devices = [f"/job:worker/task:{index}" for index in range(2)]
    parts = [em.asarray(np.arange(3) + 10 * index, device=device) * 2 for index, device in enumerate(devices)]
    parallel = em.ParallelDevice(devices)
    print([total.numpy().tolist() for total in parallel.unpack(parallel.all_reduce(parallel.pack(parts)))])
    print(*[name for stats in ctx.stats().values() for name in stats["transports"].values()])
"""
CLIENT_OUTPUT = "[[20, 24, 28], [20, 24, 28]]\ntls tls\n"


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return build_image(tmp_path_factory.mktemp("image"))


@pytest.fixture
def engine(image):
    with engine_with(image, 4) as engine:
        yield engine


def python(spec, source):
    return replace(spec, args=["python", "-c", source])


def pods(engine, kind):
    """Their specs, and their addresses by name."""
    objects = kubernetes_objects()
    ips = engine.hosts.ips[: objects[kind]["spec"]["replicas" if kind == "StatefulSet" else "completions"]]
    specs = [pod_spec(objects, kind, index, ip, TOKEN) for index, ip in enumerate(ips)]
    return specs, {pod_name(objects, kind, index): ip for index, ip in enumerate(ips)}


def test_compose_workers_turn_healthy_serve_a_client_and_stop(engine):
    services = compose_services()
    specs = {name: compose_spec(service, {"EAGERMESH_TOKEN": TOKEN}) for name, service in services.items()}
    names = list(services["client"]["depends_on"])
    engine.publish(dict(zip(names, engine.hosts.ips, strict=False)))
    workers = [engine.start(host, specs[name]) for host, name in enumerate(names)]
    checks = [replace(specs[name], args=services[name]["healthcheck"]["test"][1:]) for name in names]
    for host, worker in enumerate(workers):
        worker.wait_for("is listening")
        engine.start(host, checks[host]).result()

    status = engine.start(3, specs["client"]).result()
    assert all(f"{name}:2222" in status for name in names), status
    assert engine.start(3, python(specs["client"], CLIENT)).result() == CLIENT_OUTPUT

    assert [worker.stop() for worker in workers] == [0, 0]
    check = engine.start(0, checks[0])
    assert check.wait() == 3 and "dead" in check.output


def test_the_stateful_set_answers_probes_before_its_names_resolve_then_serves_a_client(engine):
    specs, names = pods(engine, "StatefulSet")
    container = container_of(kubernetes_objects()["StatefulSet"])
    port, liveness = container["readinessProbe"]["tcpSocket"]["port"], container["livenessProbe"]["exec"]["command"]
    workers = []
    for host, (spec, ip) in enumerate(zip(specs, names.values(), strict=True)):  # the first has no live peer
        assert engine.start(host, replace(spec, args=liveness)).wait() == 3
        workers.append(engine.start(host, spec))
        workers[-1].wait_for("is listening")
        assert finished(*engine.hosts.prefix(3), sys.executable, "-c", PROBE, ip, port).returncode == 0
        engine.start(host, replace(spec, args=liveness)).result()
        assert workers[-1].output.count("\n") == 1, "a probe must not fill the log"
    assert "Uid:\t10001\t10001\t" in Path(f"/proc/{workers[0].pid}/status").read_text()

    engine.publish(names)
    for host in range(len(workers)):
        engine.hosts.open_only(host, f"{{ {', '.join(str(port['containerPort']) for port in container['ports'])} }}")
    assert engine.start(3, python(specs[0], CLIENT)).result() == CLIENT_OUTPUT
    assert [worker.stop() for worker in workers] == [0, 0]


def test_a_worker_refuses_an_empty_token(engine):
    worker = engine.start(0, pod_spec(kubernetes_objects(), "StatefulSet", 0, engine.hosts.ips[0], ""))
    assert worker.wait() == 1 and "set EAGERMESH_TOKEN" in worker.output


@pytest.mark.parametrize("with_files", [False, True])
def test_the_job_finishes_its_all_reduces(engine, tmp_path, with_files):
    specs, names = pods(engine, "Job")
    if with_files:  # one certificate for all, which has only the name of the rendezvous
        issued = Authority(tmp_path).issue(next(iter(names)))
        for spec, variable in itertools.product(specs, TLS_FILES):
            spec.files[f"/etc/tls/{variable}"] = Path(issued[variable]).read_text()
            spec.env |= {variable: f"/etc/tls/{variable}", "EAGERMESH_TLS_MUTUAL": "1"}
    engine.publish(names)
    tasks = [engine.start(host, spec) for host, spec in enumerate(specs)]
    outputs = [task.result() for task in tasks]
    assert "all_reduce of float32 arrays; ranks: 3;" in outputs[0] and "links: 3 tls" in outputs[0], outputs


def announcing(source):
    """Prints each result of looking a name up, so that a test can wait until a task has seen a bad one."""
    return f"""
import socket
def getaddrinfo(*args, real=socket.getaddrinfo, **options):
    try:
        return real(*args, **options)
    finally:
        print("looked up", args[0])
socket.getaddrinfo = getaddrinfo
import numpy as np, eagermesh as em
{source}
"""


@pytest.mark.parametrize("stale", [False, True], ids=["missing", "stale"])
def test_the_job_outwaits_a_name_that_is_not_right_yet(engine, stale):
    specs, names = pods(engine, "Job")
    first = next(iter(names))
    engine.publish({first: engine.hosts.ips[3]} if stale else {})
    script = announcing("world = em.init(); print(world.all_reduce(np.arange(3) * 10 + world.rank).tolist())")
    tasks = [engine.start(host, python(spec, script)) for host, spec in enumerate(specs)]
    for task in tasks:
        task.wait_for(f"looked up {first}")
    engine.publish(names)
    for task in tasks:
        assert "[3, 33, 63]" in task.result()


def test_sigterm_ends_a_task_of_the_job_and_the_others_name_it(engine):
    specs, names = pods(engine, "Job")
    engine.publish(names)
    script = """
import signal, eagermesh as em
world = em.init()
print("joined")
signal.pause() if world.rank == 2 else world.barrier()
"""
    *others, last = tasks = [engine.start(host, python(spec, script)) for host, spec in enumerate(specs)]
    for task in tasks:
        task.wait_for("joined")
    assert last.stop() == 128 + signal.SIGTERM
    for task in others:
        assert task.wait() == 1 and "PeerLostError" in task.output and "task:2" in task.output, task.output


def test_tasks_in_one_container_share_memory_without_dev_shm(engine):
    client = compose_spec(compose_services()["client"], {"EAGERMESH_TOKEN": TOKEN})
    args = ["eagermesh", "bench", "--sizes", "16M", "--seconds", "0.01"]
    assert "links: 1 shm" in engine.start(0, replace(client, args=args)).result()
