import json
import sys

import pytest

from eagermesh.client.environment import Rendezvous, describe_job
from eagermesh.core.cluster import ServerDef
from eagermesh.core.errors import ConfigError

MEETING = {"EAGERMESH_RANK": "0", "EAGERMESH_SIZE": "3", "EAGERMESH_RENDEZVOUS": "head:7000"}
TF_CONFIG = {"TF_CONFIG": json.dumps({"cluster": {"worker": ["a:1", "b:2"]}, "task": {"type": "worker", "index": 1}})}


@pytest.fixture
def describe(monkeypatch):
    def describe(env):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        return describe_job()

    return describe


@pytest.mark.parametrize(
    ("env", "job"),
    [
        ({}, None),
        ({"TF_CONFIG": "{}"}, None),
        ({"WORLD_SIZE": "1", "RANK": "0"}, None),
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, None),  # a batch script, outside any step
        (MEETING | TF_CONFIG, Rendezvous(0, 3, "head:7000", True, None)),
        (MEETING | {"EAGERMESH_LAUNCHED": "1"}, Rendezvous(0, 3, "head:7000", False, None)),
        (MEETING | {"EAGERMESH_RANK": "2", "EAGERMESH_INTERFACE": "::1"}, Rendezvous(2, 3, "head:7000", False, "::1")),
        (TF_CONFIG | {"PMI_SIZE": "2"}, ServerDef({"worker": ["a:1", "b:2"]}, "worker", 1)),
    ],
)
def test_the_first_description_wins(describe, env, job):
    assert describe(env) == job


@pytest.mark.skipif(sys.platform != "linux", reason="interfaces are looked up by name on Linux only")
def test_an_interface_may_be_named(describe):
    assert describe(MEETING | {"EAGERMESH_INTERFACE": "lo"}).own_host == "127.0.0.1"


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"EAGERMESH_RANK": "1"}, "EAGERMESH_SIZE is not set"),
        ({"EAGERMESH_RANK": "1", "EAGERMESH_SIZE": "2"}, "EAGERMESH_RENDEZVOUS is not set"),
        (MEETING | {"EAGERMESH_RANK": "3"}, "EAGERMESH_RANK is '3'.*0 to 2"),
        (MEETING | {"EAGERMESH_SIZE": "1000000000"}, "EAGERMESH_SIZE is '1000000000'"),
        (MEETING | {"EAGERMESH_RENDEZVOUS": "head"}, "EAGERMESH_RENDEZVOUS.*no port"),
        (MEETING | {"EAGERMESH_RENDEZVOUS": "head:0"}, "must know the port"),
        (MEETING | {"EAGERMESH_INTERFACE": "nosuch0"}, "'nosuch0'.*use one of .*lo"),
        ({"WORLD_SIZE": "4", "RANK": "1"}, r"torchrun.*EAGERMESH_RANK=\$RANK"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, r"EAGERMESH_RANK=\$OMPI_COMM_WORLD_RANK"),
        ({"PMI_SIZE": "2"}, r"EAGERMESH_SIZE=\$PMI_SIZE"),
        ({"SLURM_STEP_NUM_TASKS": "2"}, r"EAGERMESH_RANK=\$SLURM_PROCID"),
    ],
)
def test_half_a_description_is_never_a_silent_group_of_one(describe, env, message):
    with pytest.raises(ConfigError, match=message):
        describe(env)
