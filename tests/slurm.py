"""A private Slurm cluster of one node, in namespaces of its own, so that it has no network beyond its loopback."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tests.processes import wait_until

_CONFIG = """
ClusterName=test
SlurmctldHost=node1(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MpiDefault=none
NodeName=node1 NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=node1 Default=YES
"""
# The end of this shell, which is the namespace's first process, ends all of the others.
_START = """
ip link set lo up
ip address add 192.0.2.1/32 dev lo  # Slurm looks up no IPv4 address, even loopback, unless there is another
hostname node1
mungekey --create --keyfile munge.key
munged --force --key-file munge.key --socket "$PWD/munge.socket" --pid-file munge.pid --seed-file munge.seed \\
    --log-file munge.log
slurmctld -D &
slurmd -D &
cat >/dev/null  # while the shell waits for a command it also reaps orphans, without which no batch job ends
"""


@contextlib.contextmanager
def one_node_cluster(folder: Path) -> Iterator[list[str]]:
    """Gives the prefix with which a command runs on the node. Needs root."""
    (folder / "spool").mkdir(parents=True)
    config, log = folder / "slurm.conf", folder / "log"
    config.write_text(_CONFIG.format(folder=folder))
    command = ["unshare", "--net", "--uts", "--pid", "--kill-child", "sh", "-ec", _START]
    env = os.environ | {"SLURM_CONF": str(config)}
    with (
        log.open("wb") as output,
        subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.PIPE, stdout=output, stderr=output) as node,
    ):
        inside = ["nsenter", f"--target={node.pid}", "--net", "--uts", "env", f"SLURM_CONF={config}"]

        def is_idle() -> bool:
            assert node.poll() is None
            if not (folder / "slurmd.pid").exists():  # before that, it may not have left this network
                return False
            return b"idle\n" in subprocess.run([*inside, "sinfo", "-ho", "%t"], capture_output=True, check=False).stdout

        try:
            wait_until(is_idle)
        except AssertionError:
            raise AssertionError(f"Slurm did not start:\n{log.read_text()}") from None
        yield inside
