"""A group's own calls and checkpoints take PyTorch's values, and give them back."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import eagermesh as em
from tests.support.commands import EAGERMESH, finished, write_script

HERE = Path(__file__).parent
VERSION_3 = HERE.parent / "checkpoint/version3"
CHECKS = ["collectives", "messages", "in_place", "state_dicts", "checkpoints", "refusals"]


@pytest.fixture(scope="module")
def own_calls():
    return finished(*EAGERMESH, "run", "-n", 2, HERE / "own_calls.py", *CHECKS, text=True, timeout=110)


@pytest.mark.interop
@pytest.mark.parametrize("check", CHECKS)
def test_a_check_passes_on_every_rank(own_calls, check):
    assert own_calls.stdout.count(f"passed {check}\n") == 2, own_calls.stderr


@pytest.mark.interop
def test_a_rank_without_pytorch_gets_arrays_and_does_not_import_it(tmp_path):
    source = f"""
        import sys
        import numpy as np
        import eagermesh as em

        world = em.init()
        if world.rank == 0:
            import torch
            state = torch.nn.Linear(2, 1).bfloat16().state_dict()
            world.broadcast(state), world.send(state, 1), world.send(state["bias"], 1)
        else:
            saved = em.checkpoint.restore({str(VERSION_3)!r}).tree
            for x in [world.broadcast(None)["bias"], world.recv(0)["bias"], world.recv(0), saved["model"]["bias"]]:
                assert type(x) is np.ndarray and x.dtype == em.bfloat16
            assert "torch" not in sys.modules
    """
    result = finished(*EAGERMESH, "run", "-n", 2, write_script(tmp_path, source), text=True, timeout=110)
    assert result.returncode == 0, result.stderr


@pytest.mark.interop
def test_the_version_3_fixture_loads_into_a_model():
    source = (
        "import sys, torch, eagermesh as em; model = torch.nn.Linear(2, 1)\n"
        "model.load_state_dict(em.checkpoint.restore(sys.argv[1]).tree['model']); print(model.weight.tolist())"
    )
    result = finished(sys.executable, "-c", source, VERSION_3, text=True)
    assert result.stdout == "[[1.5, -2.0]]\n", result.stderr


def test_the_version_3_fixture_opens_whether_or_not_pytorch_is_there(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch", None)
    bias = em.Variable(np.zeros(1, em.bfloat16))
    tree = em.checkpoint.restore(VERSION_3).tree
    assert tree["model"]["weight"].tolist() == [[1.5, -2.0]] and tree["tied"] is tree["model"]["weight"]
    assert tree["model"]._metadata == {"": {"version": 1}}
    em.checkpoint.restore(VERSION_3, into={"model": {"bias": bias}})
    assert bias.numpy().tolist() == [0.25]
    for step, (value, version) in enumerate([(tree["model"], 3), ([dict(tree["model"]), ["torch", "text"]], 1)]):
        em.checkpoint.save(tmp_path, value, step=step)
        assert json.loads((tmp_path / f"step-{step}.manifest.json").read_text())["version"] == version
