"""Runs tests whose ranks are threads of one process under TSan, and prints each race that it reports."""

import sys
import tempfile
from pathlib import Path

from tests.fuzz import sanitized

_TESTS = [
    "tests/collectives/calls/test_calls.py",
    "tests/collectives/calls/test_containers.py",
    "tests/collectives/messages/test_messages.py",
    "tests/collectives/state/test_endings.py",
    "tests/collectives/transports/test_shared_arrays.py",
    "tests/links/test_tls_records.py",
]


def main():
    library = sanitized.build(sanitizer=sanitized.THREADS)
    with tempfile.TemporaryDirectory() as folder:
        # TSan cannot see how Python, gRPC and NumPy order their own threads, since they are not built with it.
        options = f"ignore_noninstrumented_modules=1:report_signal_unsafe=0:exitcode=0:log_path={folder}/report"
        pytest = ["-m", "pytest", "-q", "-m", "not slow", "-p", "no:cacheprovider", *(sys.argv[1:] or _TESTS)]
        run = sanitized.run_python(library, *pytest, sanitizer=sanitized.THREADS, TSAN_OPTIONS=options)
        reports = "".join(path.read_text() for path in Path(folder).iterdir())
    print(run.stdout, reports, sep="\n")
    return bool(run.returncode or reports)


if __name__ == "__main__":
    sys.exit(main())
