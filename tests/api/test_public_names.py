import ast
import subprocess
import sys
from pathlib import Path

import pytest

import eagermesh as em


def test_type_checkers_see_exactly_the_names_that_load():
    stub = ast.parse(Path(em.__file__).with_suffix(".pyi").read_text())
    declared = {
        alias.asname: getattr(__import__(node.module, fromlist=[alias.name]), alias.name)
        for node in stub.body
        for alias in node.names
    }
    assert sorted(declared) == dir(em)
    assert all(getattr(em, name) is value for name, value in declared.items())


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'conect'"):
        _ = em.conect


def test_importing_the_package_loads_nothing_heavy():
    script = "import sys, eagermesh; print(sorted({'grpc', 'numpy', 'rich'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
