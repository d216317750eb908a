"""Separate hosts made of network namespaces, joined by veth pairs to a bridge in a namespace of its own.

None of it touches the real network. Each namespace has no name, and lasts only as long as a process that reads a
pipe from the test, so even a test that is killed leaves nothing.
"""

import contextlib
import os
import shutil
import subprocess

import pytest

from tests.processes import start_tasks

GRPC_PORT = 7000


def require(kind, *programs):
    """Skips where namespaces of this kind cannot be made, unless TESTS_NEED_NAMESPACES forbids that."""
    if missing := [program for program in ("unshare", *programs) if not shutil.which(program)]:
        reason = f"{', '.join(missing)} must be installed"
    elif (trial := subprocess.run(["unshare", f"--{kind}", "true"], capture_output=True, text=True)).returncode:
        reason = trial.stderr.strip()
    else:
        return
    (pytest.fail if os.environ.get("TESTS_NEED_NAMESPACES") else pytest.skip)(f"no {kind} namespaces: {reason}")


class Namespace:
    def __init__(self, cleanup):
        holder = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        process = cleanup.enter_context(subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert process.stdout.readline(), "unshare failed"
        self.pid = process.pid
        self.prefix = ["nsenter", f"--target={self.pid}", "--net"]

    def run(self, program, *lines):
        script = {"ip": ["-batch", "-"], "nft": ["--file", "-"]}[program]
        subprocess.run([*self.prefix, program, *script], input="\n".join(lines) + "\n", text=True, check=True)


class Hosts:
    def __init__(self, count, cleanup):
        switch = Namespace(cleanup)
        switch.run("ip", "link add switch type bridge", "link set switch up")
        self._namespaces = [Namespace(cleanup) for _ in range(count)]
        self.ips = [f"10.77.0.{host + 1}" for host in range(count)]
        for host, namespace in enumerate(self._namespaces):
            switch.run(
                "ip",
                f"link add port{host} type veth peer name eth0 netns {namespace.pid}",
                f"link set port{host} master switch up",
            )
            namespace.run("ip", "link set lo up", f"address add {self.ips[host]}/24 dev eth0", "link set eth0 up")

    def run(self, host, program, *lines):
        self._namespaces[host].run(program, *lines)

    def open_only(self, host, ports):
        """A firewall that silently drops other hosts' connections to any other port."""
        self.run(
            host,
            "nft",
            "add table inet firewall",
            "add chain inet firewall input { type filter hook input priority 0; }",
            f"add rule inet firewall input iifname eth0 tcp flags == syn tcp dport != {ports} drop",
        )

    def start(self, function, placement, *args, env=None):
        """`placement` gives each rank's host. The ranks meet at rank 0, unless `env(rank)` says otherwise."""
        meeting = {"EAGERMESH_LAUNCHED": "", "EAGERMESH_RENDEZVOUS": f"{self.ips[placement[0]]}:{GRPC_PORT}"}
        return start_tasks(
            function,
            len(placement),
            *args,
            env=lambda rank: meeting | (env(rank) if env else {}),
            prefix=lambda rank: self._namespaces[placement[rank]].prefix,
        )


@contextlib.contextmanager
def separate_hosts(count):
    require("net", "nsenter", "ip", "nft")
    with contextlib.ExitStack() as cleanup:
        yield Hosts(count, cleanup)


def bytes_sent():
    """By the calling process's host, to the others."""
    with open("/proc/self/net/dev") as table:
        (row,) = [line.partition(":")[2].split() for line in table if line.strip().startswith("eth0:")]
    return int(row[8])
