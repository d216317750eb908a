"""Generates the stubs of every .proto file in this folder. With --check, only says whether they are current.

Stubs refuse a runtime older than their generator, so the generator is the oldest that pyproject.toml allows,
and lives in an environment of its own.
"""

import argparse
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

TOOLS = ["grpcio-tools==1.71.0", "grpcio==1.71.0", "protobuf==5.29.4", "mypy-protobuf==3.6.0"]

PROTOS = Path(__file__).resolve().parent
ENVIRONMENT = PROTOS.parent / "build" / "protoc"


def install_tools() -> None:
    stamp = ENVIRONMENT / "tools.txt"
    wanted = "\n".join([*TOOLS, str(ENVIRONMENT)])  # scripts in an environment break when it moves
    if not stamp.exists() or stamp.read_text() != wanted:
        venv.create(ENVIRONMENT, clear=True, symlinks=True, with_pip=True)
        pip = [str(ENVIRONMENT / "bin/python"), "-m", "pip", "--disable-pip-version-check", "--quiet"]
        subprocess.run([*pip, "install", *TOOLS], check=True)
        stamp.write_text(wanted)


def stubs_in(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.glob("*_pb2*")}


def generate() -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        command = [
            *(str(ENVIRONMENT / "bin/python"), "-m", "grpc_tools.protoc", "-Ieagermesh/protos=protos"),
            *(f"--plugin={ENVIRONMENT}/bin/protoc-gen-{plugin}" for plugin in ("mypy", "mypy_grpc")),
            *(f"--{output}_out={scratch}" for output in ("python", "grpc_python")),
            *(f"--{output}_out=quiet:{scratch}" for output in ("mypy", "mypy_grpc")),
            *(f"eagermesh/protos/{path.name}" for path in sorted(PROTOS.glob("*.proto"))),
        ]
        if subprocess.run(command, cwd=PROTOS.parent).returncode:
            sys.exit("protoc failed")
        return stubs_in(Path(scratch, "eagermesh", "protos"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if a stub is out of date")
    check = parser.parse_args().check
    install_tools()
    current, wanted = stubs_in(PROTOS), generate()
    stale = sorted(name for name in current.keys() | wanted.keys() if current.get(name) != wanted.get(name))
    if check and stale:
        sys.exit(f"out of date: {', '.join(stale)}; run `make protos`")
    for name in stale:
        if name in wanted:
            (PROTOS / name).write_bytes(wanted[name])
        else:
            (PROTOS / name).unlink()


if __name__ == "__main__":
    main()
