"""Steps, damage, and saves that never finish."""

import functools
import itertools
import json
import os
import signal
import sys

import numpy as np
import pytest

import eagermesh as em
from eagermesh.client.checkpoint import directory
from tests.support import hosts
from tests.support.checkpoints import assert_same_tree, shards_in, state, steps_in
from tests.support.commands import ROOT, finished, write_script

save, restore, latest = em.checkpoint.save, em.checkpoint.restore, em.checkpoint.latest


def test_the_latest_step_is_the_one_saved_last(tmp_path):
    assert latest(tmp_path / "absent") is None
    with pytest.raises(FileNotFoundError, match="no checkpoint in"):
        restore(tmp_path)
    for step in (9, np.int64(10), 0):
        save(tmp_path, state(int(step)), step=step)
    assert latest(tmp_path) == restore(f"file://{tmp_path}/").step == 0
    assert_same_tree(restore(tmp_path, step=10).tree, state(10))
    assert restore(tmp_path).per_rank is None
    with pytest.raises(em.Error, match="has steps 0, 9, 10"):
        restore(tmp_path, step=5)


def test_keep_leaves_the_steps_saved_last(tmp_path):
    for step in (1, 2, 3, 3, 4):
        save(tmp_path, state(step), step=step, keep=2)
    assert steps_in(tmp_path) == [3, 4]
    save(tmp_path, state(0), step=0, keep=2)
    assert steps_in(tmp_path) == [0, 4]


def test_keep_removes_only_our_own_files(tmp_path):
    folder, elsewhere = tmp_path / "ours", tmp_path / "elsewhere"
    save(folder, state(1), step=1)
    elsewhere.mkdir()
    (folder / f"step-2-{'a' * 32}").symlink_to(elsewhere)
    others = [folder / "step-1.txt", folder / "step-0.manifest.json", elsewhere / "shard-00000.safetensors"]
    others.append(shards_in(folder)[0].with_name("notes"))
    for other in others:
        other.write_text("theirs")
    save(folder, state(3), step=3, keep=1)
    assert [other.read_text() for other in others] == ["theirs"] * 4
    assert not list(folder.glob("step-1-*/shard*"))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-1] + b"\x55", "fails its checksum"),
        (lambda data: data.replace(b"F64", b"I64"), "its header"),
        (lambda data: data[:-1], "bytes, not"),
        (lambda data: None, "it is missing"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, damage, words):
    save(tmp_path, state(1), step=1)
    (shard,) = shards_in(tmp_path)
    data = damage(shard.read_bytes())
    shard.write_bytes(data) if data else shard.unlink()
    with pytest.raises(em.Error, match=words) as caught:
        restore(tmp_path)
    assert str(shard) in str(caught.value)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text.replace('["seed",1]', '["seed",2]'), "manifest.json' is damaged: it fails its checksum"),
        (lambda text: text[:50], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: json.dumps({"format": "eagermesh-checkpoint", "version": 4}), r"version 4, .* upgrade"),
    ],
)
def test_an_unreadable_manifest_is_refused_and_its_shards_are_kept(tmp_path, damage, words):
    save(tmp_path, state(1), step=1)
    manifest = tmp_path / "step-1.manifest.json"
    manifest.write_text(damage(manifest.read_text()))
    with pytest.raises(em.Error, match=words):
        restore(tmp_path)
    save(tmp_path, state(2), step=2, keep=1)
    assert len(shards_in(tmp_path)) == 2


def test_a_save_that_another_overtakes_fails_rather_than_commit_lost_shards(tmp_path, monkeypatch):
    fill = directory.Folder.fill

    def overtaken(*arguments):
        monkeypatch.undo()
        save(tmp_path, state(2), step=1)
        fill(*arguments)

    monkeypatch.setattr(directory.Folder, "fill", overtaken)
    with pytest.raises(em.Error, match="only one save may run"):
        save(tmp_path, state(1), step=1)
    assert_same_tree(restore(tmp_path).tree, state(2))
    assert steps_in(tmp_path) == [1]


def test_all_is_durable_before_the_commit_and_the_commit_before_any_removal(tmp_path, monkeypatch):
    save(tmp_path, state(1), step=1)
    (old,), events = shards_in(tmp_path), []

    def noting(name, real, target, *rest):
        events.append((name, os.readlink(f"/proc/self/fd/{target}") if name == "fsync" else target))
        real(target, *rest)

    for name in ("fsync", "replace", "remove"):
        monkeypatch.setattr(os, name, functools.partial(noting, name, getattr(os, name)))
    save(tmp_path, state(2), step=1)
    (new,) = shards_in(tmp_path)
    commit = events.index(("replace", f"{new.parent}.pending"))
    assert {("fsync", str(path)) for path in (new, new.parent, f"{new.parent}.pending", tmp_path)} <= {*events[:commit]}
    assert ("fsync", str(tmp_path)) in events[commit : events.index(("remove", str(old)))]


KILLS = """
    import itertools, os, signal, sys
    import eagermesh as em
    from tests.support.checkpoints import state

    root, step = sys.argv[1], int(sys.argv[2])

    def die_at(moment):
        calls = itertools.count()

        def watch(frame, event, function):
            touches_files = getattr(function, "__name__", "") in "open write fsync mkdir replace remove rmdir".split()
            if event == "c_call" and touches_files and next(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.setprofile(watch)

    for moment in itertools.count():
        em.checkpoint.save(f"{root}/{moment}", state(1), step=1)
        if not os.fork():
            die_at(moment)
            em.checkpoint.save(f"{root}/{moment}", state(2), step=step, keep=1)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.wait()[1])
        print(status, flush=True)
        if status != -signal.SIGKILL:
            break
"""


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 2], ids=["same step", "next step"])
def test_a_kill_before_any_file_operation_leaves_a_whole_checkpoint(tmp_path, step):
    script = write_script(tmp_path, KILLS)
    result = finished(sys.executable, script, tmp_path, step, env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True)
    *killed, last = map(int, result.stdout.split())
    assert (set(killed), last) == ({-signal.SIGKILL}, 0)
    seeds = []
    for moment in range(len(killed)):
        folder = tmp_path / str(moment)
        tree = restore(folder).tree
        assert_same_tree(tree, state(tree["seed"]))
        seeds.append(tree["seed"])
        save(folder, state(3), step=3, keep=1)
        assert steps_in(folder) == [3]
    assert [seed for seed, _ in itertools.groupby(seeds)] == [1, 2]


FILLS = """
    import os, sys
    from pathlib import Path
    import numpy as np
    import eagermesh as em
    from tests.support.checkpoints import assert_same_tree, state, steps_in

    folder = Path(sys.argv[1])
    em.checkpoint.save(folder, state(1), step=1)
    for step in (1, 2):
        for too_big in (np.zeros(1 << 20), {"w": np.zeros(9), "text": "x" * (1 << 20)}):
            try:
                em.checkpoint.save(folder, too_big, step=step, keep=1)
            except em.ResourceExhaustedError as error:
                print(error)
            assert_same_tree(em.checkpoint.restore(folder).tree, state(1))
            assert steps_in(folder) == [1]
    em.checkpoint.save(folder, state(2), step=2)
"""


@pytest.mark.slow
def test_a_full_disk_leaves_the_previous_checkpoint_whole(tmp_path):
    hosts.require("mount", "mount")
    (disk := tmp_path / "disk").mkdir()
    on_small_disk = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=256k none "$3" && exec "$@"', "sh"]
    command = [*on_small_disk, sys.executable, write_script(tmp_path, FILLS), disk]
    result = finished(*command, env={**os.environ, "PYTHONPATH": str(ROOT)}, text=True)
    assert result.returncode == 0, result.stderr
    assert [result.stdout.count(words) for words in ("make room", ".safetensors'", ".pending'")] == [4, 2, 2]
