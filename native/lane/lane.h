/* A lane is an ordered stream of bytes each way between two ranks: a socket, or two rings in shared memory.
 *
 * A ring carries frames. Each frame has a slot, whose sequence number is written last. A short frame lies in its
 * slot, so that it costs the reader one cache miss; a longer one lies in the ring's body. The socket of a pair
 * of rings is only a bell that wakes a sleeping peer. After each ring lies a window of the same size, which plans
 * use as they like. */
#pragma once
#include "lane/session.h"

#define SLOT_COUNT 128
#define SLOT_BYTES 120
#define RING_HEAD_BYTES (20 << 10)
#define OFFER UINT32_MAX /* in place of a frame's length: see offer.c */
#define LONGEST_FRAME ((size_t)32 << 10)

typedef struct {
    _Atomic uint32_t sequence, length;
    char bytes[SLOT_BYTES];
} Slot;

/* Every write by the ring's writer into its reader's process goes through this iovec. See reach.c. */
typedef struct {
    void *start;
    _Atomic size_t length;
    _Atomic pid_t thread;
} Gate;

enum { AWAKE, ON_BELL, ON_FUTEX };

typedef struct {
    Slot slots[SLOT_COUNT];
    _Alignas(128) _Atomic uint64_t slots_read, bytes_read;
    _Alignas(128) _Atomic uint32_t reader_sleeps, writer_sleeps;
    _Atomic int writer_cpu;
    _Alignas(128) Gate gate;
    /* Bytes that the writer took from the reader's arrays, and put there, which the reader has yet to count. */
    _Alignas(128) _Atomic uint64_t taken, given;
} Ring;

typedef struct {
    uint64_t slots, bytes;
    size_t within_frame;
    bool skips_byte; /* the ending of a message that was taken before it came */
} Position;

typedef struct {
    PyObject_HEAD
    PyObject *weak_references;
    int socket;
    Session *session; /* if the socket carries TLS */
    int users;   /* calls that use the lane without the GIL; closing waits for them */
    bool closed; /* by this side */
    /* One thread may read a lane while another writes it, and both look at the atomic fields. */
    _Atomic bool ended; /* by the peer, or by an error: nothing more will arrive, or leave */
    _Atomic int error;
    char reading, writing; /* set from Python while it has a message under way or in store */

    Ring *in, *out;
    char *segment;
    size_t ring_bytes;
    Position read, written, freed;
    uint64_t slots_reported, bytes_reported;
    bool must_signal;
    _Atomic bool is_unreachable; /* the peer could not take an offer */
    pid_t own_pid, pid; /* the second is the peer's, if its memory can be reached */
    char *arena; /* the peer's shared arrays, mapped only as far as calls have needed */
    size_t arena_bytes, arena_file_bytes;

    char *lookahead; /* saves a socket one system call for each short message */
    size_t lookahead_start, lookahead_end;

    int64_t crowded_until; /* see await_bytes */

    PyObject *tally; /* of bytes, or NULL */
} Lane;

extern PyTypeObject LaneType;

static inline size_t half_segment(size_t ring_bytes) { return RING_HEAD_BYTES + 2 * ring_bytes; }

static inline char *window_of(const Lane *lane, Ring *ring)
{
    return (char *)ring + RING_HEAD_BYTES + lane->ring_bytes;
}

static inline size_t count_bytes(Lane *lane, int direction, size_t bytes)
{
    if (bytes && lane->tally)
        add_alone(&counts_of(lane->tally)[direction], bytes);
    return bytes;
}

/* May move the mapping. Returns false if the peer's arena cannot be mapped that far. */
bool lane_map_arena(Lane *lane, size_t end);

/* These never block. They return the bytes moved, and set `ended` when no more can be. What a write leaves must be
 * offered again, unchanged: see session.h. */
size_t lane_write(Lane *lane, const struct iovec *parts, int count, size_t skip);
size_t lane_read(Lane *lane, char *into, size_t size);
/* Whether a read would get anything. It fills a socket's lookahead if that is empty. */
bool lane_has_bytes(Lane *lane);
/* These follow every batch of reads or writes, and wake the peer. Until then a ring's reads can be taken back. */
void lane_signal_read(Lane *lane);
void lane_signal_written(Lane *lane);
bool ring_readable(Lane *lane);
bool ring_has_room(Lane *lane, size_t size);
void publish(Lane *lane, Slot *slot, uint32_t length);
void wake_writer(Lane *lane);

void lane_end(Lane *lane, int error);
void lane_unpin(Lane *lane);

/* messages.c */
PyObject *lane_read_parts(Lane *lane, PyObject *args);
PyObject *lane_write_parts(Lane *lane, PyObject *args);
PyObject *lane_send_at_once(Lane *lane, PyObject *const *args, Py_ssize_t count);
PyObject *lane_receive_at_once(Lane *lane, PyObject *const *args, Py_ssize_t count);
PyObject *lane_peek_at_once(Lane *lane, PyObject *const *args, Py_ssize_t count);
PyObject *lane_subscript(Lane *lane, PyObject *arguments);
PyObject *lane_await_bytes(Lane *lane, PyObject *seconds);
PyObject *await_readable(PyObject *module, PyObject *args);

/* offer.c. Both return the bytes that the reader took. The first needs a free slot. */
size_t make_offer(Lane *lane, const char *start, size_t size, int64_t patience, int64_t limit);
size_t take_offer(Lane *lane, char *into, size_t size);
/* Takes the next frame if it offers exactly these bytes, and otherwise nothing. */
bool take_whole_offer(Lane *lane, char *into, size_t size);

/* reach.c */
bool pull(Lane *lane, char *into, uint64_t address, size_t size);
bool push(Lane *lane, uint64_t address, const char *from, size_t size);
bool peer_is_present(Lane *lane);
void close_gate(Lane *lane);
bool make_private(char *start, size_t size);
PyObject *can_reach(PyObject *module, PyObject *args);
