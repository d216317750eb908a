"""Runs fuzzers in turn, in a Python that has the sanitized module. A case depends only on its name."""

import faulthandler
import itertools
import random
import sys
import time
from collections import Counter
from pathlib import Path

from tests.fuzz import bundles, engines, entry_points, messages, parsers, records, relays, sanitized, sessions

_HANG_SECS = 60

FUZZERS = {
    fuzzer.__name__: fuzzer
    for fuzzer in [
        *[entry_points.calls, engines.plans, engines.openings, messages.frames, messages.offers, messages.rings],
        bundles.large_openings,
        relays.relayed_frames,
        *[parsers.object_bytes, parsers.notes, parsers.op_frames, records.op_records, records.answer_records],
        sessions.tls_streams,
    ]
}


def run_case(case):
    faulthandler.dump_traceback_later(_HANG_SECS, exit=True)
    return FUZZERS[case.partition("/")[0]](random.Random(case))


def fuzz(name, seed, seconds, marker):
    """The marker file names the case under way, since a sanitizer ends the process at once."""
    outcomes, end = Counter(), time.monotonic() + seconds
    for index in itertools.count():
        marker.write_text(case := f"{name}/{seed}/{index}")
        outcomes[run_case(case)] += 1
        if time.monotonic() > end:
            break
    print(f"{name}: {outcomes.total()} cases ({', '.join(f'{n} {what}' for what, n in outcomes.most_common())})")


if __name__ == "__main__":
    sanitized.require_loaded()
    match sys.argv[1:]:
        case [case]:
            print(f"{case}: {run_case(case)}")
        case [name, seed, seconds, marker]:
            fuzz(name, seed, float(seconds), Path(marker))
