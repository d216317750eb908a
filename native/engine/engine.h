/* An engine runs one collective at a time over one lane to each peer: the opening, then the plan. */
#pragma once
#include "engine/call.h"
#include "lane/wait.h"

#define LONGEST_RECORD ((size_t)64 << 20)
#define LONGEST_BUNDLE ((size_t)1 << 30)
#define REMEMBERED_CALLS 1024

/* A record is what one rank says in an opening: this header, the signature padded to 16 bytes, and an attachment. */
typedef struct {
    uint32_t size, signature_size, number, group;
} Header;

/* In a large group, a record's body is a bundle of these, each followed by its signature and its attachments. */
typedef struct {
    uint32_t first, count, signature_size, attachment_size;
} Run;

/* Where one of a rank's arrays lies. A call with a direct plan attaches these: two counts, then one for each array. */
typedef struct {
    uint64_t address, size;
    int64_t arena_offset; /* or -1 */
} Exposure;

typedef struct {
    char *start;
    size_t capacity;
} Buffer;

/* One direction of one lane, in one round of the opening. */
typedef struct {
    int peer, count;
    bool sends, ends_round;
    int *ranks; /* whose records travel */
    int finished;
    size_t done;
} Leg;

typedef struct {
    char *start;
    size_t size;
} Span;

typedef struct {
    Span signature, attachment;
} Statement;

typedef struct Remembered Remembered;

typedef struct {
    PyObject_HEAD
    int rank, size;
    uint32_t group;
    PyObject *lane_objects;
    Lane **lanes; /* by rank, with NULL for this one, and for those of a large group that no plan has needed */
    int unlinked; /* how many of the latter there are */
    Leg *legs;
    int leg_count;
    FileIdentity arena; /* of this rank's shared arrays */
    PyObject *on_wait, *on_miss, *on_failure, *on_unlinked;

    Buffer *records, spare, scratch, staging, workspace;
    Statement *statements; /* where ranks swap bundles: what each said, within this rank's record */
    Need *needs;
    struct pollfd *sockets;
    struct iovec *parts;
    Remembered *remembered[REMEMBERED_CALLS];

    unsigned long long number, finished; /* of the latest call to begin, and the latest to leave nothing undone */
    int claims; /* by Python: while there are any, every call goes there */
    char busy, running, failed;
    unsigned long busy_thread; /* while `busy`: who makes the repeated call, */
    PyObject *busy_name;       /* and its name, which is borrowed */
    char overlapped;              /* another thread's call has overlapped, so a result may belong to that one */
    PyObject *callback;        /* a dict whose keys are the threads that are inside a future's callback, or NULL */

    bool has_traded_windows; /* an odd number of times */

    /* The call in progress. */
    Call *call;
    PyObject *timeout;
    PyObject *tally; /* of its kind, or NULL */
    Span *arrays[2]; /* inputs and outputs */
    int array_counts[2];
    size_t shift; /* how far the plan's loop has moved along them */
    PyThreadState *thread; /* while the GIL is released */
    unsigned long caller;  /* the same thread, as Python names it */
    int64_t began, next_tick;
    const char *fault;
} Engine;

extern PyTypeObject EngineType, CollectiveMethodType;

/* The arguments of a group's `issue`, which is `Engine.call`. */
enum { KIND, VARIANT, ARGUMENT, OUT, NAME, TIMEOUT, ARGUMENT_COUNT };

typedef enum { FAILED = -1, DONE, DISAGREED } Outcome;

static inline Header *header_of(const Engine *engine, int rank) { return (Header *)engine->records[rank].start; }

static inline Span signature_of(const Engine *engine, int rank)
{
    if (engine->statements)
        return engine->statements[rank].signature;
    return (Span){(char *)(header_of(engine, rank) + 1), header_of(engine, rank)->signature_size};
}

static inline Span attachment_of(const Engine *engine, int rank)
{
    if (engine->statements)
        return engine->statements[rank].attachment;
    Header *header = header_of(engine, rank);
    size_t offset = sizeof *header + round_up(header->signature_size, 16);
    return (Span){(char *)header + offset, header->size - offset};
}

/* engine.c. Functions that return false have set `fault`, or a Python exception. */
bool fail(Engine *engine, const char *fault);
bool reserve(Engine *engine, Buffer *buffer, size_t size);
void release_gil(Engine *engine);
bool keep_going(Engine *engine);
bool wait_for(Engine *engine, Stall *stall, int need_count);
bool lose(Engine *engine, int rank);
Outcome perform(Engine *engine, Call *call, PyObject *timeout, bool continues);
PyObject *list_records(Engine *engine);

/* linking.c */
bool link_peers(Engine *engine, const Plan *plan);

/* opening.c */
Outcome open_call(Engine *engine);
int read_legs(Engine *engine, PyObject *rounds);

/* bundles.c */
bool bundle_own_record(Engine *engine);
bool merge_bundle(Engine *engine, int peer);
Outcome unpack_bundle(Engine *engine);

/* steps.c */
bool run_early_steps(Engine *engine);
bool run_plan(Engine *engine);

/* shortcut.c */
PyObject *engine_call(Engine *engine, PyObject *const *args, Py_ssize_t count);
PyObject *engine_remember(Engine *engine, PyObject *args);
void forget_all(Engine *engine);
