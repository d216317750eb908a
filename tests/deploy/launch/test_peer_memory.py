"""Under Yama, a process can use the memory only of its descendants, and of those that have named an ancestor of it."""

import os
import sys
from pathlib import Path

import pytest

from eagermesh.deploy.processes import children
from tests.support.commands import EAGERMESH, finished, write_script
from tests.support.processes import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Yama is Linux's")

PR_SET_PTRACER = 0x59616D61
SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")


def test_the_commands_own_process_names_its_owner(tmp_path, monkeypatch):
    """No call reads the setting back, so the keeper runs with its calls recorded."""
    recording = f"""
        import ctypes, os, runpy, types

        def prctl(option, value):
            with open({str(tmp_path / "calls")!r}, "a") as calls:
                print(os.getpid(), option, value.value, file=calls)

        ctypes.CDLL = lambda name: types.SimpleNamespace(prctl=prctl)
        runpy.run_path({str(children._KEEPER)!r}, run_name="__main__")
    """
    monkeypatch.setattr(children, "_KEEPER", write_script(tmp_path, recording))
    process = children.KeptProcess(["sh", "-c", 'echo $$ >"$0"', str(tmp_path / "pid")], env=os.environ)
    try:
        wait_until(lambda: process.returncode is not None)
    finally:
        process.close()
    pid = (tmp_path / "pid").read_text().strip()
    assert f"{pid} {PR_SET_PTRACER} {os.getpid()}" in (tmp_path / "calls").read_text().splitlines()


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.skipif(not SCOPE.exists() or SCOPE.read_text().strip() != "1", reason="needs Yama's ptrace_scope=1")
def test_launched_ranks_keep_process_vm_readv(tmp_path):
    script = write_script(tmp_path, "import eagermesh as em\nwith em.init() as world: print(world.transports)")
    unprivileged = ["setpriv", "--bounding-set=-sys_ptrace"] * (os.geteuid() == 0)
    result = finished(*unprivileged, *EAGERMESH, "run", "-n", 2, script, text=True)
    assert result.stdout.count("shm") == 2
    assert "process_vm_readv" not in result.stderr
