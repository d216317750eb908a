"""Reads what real TensorFlow writes, and compares with its own reader."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import eagermesh as em
from benchmarks.peers import PEERS
from tests.commands import finished

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]

NUMPY_NAMES = {"string": "object", "variant": "void"}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder, peer = tmp_path_factory.mktemp("tensorflow"), PEERS["tensorflow"]
    peer.install()
    result = finished(peer.python, Path(__file__).with_name("written_by_tensorflow.py"), folder, timeout=300)
    assert result.returncode == 0, result.stderr.decode()
    return folder


def assert_same(path, seen):
    reader = em.CheckpointReader(path)
    assert seen
    assert reader.get_variable_to_shape_map() == {name: tuple(each["shape"]) for name, each in seen.items()}
    dtypes = reader.get_variable_to_dtype_map()
    for name, expected in seen.items():
        assert dtypes[name].name == NUMPY_NAMES.get(expected["dtype"], expected["dtype"].removeprefix("q"))
        if expected["dtype"] != "variant":
            array = reader.get_tensor(name)
            assert (list(array.shape), array.dtype) == (expected["shape"], dtypes[name])
            if expected["dtype"] == "string":
                assert [item.hex() for item in array.flat] == expected["strings"]
            else:
                assert array.tobytes().hex() == expected["bytes"]


@pytest.mark.parametrize(
    "path", ["dtypes", "slices", "many", 'partitioned "é"', "managed", "limited", "variant", "saved_model"]
)
def test_every_tensor_is_what_tensorflow_reads(written, path):
    assert_same(written / path, json.loads((written / "seen.json").read_text())[path])


def test_a_copied_folder_whose_state_file_has_absolute_paths(written, tmp_path):
    copy = shutil.copytree(written / 'partitioned "é"', tmp_path / "copy")
    assert str(written) in (copy / "checkpoint").read_text()
    assert str(copy) in repr(em.CheckpointReader(copy))
    assert_same(copy, json.loads((written / "seen.json").read_text())['partitioned "é"'])


def test_sliced_strings_which_tensorflow_writes_but_cannot_read(written):
    assert em.CheckpointReader(written / "words").get_tensor("words").tolist() == [b"a", b"bc", b"", b"def"]


def test_an_iterator_s_state_is_refused_by_name(written):
    reader = em.CheckpointReader(written / "variant")
    (name,) = (name for name, dtype in reader.get_variable_to_dtype_map().items() if dtype == np.void)
    with pytest.raises(em.InvalidArgumentError, match=r"'iterator/.*has the dtype variant"):
        reader.get_tensor(name)
