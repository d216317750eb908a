"""The numbers that Python and the native module must agree on. After a change, `make codes` rewrites codes.h."""

from enum import IntEnum

from eagermesh.core.dtypes import DTYPES
from eagermesh.core.telemetry import metrics

HERE = -1  # in place of a rank, in a plan
# A reduction's code is its position. The last four work on pairs: see `arithmetic.PAIR`.
REDUCTIONS: tuple[str, ...] = ("sum", "mean", "prod", "min", "max", "band", "bor", "bxor")
REDUCTIONS += ("minloc", "maxloc", "minloc_integer", "maxloc_integer")


class Space(IntEnum):
    """Where a plan's step finds its bytes."""

    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2
    ATTACHED = 3  # indexed by rank
    OWN_WINDOW = 4  # memory that this rank shares with one peer, by that peer's rank
    PEER_WINDOW = 5  # the same peer's own


class Action(IntEnum):
    """What a plan's step does."""

    SEND = 0
    RECEIVE = 1
    AWAIT = 2
    COPY = 3
    REDUCE = 4
    CONFIRM = 5  # that the peer was still in this call when its memory was read
    FILL = 6  # its target with one byte, which stands in place of the peer


class TagKind(IntEnum):
    """What follows a message's header."""

    INTEGER_TAG = 0
    TEXT_TAG = 1
    FAREWELL_TAG = 2


class Framing(IntEnum):
    """How a notice travels through a large group."""

    PASSING = 0  # to every rank
    LASTING = 1  # the same, and again over every link that opens later
    LAST = 2  # the same, from a rank that is leaving, so that the end of its links is no loss
    LOSS = 3  # the same, about its subject. A rank that has heard of that loss does not report it again
    ADDRESSED = 4  # to its subject alone


def c_header() -> str:
    enums = {
        "DTYPE": {dtype.name: code for code, dtype in enumerate(DTYPES)},
        "REDUCTION": {name: code for code, name in enumerate(REDUCTIONS)},
        "SPACE": {each.name: each.value for each in Space},
        "ACTION": {each.name: each.value for each in Action},
        "TAG_KIND": {each.name: each.value for each in TagKind},
        "FRAMING": {each.name: each.value for each in Framing},
        "BYTE_TALLY": {"SENT": metrics.SENT, "RECEIVED": metrics.RECEIVED},
        "CALL_TALLY": {"CALLS": metrics.CALLS, "NANOSECONDS_WAITED": metrics.NANOSECONDS_WAITED},
    }
    lines = ["/* Written from codes.py by `make codes`. Do not edit. */", "#pragma once", "", f"#define HERE ({HERE})"]
    for name, codes in enums.items():
        members = [f"    {member.upper()} = {code}," for member, code in codes.items()]
        lines += ["", "enum {", *members, f"    {name}_COUNT = {len(codes)}", "};"]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(c_header(), end="")
