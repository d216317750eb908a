import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.commands import EAGERMESH, finished

pytestmark = pytest.mark.interop

SCRIPT = Path(__file__).parent / "recoveries.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def run(launcher, job, folder, passing):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = finished(*launcher, SCRIPT, job, env=environment, cwd=folder, text=True, timeout=110)
    assert result.returncode == 0, result.stderr
    assert sorted(map(int, re.findall(r"task (\d) passed", result.stdout))) == passing, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr


def test_survivors_get_out_of_any_wait_and_shrink_again_and_again(tmp_path):
    errors = run([*EAGERMESH, "run", "-n", 5, "--on-failure", "continue"], "down_to_one", tmp_path, [3])
    assert set(re.findall(r"rank (\d) was ended by signal 9", errors)) == set("0124")


def test_restarted_tasks_come_back_at_once_or_after_a_shrink(tmp_path):
    errors = run([*EAGERMESH, "run", "-n", 3, "--on-failure", "restart"], "restarts", tmp_path, [0, 1, 2])
    assert re.findall(r"rank (\d) .*; starting it again", errors) == ["0", "2"]


def test_survivors_shard_a_checkpoint_among_themselves(tmp_path):
    run([*EAGERMESH, "run", "-n", 3, "--on-failure", "continue"], "resharding", tmp_path, [1, 2])


def test_recoveries_leave_nothing_behind(tmp_path):
    errors = run([*EAGERMESH, "run", "-n", 2], "nothing_leaks", tmp_path, [0, 1])
    assert "[1] [rank1]: ValueError: one prefix" in errors


@pytest.mark.parametrize("launcher", [[*EAGERMESH, "run", "-n", 2], TORCHRUN], ids=["eagermesh run", "torchrun"])
def test_init_and_init_process_group_work_together_in_either_order(tmp_path, launcher):
    run(launcher, "both_apis", tmp_path, [0, 1])
