"""Stands in for a container engine: runs deploy/Dockerfile's own steps, and commands in what they install.

This machine's /usr and Python stand in for the base image, so the steps that change the base are left out.
"""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.commands import LIMIT_SECS, ROOT, finished, running
from tests.support.hosts import require, separate_hosts
from tests.support.processes import wait_until

DEPLOY = ROOT / "deploy"
_BASE = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/sys", sys.base_prefix]
_BASE_PATH = f"{sys.base_prefix}/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CHANGES_TO_THE_BASE = ("apt-get ", "useradd ")
_DIE_WITH_PARENT = ["setpriv", "--pdeathsig=KILL"]


def _isolated(folder, command, readable, writable=(), scratch=(), read_only=False):
    """Makes `command` process 1 under a new root. `readable` and `writable` map paths there to paths here."""
    root = folder / "root"
    root.mkdir()
    base = {path: path for path in _BASE if os.path.exists(path)}
    steps = [["mount", "-t", "tmpfs", "-o", "mode=755", "root", root]]
    for path, kind in [("/proc", "proc"), *((path, "tmpfs") for path in scratch)]:
        steps += [["mkdir", "-p", f"{root}{path}"], ["mount", "-t", kind, kind, f"{root}{path}"]]
    devices = {path: path for path in ("/dev/null", "/dev/urandom")}
    for mode, mounts in [("ro", base | readable), ("rw", devices | dict(writable))]:
        for path, source in mounts.items():
            target = Path(f"{root}{path}")
            steps += [["mkdir", "-p", target]] if os.path.isdir(source) else [["install", "-D", "/dev/null", target]]
            steps += [["mount", "-o", f"bind,{mode}", source, target]]
    steps += [["ln", "-s", "/proc/self/fd", f"{root}/dev/fd"]]  # as the OCI runtime specification asks
    if read_only:
        steps += [["mount", "-o", "remount,bind,ro", root]]
    steps += [["exec", "chroot", root, *command]]
    # Until the chroot, /proc is the test's own, and so gives the process id that the test can signal.
    script = ["umask 022", f"read pid _ </proc/self/stat; echo $pid >{shlex.quote(str(folder / 'pid'))}"]
    script += [shlex.join(map(str, step)) for step in steps]
    return [*_DIE_WITH_PARENT, "unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", "\n".join(script)]


def copy_build_context(source, destination):
    """The last pattern that matches a file, or a folder above it, decides."""
    kept = set()
    for line in (DEPLOY / "Dockerfile.dockerignore").read_text().splitlines():
        if line.startswith("!"):
            matches = source.glob(line[1:])
            kept |= {path for match in matches for path in [match, *match.rglob("*")] if path.is_file()}
        elif not line.startswith("#"):
            pattern = line.removeprefix("**/")
            depth = None if line.startswith("**/") else 1
            kept = {p for p in kept if not any(Path(n).match(pattern) for n in p.relative_to(source).parts[:depth])}
    for path in kept:
        target = destination / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)


def instructions():
    from dockerfile_parse import DockerfileParser

    with open(DEPLOY / "Dockerfile", "rb") as file:
        steps = DockerfileParser(fileobj=file).structure
    return [(step["instruction"], step["value"]) for step in steps if step["instruction"] != "COMMENT"]


@dataclass
class Image:
    files: dict
    env: dict
    user: str
    entrypoint: list


def build_image(folder):
    require("mount", "setpriv", "chroot")
    steps = instructions()
    last = dict(steps)
    (context,) = [value.split()[1] for name, value in steps if name == "COPY" and value.startswith(". ")]
    _, built, installed = last["COPY"].split()
    copy_build_context(ROOT, folder / "context")
    (folder / "built").mkdir()
    script = [value for name, value in steps if name == "RUN" and not value.startswith(_CHANGES_TO_THE_BASE)]
    pip_settings = {path: path for path in ["/etc", os.path.expanduser("~"), *map(str, Path("/opt").glob("*"))]}
    writable = {context: folder / "context", built: folder / "built"}
    command = ["env", f"PATH={_BASE_PATH}", "sh", "-c", " && ".join(script)]
    result = finished(*_isolated(folder, command, pip_settings, writable, ["/tmp"]), text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    env = dict(pair.replace("$PATH", _BASE_PATH).split("=") for pair in last["ENV"].split())
    return Image({installed: folder / "built"}, env, last["USER"], json.loads(last["ENTRYPOINT"]))


@dataclass
class Spec:
    """What a Compose service or a pod asks of the engine."""

    args: list
    env: dict
    read_only: bool
    files: dict = field(default_factory=dict)  # text by path
    scratch: list = field(default_factory=list)


class Container:
    def __init__(self, process, folder):
        self._process = process
        self._folder = folder

    @property
    def output(self):
        return (self._folder / "output").read_text()

    @property
    def pid(self):
        return int((self._folder / "pid").read_text())

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self._process.poll() is not None, LIMIT_SECS)
        assert text in self.output

    def wait(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(LIMIT_SECS)
        raise AssertionError(f"the container is still running:\n{self.output}")

    def result(self):
        assert self.wait() == 0, self.output
        return self.output

    def stop(self):
        os.kill(self.pid, signal.SIGTERM)
        return self.wait()


class Engine:
    """Each container has no capabilities and no /dev/shm, and knows only the names that were published."""

    def __init__(self, image, hosts, cleanup):
        self.hosts = hosts
        self._image = image
        self._cleanup = cleanup
        self._folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="eagermesh-test-")))
        self.publish({})
        (self._folder / "hosts").chmod(0o644)

    def publish(self, ips_by_name):
        (self._folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in ips_by_name.items()))

    def start(self, host, spec):
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        readable = self._image.files | {"/etc/hosts": self._folder / "hosts"}
        for number, (path, text) in enumerate((spec.files | {"/etc/nsswitch.conf": "hosts: files\n"}).items()):
            readable[path] = folder / str(number)
            readable[path].write_text(text)
            readable[path].chmod(0o644)
        user, group = self._image.user.split(":")
        command = [*_DIE_WITH_PARENT, f"--reuid={user}", f"--regid={group}", "--clear-groups", "--no-new-privs"]
        command += ["--bounding-set=-all", "env", "--ignore-environment"]
        command += [f"{name}={value}" for name, value in (self._image.env | spec.env).items()]
        command += [*self._image.entrypoint, *spec.args]
        command = _isolated(folder, command, readable, scratch=spec.scratch, read_only=spec.read_only)
        with open(folder / "output", "w") as output:
            process = running(*self.hosts.prefix(host), *command, stdout=output, stderr=output)
            return Container(self._cleanup.enter_context(process), folder)


@contextlib.contextmanager
def engine_with(image, host_count):
    with separate_hosts(host_count) as hosts, contextlib.ExitStack() as cleanup:
        yield Engine(image, hosts, cleanup)
