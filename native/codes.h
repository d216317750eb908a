/* Written from codes.py by `make codes`. Do not edit. */
#pragma once

#define HERE (-1)

enum {
    BOOL = 0,
    INT8 = 1,
    INT16 = 2,
    INT32 = 3,
    INT64 = 4,
    UINT8 = 5,
    UINT16 = 6,
    UINT32 = 7,
    UINT64 = 8,
    FLOAT16 = 9,
    BFLOAT16 = 10,
    FLOAT32 = 11,
    FLOAT64 = 12,
    COMPLEX64 = 13,
    COMPLEX128 = 14,
    DTYPE_COUNT = 15
};

enum {
    SUM = 0,
    MEAN = 1,
    PROD = 2,
    MIN = 3,
    MAX = 4,
    BAND = 5,
    BOR = 6,
    BXOR = 7,
    MINLOC = 8,
    MAXLOC = 9,
    MINLOC_INTEGER = 10,
    MAXLOC_INTEGER = 11,
    REDUCTION_COUNT = 12
};

enum {
    INPUT = 0,
    OUTPUT = 1,
    SCRATCH = 2,
    ATTACHED = 3,
    OWN_WINDOW = 4,
    PEER_WINDOW = 5,
    SPACE_COUNT = 6
};

enum {
    SEND = 0,
    RECEIVE = 1,
    AWAIT = 2,
    COPY = 3,
    REDUCE = 4,
    CONFIRM = 5,
    FILL = 6,
    ACTION_COUNT = 7
};

enum {
    INTEGER_TAG = 0,
    TEXT_TAG = 1,
    FAREWELL_TAG = 2,
    TAG_KIND_COUNT = 3
};

enum {
    PASSING = 0,
    LASTING = 1,
    LAST = 2,
    LOSS = 3,
    ADDRESSED = 4,
    FRAMING_COUNT = 5
};

enum {
    SENT = 0,
    RECEIVED = 1,
    BYTE_TALLY_COUNT = 2
};

enum {
    CALLS = 0,
    NANOSECONDS_WAITED = 1,
    CALL_TALLY_COUNT = 2
};
