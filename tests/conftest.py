import os
import signal
import tempfile

import pytest

from eagermesh.native.loader import IS_NATIVE

_JOB_VARIABLES = ("EAGERMESH_", "TF_CONFIG", "WORLD_SIZE", "TORCHELASTIC_", "OMPI_", "PMI_", "SLURM_")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--mesh-ranks", help="EAGERMESH_MESH_RANKS for every group; 1 makes them all link lazily")


def pytest_configure(config: pytest.Config) -> None:
    """The tests must not join, or take settings from, a job in whose shell they run."""
    for name in [name for name in os.environ if name.startswith(_JOB_VARIABLES)]:
        del os.environ[name]
    if mesh_ranks := config.getoption("--mesh-ranks"):
        os.environ["EAGERMESH_MESH_RANKS"] = mesh_ranks
    # The user's token is made on first use, and must not be the one in the real home.
    configuration = tempfile.TemporaryDirectory(prefix="eagermesh-test-config-")
    config.add_cleanup(configuration.cleanup)
    os.environ["XDG_CONFIG_HOME"] = configuration.name
    # A shell starts its background jobs with Ctrl-C ignored, and several tests press it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Under nohup the launchers that tests start would inherit SIGHUP ignored, and never pass it on.
    # A handler is not inherited, and this one still lets the test run outlive its terminal.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("native") and not IS_NATIVE:
        pytest.skip("it needs the native module")
