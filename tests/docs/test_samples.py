import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.pages import PAGES, ROOT, Sample, read, samples

SAMPLE_SECS = 90


def run_samples(text: str, folder: Path, *, interop: bool) -> None:
    (folder / "examples").symlink_to(ROOT / "examples")
    for sample in samples(text):
        if sample.language == "python":
            (folder / (sample.file or "sample.py")).write_text(sample.code, encoding="utf-8")
        if sample.runs and (interop or not sample.interop):
            status, output = run(command_of(sample), folder)
            assert status == 0, f"the sample at line {sample.line} ended with status {status}:\n{output}"


def command_of(sample: Sample) -> list[str]:
    if sample.shell:
        return ["sh", "-e", "-c", sample.code]
    launcher = ["-m", "eagermesh", "run", "-n", str(sample.tasks)] if sample.tasks else []
    return [sys.executable, *launcher, sample.file or "sample.py"]


def run(command: list[str], folder: Path) -> tuple[int | None, str]:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    log = folder.parent / f"{folder.name}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            # With a TMPDIR of its own, `eagermesh status` finds no job but the page's.
            env={**os.environ, "PATH": path, "TMPDIR": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        status = process.wait(SAMPLE_SECS)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return status, log.read_text(errors="replace")


def pages_that_run(*, interop: bool) -> list:
    return [
        pytest.param(page, interop, id=page.stem + "-interop" * interop, marks=mark)
        for page in PAGES
        for mark in [pytest.mark.interop if interop else pytest.mark.slow]
        if any(sample.runs and sample.interop == interop for sample in samples(read(page)))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_python_sample_compiles(page):
    for sample in samples(read(page)):
        if sample.language == "python":
            compile(sample.code, str(page), "exec")


@pytest.mark.parametrize(("page", "interop"), pages_that_run(interop=False) + pages_that_run(interop=True))
def test_samples_run(page, interop, tmp_path):
    run_samples(read(page), tmp_path, interop=interop)


def test_a_broken_continuation_is_reported_at_its_line_of_the_page(tmp_path):
    page = "# Title\n```python\nx = 1\n```\nText.\n<!-- sample: continues -->\n```python\nassert x == 2\n```\n"
    with pytest.raises(AssertionError, match=r"(?s)status 1.*line 8, in <module>\s+assert x == 2"):
        run_samples(page, tmp_path, interop=False)


@pytest.mark.parametrize("comment", ["<!-- sample: skip -->\n", "<!-- sample: fragment -->\nText.\n"])
def test_a_comment_that_would_have_no_effect_is_refused(comment):
    with pytest.raises(ValueError, match="sample"):
        samples(f"{comment}```python\nx = 1\n```\n")
