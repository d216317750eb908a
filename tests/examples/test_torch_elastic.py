"""Wherever the kill falls, the survivors must end with equal weights: those of a run that had none, within rounding."""

import re

import numpy as np
import pytest

from tests.support.commands import EAGERMESH, ROOT, finished, write_script

pytestmark = pytest.mark.interop

RUN_AND_SAVE = """
    import os, runpy, sys
    import numpy as np

    del sys.argv[0]
    model = runpy.run_path(sys.argv[0], run_name="__main__")["model"]
    np.save(os.environ["EAGERMESH_RANK"], np.concatenate([each.detach().ravel() for each in model.parameters()]))
"""
# Step 20 finishes on rank 2 alone: rank 0 dies before its update, and rank 1 fails as if its all-reduce had.
SPLIT_A_STEP = """
    import itertools, os, signal
    import torch, torch.distributed as dist

    backward, calls = torch.Tensor.backward, itertools.count()

    def split(loss):
        backward(loss)
        if next(calls) == 20:
            if dist.get_rank() == 0:
                dist.recv(torch.ones(1), 1), dist.recv(torch.ones(1), 2)
                os.kill(os.getpid(), signal.SIGKILL)
            dist.send(torch.ones(1), 0)
            if dist.get_rank() == 1:
                dist.recv(torch.ones(1), 0)

    torch.Tensor.backward = split
"""


def train(folder, ranks, *options, fault=""):
    script = write_script(folder, fault + RUN_AND_SAVE)
    command = [*EAGERMESH, "run", "-n", ranks, "--on-failure", "continue", script, ROOT / "examples/torch_elastic.py"]
    result = finished(*command, *options, cwd=folder, text=True, timeout=110)
    assert result.returncode == 0, result.stderr
    return result, {int(path.stem): np.load(path) for path in folder.glob("*.npy")}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("undisturbed"), 1, "--victim", -1)[1][0]


@pytest.mark.parametrize(
    ("victim", "options", "fault", "broken", "resumed"),
    [
        (1, ["--victim", 1, "--during", "forward"], "", [{20}, {19, 20}, {19}], {19, 20}),
        (0, ["--victim", 0, "--during", "backward"], "", [{20}, {19, 20}, {19}], {19, 20}),
        (2, ["--victim", 2, "--during", "update"], "", [{20}, {21}, {20, 21}], {20, 21}),
        (0, ["--victim", -1], SPLIT_A_STEP, [{20, 21}], {21}),
    ],
    ids=["forward", "backward", "update", "split"],
)
def test_the_survivors_go_on_and_agree(tmp_path, undisturbed, victim, options, fault, broken, resumed):
    result, weights = train(tmp_path, 3, *options, fault=fault)
    assert f"rank {victim} was ended by signal 9" in result.stderr
    assert weights.keys() == {0, 1, 2} - {victim}
    first, second = weights.values()
    assert first.tobytes() == second.tobytes()
    np.testing.assert_allclose(first, undisturbed, atol=1e-4)
    assert set(map(int, re.findall(r"step (\d+) broke off", result.stdout))) in broken
    steps = list(map(int, re.findall(r"finished step (\d+),", result.stdout)))
    assert len(steps) == 2 and set(steps) <= resumed
