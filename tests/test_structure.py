"""Rules of the source tree that neither ruff nor import-linter can state."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ("api", "core", "native", "links", "collectives", "server", "client", "deploy")
SOURCES = sorted(path for layer in LAYERS for path in (ROOT / layer).rglob("*.py"))

# Names of Python, NumPy and PyTorch that have no plain counterpart.
FOREIGN = {"_getframe", "_current_frames", "_get_running_loop", "_exit", "_C", "_rendezvous_handlers", "_ARRAY_API"}
FOREIGN |= {"_replace", "_asdict", "_make", "_fields", "_release_save", "_acquire_restore"}
FOREIGN |= {"_condition", "_done_callbacks", "_invoke_callbacks", "_waiters"}
FOREIGN |= {"_reset_state"}
# These work on the insides of PyTorch and of cryptography, so there only a name that we define somewhere is ours.
ADAPTERS = ("client/pytorch/", "links/tls/openssl.py")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_and_used(source):
    defined, used = set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and isinstance(node.value, ast.Name) and node.value.id == "self"
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("eagermesh"):
            used.update(alias.name for alias in node.names)
    return defined, used


def borrowed_private_names(source):
    """The underscore names that a module uses and does not itself define."""
    defined, used = defined_and_used(source)
    return sorted(filter(is_private, used - defined - FOREIGN))


@pytest.mark.parametrize("source", ["other._secret", "other._secret = 1", "from eagermesh.core import _secret"])
def test_a_borrowed_name_is_found(source):
    assert borrowed_private_names(source) == ["_secret"]


def test_no_module_uses_the_underscore_names_of_another():
    found = {str(path.relative_to(ROOT)): borrowed_private_names(path.read_text()) for path in SOURCES}
    ours = {name for path in SOURCES for name in defined_and_used(path.read_text())[0]}
    found |= {path: sorted(ours.intersection(names)) for path, names in found.items() if path.startswith(ADAPTERS)}
    assert not {path: names for path, names in found.items() if names}


def test_every_folder_says_what_it_holds_and_may_import():
    folders = [path for path in SOURCES if path.name == "__init__.py" and path.parent.name != "api"]
    assert not [path for path in folders if "import" not in (ast.get_docstring(ast.parse(path.read_text())) or "")]
