import contextlib
import importlib
import os

import numpy as np
import pytest

import eagermesh as em
from tests.support.commands import EAGERMESH, running, write_script
from tests.support.processes import free_addresses
from tests.support.workers import T0, assert_same

ALONE = em.ServerDef({"worker": ["127.0.0.1:0"]}, "worker", 0)


@contextlib.contextmanager
def served(**options):
    with em.Server(ALONE, **options) as server, em.connect({"worker": [server.address]}):
        yield


@pytest.mark.parametrize("option", ["data_root", "checkpoint_root"])
def test_a_worker_stays_within_its_root(tmp_path, option):
    root, outside = tmp_path / "root", tmp_path / "root2"
    for folder in (root, outside):
        folder.mkdir()
        np.save(folder / "x.npy", [1, 2])
    with served(**{option: root}):
        for path in (root, root / "*.npy", root / "x.npy"):
            assert_same(em.load(path, device=T0), [1, 2])
        (root / "link.npy").symlink_to(outside / "x.npy")
        (root / "out").symlink_to(outside)
        for path in (outside, outside / "no.npy", outside / "*", root / "../root2/x.npy", root / "*.npy", root / "*/*"):
            with pytest.raises(em.ConfigError, match="outside this worker's data root"):
                em.load(path, device=T0)
        for path in (outside / "z", root / "out" / "z"):
            with pytest.raises(em.ConfigError, match="--data-root"):
                em.save(path, em.ones(2, device=T0))
    assert os.listdir(outside) == ["x.npy"]


def test_by_default_a_server_touches_no_data_and_unpickles_nothing(tmp_path):
    class Evidence:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    with served():
        with pytest.raises(em.ConfigError, match=r"no data root.*--data-root"):
            em.load(tmp_path / "x.npy", device=T0)
        with pytest.raises(em.ConfigError, match="--allow-code"):
            em.map_shards(print, Evidence(), device=T0)
    assert not os.listdir(tmp_path)
    with served(allow_code=True):
        em.map_shards(print, Evidence(), device=T0)
    assert os.listdir(tmp_path) == ["unpickled"]


def test_code_is_refused_where_strangers_could_send_it():
    with pytest.raises(em.ConfigError, match="--allow-code with --insecure"):
        em.Server(ALONE, allow_code=True, insecure=True)
    with pytest.raises(em.ConfigError, match="use True or False"):
        em.Server(ALONE, allow_code="no")


@pytest.mark.slow
def test_local_workers_find_the_clients_modules(tmp_path, monkeypatch):
    write_script(tmp_path, "def double(x): return 2 * x", "users_helpers.py")
    monkeypatch.syspath_prepend(tmp_path)
    with em.LocalCluster(1, allow_code=True) as cluster, em.connect(cluster):
        assert_same(em.map_shards(importlib.import_module("users_helpers").double, em.arange(2, device=T0)), [0, 2])


@pytest.mark.slow
@pytest.mark.parametrize(("command", "has_flags"), [("up", True), ("up", False), ("worker", True)])
def test_the_flags(tmp_path, command, has_flags):
    file = tmp_path / "cluster.json"
    words, ready = ["up", "-n", 1, "--cluster-file", file], b"ready"
    if command == "worker":
        file.write_text(f'{{"worker": ["{free_addresses(1)[0]}"]}}')
        words, ready = ["worker", "--cluster", file, "--job", "worker", "--task", 0], b"listening"
    with running(*EAGERMESH, *words, *["--data-root", "root", "--allow-code"] * has_flags, cwd=tmp_path) as process:
        assert any(ready in line for line in process.stdout)
        with em.connect(file):
            x = em.arange(3, device=T0)
            with pytest.raises(em.ConfigError, match="outside" if has_flags else "no data root"):
                em.save(tmp_path / "other", x)
            with contextlib.nullcontext() if has_flags else pytest.raises(em.ConfigError, match="--allow-code"):
                em.save(tmp_path / "root" / "x", em.map_shards(np.negative, x))
                assert_same(em.load(tmp_path / "root" / "x"), [0, -1, -2])
        process.terminate()
        process.wait()
