/* What send and recv need of a lane. collectives/messages/message.py defines the format. */
#include "lane/wait.h"

#define MOST_PARTS 4
#define LONGEST_TAG 64
#define LONGEST_AT_ONCE ((size_t)128 << 10)
#define LONGEST_PULL_AT_ONCE ((size_t)2 << 20)
/* With more ranks than cores, a sender may need a few turns on one, however soon it would be done. */
#define FEWEST_YIELDS 4
/* Longer than a receive in Python takes, or two ranks that answer each other would keep each other on that path. */
#define LONGEST_WAIT_AT_ONCE (400 * MICROSECOND)
#define WHOLE 1

typedef struct {
    uint8_t dtype, ndim, flavour, tag_kind;
    uint32_t tag_bytes;
    char tag_then_shape[LONGEST_TAG + NPY_MAXDIMS * sizeof(int64_t)];
} Header;

#define FIXED_BYTES offsetof(Header, tag_then_shape)

static bool set_tag(Header *header, PyObject *tag)
{
    if (PyLong_CheckExact(tag)) {
        int overflow;
        int64_t number = PyLong_AsLongLongAndOverflow(tag, &overflow);
        header->tag_kind = INTEGER_TAG;
        memcpy(header->tag_then_shape, &number, header->tag_bytes = sizeof number);
        return !overflow;
    }
    if (!PyUnicode_CheckExact(tag) || !PyUnicode_IS_COMPACT_ASCII(tag) || PyUnicode_GET_LENGTH(tag) > LONGEST_TAG)
        return false;
    header->tag_kind = TEXT_TAG;
    memcpy(header->tag_then_shape, PyUnicode_DATA(tag), header->tag_bytes = PyUnicode_GET_LENGTH(tag));
    return true;
}

/* send_at_once(x, tag, timeout): sends a plain array whole if the ring has room for it now, or does nothing. */
PyObject *lane_send_at_once(Lane *lane, PyObject *const *args, Py_ssize_t count)
{
    if (!takes_arguments("send_at_once", count, 3))
        return NULL;
    Header header;
    if (!lane->out || lane->writing || lane->closed || !is_packed(args[0]) || !set_tag(&header, args[1]) ||
        !is_plain_timeout(args[2]))
        Py_RETURN_FALSE;
    PyArrayObject *array = (PyArrayObject *)args[0];
    if (code_of(array) < 0)
        Py_RETURN_FALSE;
    header.dtype = code_of(array);
    header.flavour = 0;
    header.ndim = PyArray_NDIM(array);
    for (int axis = 0; axis < header.ndim; axis++)
        memcpy(header.tag_then_shape + header.tag_bytes + axis * sizeof(int64_t),
               &(int64_t){PyArray_DIM(array, axis)}, sizeof(int64_t));
    struct iovec parts[] = {
        {&header, FIXED_BYTES + header.tag_bytes + header.ndim * sizeof(int64_t)},
        {PyArray_DATA(array), size_of(array)},
        {&(char){WHOLE}, 1},
    };
    size_t total = parts[0].iov_len + parts[1].iov_len + 1;
    if (parts[1].iov_len > LONGEST_AT_ONCE || !ring_has_room(lane, total))
        Py_RETURN_FALSE;
    for (size_t done = 0, moved; done < total; done += moved)
        if (!(moved = lane_write(lane, parts, 3, done)))
            return PyErr_Format(PyExc_ConnectionError, "the peer took back room in the ring");
    lane_signal_written(lane);
    Py_RETURN_TRUE;
}

static bool may_wait_on(Lane *lane, Stall *stall)
{
    return linger(stall, &(Need){lane, 0, POLLIN}, 1) &&
           (stall_length(stall) < LONGEST_WAIT_AT_ONCE || stall->yields <= FEWEST_YIELDS);
}

static bool read_soon(Lane *lane, void *into, size_t size, Stall *stall)
{
    for (size_t done = 0, moved; done < size; done += moved)
        if (!(moved = lane_read(lane, (char *)into + done, size - done)) && !may_wait_on(lane, stall))
            return false;
    return true;
}

static bool read_values(Lane *lane, char *into, size_t size, Stall *stall)
{
    char ending;
    if (size <= LONGEST_AT_ONCE)
        return read_soon(lane, into, size, stall) && read_soon(lane, &ending, 1, stall) && ending == WHOLE;
    while (!ring_readable(lane))
        if (!may_wait_on(lane, stall))
            return false;
    /* A pull cannot be taken back, so there is no waiting for the ending. All the values came, so they are whole. */
    lane->read.skips_byte = take_whole_offer(lane, into, size);
    count_bytes(lane, RECEIVED, lane->read.skips_byte);
    return lane->read.skips_byte;
}

static size_t rest_of(const Header *header) { return header->tag_bytes + header->ndim * sizeof(int64_t); }

/* Whether the next message has a numeric dtype and the wanted tag. NULL wants any tag. */
static inline bool read_header(Lane *lane, Header *header, const Header *wanted, Stall *stall)
{
    if (!read_soon(lane, header, FIXED_BYTES, stall) || header->dtype >= DTYPE_COUNT || header->ndim > NPY_MAXDIMS)
        return false;
    if (!wanted)
        return header->tag_kind < FAREWELL_TAG && header->tag_bytes <= LONGEST_TAG &&
               read_soon(lane, header->tag_then_shape, rest_of(header), stall);
    return header->tag_kind == wanted->tag_kind && header->tag_bytes == wanted->tag_bytes &&
           read_soon(lane, header->tag_then_shape, rest_of(header), stall) &&
           !memcmp(header->tag_then_shape, wanted->tag_then_shape, header->tag_bytes);
}

static PyObject *read_plain_message(Lane *lane, const Header *wanted, PyObject *out)
{
    Header header;
    Stall stall = {0};
    if (!read_header(lane, &header, wanted, &stall) || header.flavour)
        return NULL;
    PyArray_Descr *dtype = dtypes[header.dtype];
    npy_intp shape[NPY_MAXDIMS];
    size_t size = PyDataType_ELSIZE(dtype), extent = size; /* NumPy limits even an empty array's other axes */
    for (int axis = 0; axis < header.ndim; axis++) {
        uint64_t length;
        memcpy(&length, header.tag_then_shape + header.tag_bytes + axis * sizeof length, sizeof length);
        if (length > LONGEST_PULL_AT_ONCE || (extent *= length ? length : 1) > LONGEST_PULL_AT_ONCE)
            return NULL;
        size *= shape[axis] = length;
    }
    if (out != Py_None && !can_hold(out, dtype->type_num, header.ndim, shape))
        return NULL;
    PyObject *array = out == Py_None ? new_result(dtype, header.ndim, shape) : Py_NewRef(out);
    if (array && !read_values(lane, PyArray_DATA((PyArrayObject *)array), size, &stall))
        Py_CLEAR(array);
    return array;
}

static inline bool may_read_at_once(Lane *lane, Header *wanted, PyObject *tag, PyObject *timeout)
{
    return lane->in && !lane->reading && !lane->closed && (tag == Py_None || set_tag(wanted, tag)) &&
           is_plain_timeout(timeout);
}

static void take_back(Lane *lane, Position before, uint64_t counted)
{
    lane->read = before;
    if (lane->tally) /* nobody saw it rise, since the GIL was held */
        counts_of(lane->tally)[RECEIVED] = counted;
}

/* peek_at_once(tag, timeout, waits): the header of the next message, if it is wanted and here in a moment. It takes
 * nothing. False means that the ring is empty, which is only said if it does not wait, and None that it cannot tell. */
PyObject *lane_peek_at_once(Lane *lane, PyObject *const *args, Py_ssize_t count)
{
    if (!takes_arguments("peek_at_once", count, 3))
        return NULL;
    Header wanted, header;
    Stall stall = {0};
    if (!may_read_at_once(lane, &wanted, args[0], args[1]) || lane->ended || !PyBool_Check(args[2]))
        Py_RETURN_NONE;
    Position before = lane->read;
    uint64_t counted = lane->tally ? counts_of(lane->tally)[RECEIVED] : 0;
    bool is_empty = args[2] == Py_False && !lane_read(lane, (char *)&header, 1);
    take_back(lane, before, counted);
    if (is_empty)
        Py_RETURN_FALSE;
    bool found = read_header(lane, &header, args[0] == Py_None ? NULL : &wanted, &stall);
    take_back(lane, before, counted);
    return found ? PyBytes_FromStringAndSize((char *)&header, FIXED_BYTES + rest_of(&header)) : Py_NewRef(Py_None);
}

/* receive_at_once(tag, out, timeout): takes the next message if it is short, plain, wanted and here in a moment.
 * Otherwise it takes nothing and returns None. */
PyObject *lane_receive_at_once(Lane *lane, PyObject *const *args, Py_ssize_t count)
{
    if (!takes_arguments("receive_at_once", count, 3))
        return NULL;
    Header wanted;
    if (!may_read_at_once(lane, &wanted, args[0], args[2]))
        Py_RETURN_NONE;
    Position before = lane->read;
    uint64_t counted = lane->tally ? counts_of(lane->tally)[RECEIVED] : 0;
    PyObject *array = read_plain_message(lane, args[0] == Py_None ? NULL : &wanted, args[1]);
    if (array) {
        lane_signal_read(lane);
        return array;
    }
    take_back(lane, before, counted);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* lane[tag, out, timeout] is receive_at_once. Python runs signal handlers just after a call into C, before the result
 * is stored, so Ctrl-C would drop a message that had left the ring. It runs none after a subscript. */
PyObject *lane_subscript(Lane *lane, PyObject *arguments)
{
    if (!PyTuple_CheckExact(arguments))
        return PyErr_Format(PyExc_TypeError, "a lane is indexed by a tag, an out and a timeout");
    return lane_receive_at_once(lane, PySequence_Fast_ITEMS(arguments), PyTuple_GET_SIZE(arguments));
}

static struct iovec rest_of_part(const struct iovec *parts, size_t skip)
{
    for (; skip >= parts->iov_len; parts++)
        skip -= parts->iov_len;
    return (struct iovec){(char *)parts->iov_base + skip, parts->iov_len - skip};
}

static size_t read_some(Lane *lane, const struct iovec *parts, size_t done)
{
    struct iovec rest = rest_of_part(parts, done);
    size_t moved = lane->in ? take_offer(lane, rest.iov_base, rest.iov_len) : 0;
    moved = moved ? moved : lane_read(lane, rest.iov_base, rest.iov_len);
    lane_signal_read(lane);
    return moved;
}

/* Until a long part has been offered, nothing of it is written. Waiting for the reader uses up the patience. */
static size_t write_some(Lane *lane, const struct iovec *parts, int count, size_t done, bool *may_offer,
                         int64_t *patience, int64_t limit)
{
    struct iovec rest = rest_of_part(parts, done);
    if (*may_offer && rest.iov_len > LONGEST_AT_ONCE) {
        if (!ring_has_room(lane, 0))
            return 0;
        size_t taken = make_offer(lane, rest.iov_base, rest.iov_len, *patience, limit);
        *may_offer = false;
        if (!lane->is_unreachable)
            *patience = 0;
        if (taken)
            return taken;
    }
    size_t moved = *may_offer ? lane_write(lane, &rest, 1, 0) : lane_write(lane, parts, count, done);
    lane_signal_written(lane);
    return moved;
}

static void move_parts(Lane *lane, const struct iovec *parts, int count, size_t total, size_t *done, short event,
                       int64_t patience)
{
    Stall stall = {0};
    Need need = {lane, 0, event};
    struct pollfd sockets[2];
    bool may_offer = lane->pid && !lane->is_unreachable && patience && total - *done > LONGEST_AT_ONCE;
    for (int64_t limit = now() + TICK; *done < total;) {
        size_t moved = event == POLLIN ? read_some(lane, parts, *done)
                                       : write_some(lane, parts, count, *done, &may_offer, &patience, limit);
        *done += moved;
        if (*done == total || (!moved && (lane->ended || stall_length(&stall) >= patience)) || now() >= limit)
            return;
        if (moved)
            stall = (Stall){0};
        else if (!linger(&stall, &need, 1)) {
            int64_t left = patience - stall_length(&stall), nap = left < TICK ? left : TICK;
            if (event == POLLIN)
                sleep_on(&need, 1, sockets, -1, nap);
            else
                sleep_for_room(lane, nap);
        }
    }
}

/* In the words of `describe_ending`, in links/wire.py. */
static PyObject *raise_ending(int error)
{
    return PyErr_Format(PyExc_ConnectionError, "%s",
                        error == EBADMSG ? "its encrypted bytes were changed on the way" : strerror(error));
}

static int64_t at_most_a_second(double seconds) { return seconds > 0 ? (seconds < 1 ? seconds : 1) * 1e9 : 0; }

/* (parts, done, patience): moves bytes until all have gone, nothing has for `patience` seconds, or a tick is over.
 * The count is kept in `done`, an array of one int64, so that no interrupt can lose it. Returns whether all went. */
static PyObject *transfer(Lane *lane, PyObject *args, short event)
{
    PyObject *arrays, *progress;
    double patience;
    if (!PyArg_ParseTuple(args, "O!Od", &PyTuple_Type, &arrays, &progress, &patience))
        return NULL;
    struct iovec parts[MOST_PARTS];
    Py_ssize_t count = PyTuple_GET_SIZE(arrays);
    size_t total = 0;
    if (count > MOST_PARTS || !can_hold(progress, dtypes[INT64]->type_num, 1, &(npy_intp){1}))
        return PyErr_Format(PyExc_ValueError, "a transfer has at most %d parts and one int64 count", MOST_PARTS);
    for (int part = 0; part < count; part++) {
        PyArrayObject *array = (PyArrayObject *)PyTuple_GET_ITEM(arrays, part);
        if (!is_packed((PyObject *)array) || (event == POLLIN && !PyArray_ISWRITEABLE(array)))
            return PyErr_Format(PyExc_ValueError, "the parts of a transfer are packed arrays");
        parts[part] = (struct iovec){PyArray_DATA(array), size_of(array)};
        total += parts[part].iov_len;
    }
    size_t *done = PyArray_DATA((PyArrayObject *)progress), before = *done;
    int64_t nanoseconds = at_most_a_second(patience);
    if (!lane->closed) {
        lane->users++;
        PyThreadState *thread = nanoseconds > LONGEST_WAIT_WITH_GIL || total - before > LONGEST_AT_ONCE
                                    ? PyEval_SaveThread() : NULL;
        move_parts(lane, parts, count, total, done, event, nanoseconds);
        if (thread)
            PyEval_RestoreThread(thread);
        lane_unpin(lane);
    }
    if (*done < total && *done == before && (lane->closed || lane->ended) &&
        !(event == POLLIN && lane->in && !lane->closed && lane->error != EPROTO && ring_readable(lane)))
        return raise_ending(lane->closed ? EBADF : lane->error);
    return PyBool_FromLong(*done >= total);
}

PyObject *lane_read_parts(Lane *lane, PyObject *args) { return transfer(lane, args, POLLIN); }

PyObject *lane_write_parts(Lane *lane, PyObject *args) { return transfer(lane, args, POLLOUT); }

PyObject *lane_await_bytes(Lane *lane, PyObject *argument)
{
    double seconds = PyFloat_AsDouble(argument);
    if (seconds == -1 && PyErr_Occurred())
        return NULL;
    if (!lane->closed)
        await_bytes(lane, -1, NULL, at_most_a_second(seconds));
    Py_RETURN_NONE;
}

/* await_readable(lanes, alarm, seconds): returns when a lane may have bytes, or the descriptor `alarm` has. */
PyObject *await_readable(PyObject *module, PyObject *args)
{
    PyObject *lanes;
    int alarm, count = 0;
    double seconds;
    if (!PyArg_ParseTuple(args, "O!id", &PyTuple_Type, &lanes, &alarm, &seconds))
        return NULL;
    Py_ssize_t given = PyTuple_GET_SIZE(lanes);
    for (Py_ssize_t i = 0; i < given; i++)
        if (!Py_IS_TYPE(PyTuple_GET_ITEM(lanes, i), &LaneType))
            return PyErr_Format(PyExc_TypeError, "only lanes can be awaited");
    Need *needs = PyMem_Malloc((given + 1) * (sizeof(Need) + sizeof(struct pollfd)));
    if (!needs)
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < given; i++) {
        Lane *lane = (Lane *)PyTuple_GET_ITEM(lanes, i);
        if (!lane->closed) {
            lane->users++;
            needs[count++] = (Need){lane, 0, POLLIN};
        }
    }
    Py_BEGIN_ALLOW_THREADS
    sleep_on(needs, count, (struct pollfd *)(needs + given + 1), alarm, at_most_a_second(seconds));
    Py_END_ALLOW_THREADS
    for (int i = 0; i < count; i++)
        lane_unpin(needs[i].lane);
    PyMem_Free(needs);
    Py_RETURN_NONE;
}
