import os
import sys
from pathlib import Path

import pytest

from tests.support.commands import EAGERMESH, ROOT, finished, write_script

HERE = Path(__file__).parent
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
LIKE_GLOO = (
    "reductions layouts gathers scatters exchanges coalesced functional sparse objects messages overloads shapes "
    "dispatched unsorted ddp"
)
PROMISES = (
    "only_loopback no_copy_and_no_thread order callbacks power_sgd pending_views subgroups refusals misfits lines "
    "profiles coalescing splitting_and_merging interrupts timeouts another_init"
)
WORKLOADS = "hooks zero dtensors fsdp2 tensor_parallel pipelines checkpoints compiling counting"


def run(*command, timeout=110):
    return finished(*command, env=os.environ | ENVIRONMENT, text=True, timeout=timeout)


@pytest.fixture(scope="module")
def beside_gloo():
    return run(*EAGERMESH, "run", "-n", 3, HERE / "like_gloo.py")


@pytest.fixture(scope="module")
def promises():
    return run(*EAGERMESH, "run", "-n", 3, "--on-failure", "continue", HERE / "promises.py")


@pytest.fixture(scope="module")
def workloads(tmp_path_factory):
    return run(*EAGERMESH, "run", "-n", 4, HERE / "workloads.py", tmp_path_factory.mktemp("checkpoints"), timeout=280)


@pytest.mark.interop
@pytest.mark.timeout(300)
@pytest.mark.parametrize("workload", WORKLOADS.split())
def test_a_workload_gives_what_it_gives_on_gloo(workloads, workload):
    assert workloads.stdout.count(f"passed {workload}\n") == 4, workloads.stderr


@pytest.mark.interop
@pytest.mark.parametrize("calls", LIKE_GLOO.split())
def test_calls_give_what_gloo_gives(beside_gloo, calls):
    assert beside_gloo.stdout.count(f"passed {calls}\n") == 3, beside_gloo.stderr


@pytest.mark.interop
def test_the_job_ends_cleanly(beside_gloo):
    assert beside_gloo.returncode == 0, beside_gloo.stderr


@pytest.mark.interop
@pytest.mark.parametrize("promise", PROMISES.split())
def test_a_promise_holds_on_every_rank(promises, promise):
    assert promises.stdout.count(f"passed {promise}\n") == 3, promises.stderr


@pytest.mark.interop
def test_a_dead_peer_is_an_error_under_ddp(promises):
    assert promises.stdout.count("passed dead_peer\n") == 2, promises.stderr


@pytest.mark.interop
def test_torchrun_allows_another_init_a_subgroup_of_gloo_and_an_exit_without_destroy(tmp_path):
    source = """
        import torch, torch.distributed as dist
        import eagermesh.torch

        def check(group=None):
            tensor = torch.tensor([1.0, 10.0]) * (dist.get_rank() + 1)
            dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()
            print(f"{dist.get_backend(group)} {tensor.tolist()}\\n", end="", flush=True)

        dist.init_process_group("gloo")
        check(dist.new_group(backend="eagermesh"))
        for _ in range(2):
            dist.destroy_process_group()
            dist.init_process_group("eagermesh")
            check()
    """
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = write_script(tmp_path, source)
    result = run(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, script)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("eagermesh [3.0, 30.0]") == 6


def test_without_torch_the_import_says_what_to_install():
    result = run(sys.executable, "-c", "import sys; sys.modules['torch'] = None; import eagermesh.torch")
    assert "ModuleNotFoundError: eagermesh.torch needs PyTorch" in result.stderr
    assert "pip install 'eagermesh[torch]'" in result.stderr


@pytest.mark.interop
def test_the_import_refuses_a_torch_that_is_too_old():
    source = "import torch; torch.__version__ = type(torch.__version__)('2.9.1+cpu'); import eagermesh.torch"
    result = run(sys.executable, "-c", source)
    assert "ImportError: eagermesh.torch needs PyTorch 2.13 or later, but 2.9.1+cpu is installed" in result.stderr
