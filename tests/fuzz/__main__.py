"""Fuzzes the native module and the parsers under ASan and UBSan, and runs some ordinary tests there too."""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

from tests.fuzz import sanitized
from tests.fuzz.cases import FUZZERS

_AT_ONCE = 2
_TESTS = [
    "tests/fuzz/test_findings.py",
    "tests/collectives/calls/test_containers.py",
    "tests/collectives/messages/test_messages.py",
    "tests/collectives/transports/test_shared_memory.py",
    "tests/links/test_tls_records.py",
    "tests/client/tensors/test_call_sites.py",
    "tests/server/worker/test_records.py",
]
# A file, a line of it, a faulty line, and the fuzzer that must notice.
_PLANTS = [
    ("engine/fusion.c", "size += 2 + PyArray_NDIM", "size += 0 + PyArray_NDIM", "calls"),
    ("engine/opening.c", "reserve(engine, record, header->size)", "true", "openings"),
    ("remote/answers.c", "if (size > LONGEST_ANSWER)", "if (size > 9 * LONGEST_ANSWER)", "op_records"),
]
_PLANT_SECS = 120  # a run ends as soon as it finds the fault


def _fuzz(library, name, seed, seconds):
    with tempfile.NamedTemporaryFile("r") as marker:
        run = sanitized.run_python(library, "-m", "tests.fuzz.cases", name, seed, seconds, marker.name)
        if run.returncode:
            return False, f"{run.stdout}{name} failed. To repeat it: python -m tests.fuzz --case {marker.read()}"
    return True, run.stdout.splitlines()[-1]


def _find_planted(file, line, faulty, name):
    source = (sanitized.SOURCES / file).read_text()
    assert source.count(line) == 1, f"{file} no longer has one {line!r} to plant a fault in"
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, Path(file).name)).write_text(source.replace(line, faulty))
        passed, output = _fuzz(sanitized.build([copy]), name, 0, _PLANT_SECS)
    if passed or "ERROR: AddressSanitizer" not in output or f"{copy.name}:" not in output:
        return False, f"{output}\n{name} missed the overflow planted in a copy of {file}"
    return True, f"{name} found the overflow planted in a copy of {file}"


def _test(library):
    # A sanitizer's report would be lost with pytest's capture of descriptors.
    options = ["-q", "-m", "not slow", "--capture=sys", "-p", "no:cacheprovider"]
    run = sanitized.run_python(library, "-m", "pytest", *options, *_TESTS)
    return not run.returncode, run.stdout if run.returncode else f"tests: {run.stdout.splitlines()[-1]}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seconds", type=float, default=33, help="the time that the fuzzers share")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", help="repeat one case, as a failure names it")
    options = parser.parse_args()
    library = sanitized.build()
    if options.case:
        run = sanitized.run_python(library, "-m", "tests.fuzz.cases", options.case)
        print(run.stdout, end="")
        return bool(run.returncode)
    jobs = [
        partial(_test, library),
        *(partial(_fuzz, library, name, options.seed, options.seconds / len(FUZZERS)) for name in FUZZERS),
        *(partial(_find_planted, *plant) for plant in _PLANTS),
    ]
    failures = 0
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for ended in as_completed([pool.submit(job) for job in jobs]):
            passed, output = ended.result()
            print(output, flush=True)
            failures += not passed
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
