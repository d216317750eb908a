#include "lane/lane.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#define LOOKAHEAD_BYTES ((size_t)8 << 10)
/* A longer turn would keep the other direction, and the peer, waiting. */
#define LONGEST_TURN (2 * LONGEST_FRAME)
#define MOST_PARTS 64

_Static_assert(sizeof(Ring) <= RING_HEAD_BYTES, "a ring's body follows its head");

void lane_end(Lane *lane, int error)
{
    lane->error = error; /* first, so that whoever sees the end also sees why */
    lane->ended = true;
}

static char *body(const Lane *lane, Ring *ring, uint64_t position)
{
    return (char *)ring + RING_HEAD_BYTES + (position & (lane->ring_bytes - 1));
}

static size_t until_wrap(const Lane *lane, uint64_t position)
{
    return lane->ring_bytes - (position & (lane->ring_bytes - 1));
}

static bool known_room(const Lane *lane, size_t slots, size_t bytes)
{
    return lane->written.slots + slots - lane->freed.slots <= SLOT_COUNT &&
           lane->written.bytes + bytes - lane->freed.bytes <= lane->ring_bytes;
}

static bool has_room(Lane *lane, size_t slots, size_t bytes)
{
    if (known_room(lane, slots, bytes))
        return true;
    lane->freed.slots = atomic_load_explicit(&lane->out->slots_read, memory_order_acquire);
    lane->freed.bytes = atomic_load_explicit(&lane->out->bytes_read, memory_order_acquire);
    return known_room(lane, slots, bytes);
}

static size_t body_bytes(size_t frame) { return frame > SLOT_BYTES ? round_up(frame, 128) : 0; }

/* The ring's end may cut one frame in two. */
bool ring_has_room(Lane *lane, size_t size) { return has_room(lane, size / LONGEST_FRAME + 2, body_bytes(size)); }

bool ring_readable(Lane *lane)
{
    Slot *slot = &lane->in->slots[lane->read.slots % SLOT_COUNT];
    return atomic_load_explicit(&slot->sequence, memory_order_acquire) == (uint32_t)(lane->read.slots + 1);
}

void publish(Lane *lane, Slot *slot, uint32_t length)
{
    atomic_store_explicit(&slot->length, length, memory_order_relaxed);
    atomic_store_explicit(&slot->sequence, ++lane->written.slots, memory_order_release);
    lane->must_signal = true;
}

static size_t ring_write(Lane *lane, const struct iovec *parts, int count, size_t skip)
{
    size_t left = -skip, moved = 0;
    for (int part = 0; part < count; part++)
        left += parts[part].iov_len;
    while (left && moved < LONGEST_TURN) {
        size_t length = least(left, LONGEST_FRAME);
        if (length > SLOT_BYTES)
            length = least(length, until_wrap(lane, lane->written.bytes));
        if (!has_room(lane, 1, body_bytes(length)))
            break;
        Slot *slot = &lane->out->slots[lane->written.slots % SLOT_COUNT];
        char *into = length > SLOT_BYTES ? body(lane, lane->out, lane->written.bytes) : slot->bytes;
        lane->written.bytes += body_bytes(length);
        for (size_t filled = 0, piece; filled < length; filled += piece, skip += piece) {
            for (; skip >= parts->iov_len; parts++)
                skip -= parts->iov_len;
            piece = least(parts->iov_len - skip, length - filled);
            copy(into + filled, (char *)parts->iov_base + skip, piece);
        }
        publish(lane, slot, length);
        moved += length;
        left -= length;
    }
    return moved;
}

static size_t ring_read(Lane *lane, char *into, size_t size)
{
    size_t moved = 0;
    while (moved < least(size, LONGEST_TURN) && ring_readable(lane)) {
        Position *at = &lane->read;
        Slot *slot = &lane->in->slots[at->slots % SLOT_COUNT];
        size_t length = atomic_load_explicit(&slot->length, memory_order_relaxed);
        bool in_body = length > SLOT_BYTES;
        if (length == OFFER)
            break;
        if (length <= at->within_frame || (in_body && length > until_wrap(lane, at->bytes))) {
            lane_end(lane, EPROTO);
            break;
        }
        at->within_frame += at->skips_byte;
        at->skips_byte = false;
        size_t piece = least(length - at->within_frame, size - moved);
        copy(into + moved, (in_body ? body(lane, lane->in, at->bytes) : slot->bytes) + at->within_frame, piece);
        moved += piece;
        if ((at->within_frame += piece) == length)
            *at = (Position){at->slots + 1, at->bytes + body_bytes(length), 0};
    }
    return moved;
}

static void wake(Lane *lane, _Atomic uint32_t *sleeper)
{
    if (atomic_load_explicit(sleeper, memory_order_relaxed) == AWAKE)
        return;
    uint32_t how = atomic_exchange(sleeper, AWAKE);
    if (how == ON_BELL)
        send(lane->socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    else if (how == ON_FUTEX)
        syscall(SYS_futex, sleeper, FUTEX_WAKE, 1, NULL, NULL, 0);
}

void wake_writer(Lane *lane)
{
    atomic_thread_fence(memory_order_seq_cst);
    wake(lane, &lane->in->writer_sleeps);
}

void lane_signal_read(Lane *lane)
{
    if (!lane->in || lane->read.slots == lane->slots_reported)
        return;
    /* Short frames are freed in batches. A writer runs out of slots only while more than a batch is unread. */
    if (lane->read.bytes == lane->bytes_reported && lane->read.slots - lane->slots_reported < SLOT_COUNT / 4)
        return;
    atomic_store_explicit(&lane->in->bytes_read, lane->bytes_reported = lane->read.bytes, memory_order_release);
    atomic_store_explicit(&lane->in->slots_read, lane->slots_reported = lane->read.slots, memory_order_release);
    wake_writer(lane);
}

void lane_signal_written(Lane *lane)
{
    if (!lane->must_signal)
        return;
    lane->must_signal = false;
    int cpu = sched_getcpu();
    if (atomic_load_explicit(&lane->out->writer_cpu, memory_order_relaxed) != cpu)
        atomic_store_explicit(&lane->out->writer_cpu, cpu, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
    wake(lane, &lane->out->reader_sleeps);
}

static size_t socket_result(Lane *lane, ssize_t moved)
{
    if (moved == 0 || (moved < 0 && errno != EAGAIN && errno != EINTR))
        lane_end(lane, moved ? errno : ECONNRESET);
    return moved > 0 ? moved : 0;
}

static size_t receive(Lane *lane, char *into, size_t size)
{
    return socket_result(lane, lane->session ? session_read(lane->session, lane->socket, into, size, false)
                                             : recv(lane->socket, into, size, MSG_DONTWAIT));
}

size_t lane_write(Lane *lane, const struct iovec *parts, int count, size_t skip)
{
    if (lane->out)
        return count_bytes(lane, SENT, ring_write(lane, parts, count, skip));
    for (; count && skip >= parts->iov_len; parts++, count--)
        skip -= parts->iov_len;
    if (!count)
        return 0;
    if (lane->session) {
        ssize_t moved = session_write(lane->session, lane->socket, parts, count, skip);
        return count_bytes(lane, SENT, socket_result(lane, moved));
    }
    struct iovec rest[MOST_PARTS];
    struct msghdr message = {.msg_iov = rest, .msg_iovlen = least(count, MOST_PARTS)};
    memcpy(rest, parts, message.msg_iovlen * sizeof *rest);
    rest[0] = (struct iovec){(char *)parts->iov_base + skip, parts->iov_len - skip};
    return count_bytes(lane, SENT, socket_result(lane, sendmsg(lane->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL)));
}

bool lane_has_bytes(Lane *lane)
{
    if (lane->in)
        return ring_readable(lane);
    if (lane->lookahead_start == lane->lookahead_end) {
        lane->lookahead_start = 0;
        lane->lookahead_end = receive(lane, lane->lookahead, LOOKAHEAD_BYTES);
    }
    return lane->lookahead_start < lane->lookahead_end;
}

size_t lane_read(Lane *lane, char *into, size_t size)
{
    if (lane->in)
        return count_bytes(lane, RECEIVED, ring_read(lane, into, size));
    if (lane->lookahead_start == lane->lookahead_end && size >= LOOKAHEAD_BYTES)
        return count_bytes(lane, RECEIVED, receive(lane, into, size));
    if (!lane_has_bytes(lane))
        return 0;
    size = least(size, lane->lookahead_end - lane->lookahead_start);
    memcpy(into, lane->lookahead + lane->lookahead_start, size);
    lane->lookahead_start += size;
    return count_bytes(lane, RECEIVED, size);
}

/* Maps the file up to `most` bytes, and gives its whole size. */
static char *map_file(int descriptor, size_t most, size_t *size)
{
    struct stat status;
    char *start = MAP_FAILED;
    int seals = fcntl(descriptor, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK)) { /* touching a page that a peer had cut off would be fatal */
        PyErr_SetString(PyExc_OSError, "the file is not shared memory that is sealed against shrinking");
        return NULL;
    }
    if (fstat(descriptor, &status) == 0)
        start = mmap(NULL, least(status.st_size, most), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (start == MAP_FAILED) {
        PyErr_SetFromErrno(PyExc_OSError);
        return NULL;
    }
    *size = status.st_size;
    return start;
}

static void release(Lane *lane)
{
    if (lane->socket >= 0)
        close(lane->socket);
    if (lane->segment)
        munmap(lane->segment, 2 * half_segment(lane->ring_bytes));
    if (lane->arena)
        munmap(lane->arena, lane->arena_bytes);
    lane->socket = -1;
    lane->segment = lane->arena = NULL;
    lane->in = lane->out = NULL;
    lane->arena_bytes = lane->arena_file_bytes = lane->pid = 0;
    lane_end(lane, EBADF);
}

void lane_unpin(Lane *lane)
{
    if (--lane->users == 0 && lane->closed)
        release(lane);
}

static int attach_rings(Lane *lane, int segment, bool first)
{
    size_t size;
    char *start = map_file(segment, SIZE_MAX, &size);
    if (!start)
        return -1;
    size_t ring_bytes = (size / 2 - RING_HEAD_BYTES) / 2;
    if (size < 2 * half_segment(2 * LONGEST_FRAME) || size != 2 * half_segment(ring_bytes) ||
        (ring_bytes & (ring_bytes - 1))) {
        munmap(start, size);
        PyErr_Format(PyExc_OSError, "a segment of %zu bytes does not hold two rings", size);
        return -1;
    }
    lane->own_pid = getpid();
    lane->segment = start;
    lane->ring_bytes = ring_bytes;
    lane->out = (Ring *)(first ? start : start + size / 2);
    lane->in = (Ring *)(first ? start + size / 2 : start);
    atomic_store(&lane->in->gate.length, 1);
    return 0;
}

static PyObject *lane_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"socket", "segment", "first", "session", NULL};
    int socket, segment = -1, first = 0;
    PyObject *session = Py_None;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "i|ipO", names, &socket, &segment, &first, &session))
        return NULL;
    if (session != Py_None && (!Py_IS_TYPE(session, &SessionType) || segment >= 0))
        return PyErr_Format(PyExc_TypeError, "a lane's session is that of its socket, and rings have none");
    Lane *lane = (Lane *)type->tp_alloc(type, 0);
    if (!lane)
        return NULL;
    lane->session = session == Py_None ? NULL : (Session *)Py_NewRef(session);
    if ((lane->socket = fcntl(socket, F_DUPFD_CLOEXEC, 0)) < 0)
        PyErr_SetFromErrno(PyExc_OSError);
    else if (!(lane->lookahead = PyMem_Malloc(LOOKAHEAD_BYTES)))
        PyErr_NoMemory();
    else if (segment < 0 || attach_rings(lane, segment, first) == 0)
        return (PyObject *)lane;
    Py_DECREF(lane);
    return NULL;
}

static void lane_dealloc(Lane *lane)
{
    if (lane->weak_references)
        PyObject_ClearWeakRefs((PyObject *)lane);
    release(lane);
    PyMem_Free(lane->lookahead);
    Py_XDECREF(lane->tally);
    Py_XDECREF((PyObject *)lane->session);
    Py_TYPE(lane)->tp_free(lane);
}

static PyObject *lane_attach_arena(Lane *lane, PyObject *args)
{
    int descriptor;
    if (!PyArg_ParseTuple(args, "i", &descriptor))
        return NULL;
    if (lane->arena || !lane->in)
        return PyErr_Format(PyExc_ValueError, "an arena is attached once, to a lane in shared memory");
    if (!(lane->arena = map_file(descriptor, 1, &lane->arena_file_bytes)))
        return NULL;
    lane->arena_bytes = 1;
    madvise(lane->arena, lane->arena_bytes, MADV_DONTDUMP); /* a core dump would fill every hole */
    Py_RETURN_NONE;
}

bool lane_map_arena(Lane *lane, size_t end)
{
    if (end <= lane->arena_bytes)
        return true;
    if (end > lane->arena_file_bytes)
        return false;
    char *start = mremap(lane->arena, lane->arena_bytes, end, MREMAP_MAYMOVE);
    if (start == MAP_FAILED)
        return false;
    lane->arena = start;
    lane->arena_bytes = end;
    return true;
}

static PyObject *lane_count_into(Lane *lane, PyObject *tally)
{
    if (lane->tally)
        return PyErr_Format(PyExc_ValueError, "a lane has one tally");
    if (!is_tally(tally))
        return NULL;
    lane->tally = Py_NewRef(tally);
    Py_RETURN_NONE;
}

static PyObject *lane_close(Lane *lane, PyObject *unused)
{
    lane->closed = true;
    if (!lane->users)
        release(lane);
    Py_RETURN_NONE;
}

static PyObject *lane_after_fork(Lane *lane, PyObject *unused)
{
    lane->users = 0; /* their threads do not exist here */
    return lane_close(lane, NULL);
}

static PyMethodDef methods[] = {
    {"attach_arena", (PyCFunction)lane_attach_arena, METH_VARARGS},
    {"count_into", (PyCFunction)lane_count_into, METH_O},
    {"read", (PyCFunction)lane_read_parts, METH_VARARGS},
    {"write", (PyCFunction)lane_write_parts, METH_VARARGS},
    {"send_at_once", (PyCFunction)(void *)lane_send_at_once, METH_FASTCALL},
    {"receive_at_once", (PyCFunction)(void *)lane_receive_at_once, METH_FASTCALL},
    {"peek_at_once", (PyCFunction)(void *)lane_peek_at_once, METH_FASTCALL},
    {"await_bytes", (PyCFunction)lane_await_bytes, METH_O},
    {"close", (PyCFunction)lane_close, METH_NOARGS},
    {"after_fork", (PyCFunction)lane_after_fork, METH_NOARGS},
    {NULL},
};

static PyMemberDef members[] = {
    {"pid", T_INT, offsetof(Lane, pid)},
    {"window_bytes", T_PYSSIZET, offsetof(Lane, ring_bytes), READONLY},
    {"error", T_INT, offsetof(Lane, error), READONLY},
    {"reading", T_BOOL, offsetof(Lane, reading)},
    {"writing", T_BOOL, offsetof(Lane, writing)},
    {NULL},
};

PyTypeObject LaneType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "eagermesh.native.extension.Lane",
    .tp_basicsize = sizeof(Lane),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_weaklistoffset = offsetof(Lane, weak_references),
    .tp_new = lane_new,
    .tp_dealloc = (destructor)lane_dealloc,
    .tp_as_mapping = &(PyMappingMethods){.mp_subscript = (binaryfunc)lane_subscript},
    .tp_methods = methods,
    .tp_members = members,
};
