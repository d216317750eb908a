"""Tasks that meet at a rendezvous, as a Kubernetes Job's do, with certificates that name no IP address."""

import os
import socket

import numpy as np
import pytest

import eagermesh as em
from tests.support.certificates import Authority, environment
from tests.support.hosts import GRPC_PORT, separate_hosts
from tests.support.processes import free_addresses


def pod(ips):
    """A pod's own name gives nothing at first, and then an earlier run's address."""
    own, resolve = f"job-{os.environ['EAGERMESH_RANK']}", socket.getaddrinfo
    names, early = {f"job-{rank}.mesh.svc": ip for rank, ip in enumerate(ips)}, ["10.77.0.99", None]

    def getaddrinfo(host, *args, **options):
        found = early.pop() if early and host == f"{own}.mesh.svc" != "job-0.mesh.svc" else names.get(host, host)
        if found is None:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(found, *args, **options)

    socket.getaddrinfo, socket.gethostname = getaddrinfo, lambda: own
    with em.init() as world:
        remote = em.asarray(np.arange(2), device=f"/job:worker/task:{(world.rank + 1) % world.size}")
        outcome = world.all_reduce(10**world.rank), (remote + 1).numpy().tolist(), set(world.transports.values())
        world.store.add("came")
        world.barrier()
        return outcome


@pytest.mark.slow
@pytest.mark.parametrize("name", ["job-0.mesh.svc", "job-{rank}.mesh.svc", "*.mesh.svc"])
def test_a_job_forms_with_mutual_tls(tmp_path, name):
    authority = Authority(tmp_path)
    with separate_hosts(3) as hosts:

        def env(rank):
            job = {"EAGERMESH_RENDEZVOUS": f"job-0.mesh.svc:{GRPC_PORT}", "EAGERMESH_BIND": hosts.ips[rank]}
            return job | authority.issue(name.format(rank=rank), mutual=True)

        with hosts.start(pod, [0, 1, 2], hosts.ips, env=env) as tasks:
            assert tasks.results() == [(111, [1, 2], {"tls"})] * 3


def test_a_certificate_for_another_name_is_refused_at_once(tmp_path, monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *a, **k: resolve("127.0.0.1", *a, **k))
    monkeypatch.setattr("eagermesh.client.joining.certified_names._addresses", lambda name: [])
    port = free_addresses(1)[0].partition(":")[2]
    job = {"EAGERMESH_RANK": "1", "EAGERMESH_SIZE": "2", "EAGERMESH_RENDEZVOUS": f"job-0.mesh:{port}"}
    with (
        environment(job | Authority(tmp_path).issue("elsewhere.mesh")),
        pytest.raises(em.ConfigError, match=r"does not name; add job-0\.mesh to"),
    ):
        em.init()
