/* A thread that passes a large group's notices on, and reports a link's end, whoever holds the GIL.
 *
 * collectives/state/relay/flood.py gives the rules and the frames. The thread never takes the GIL, and no Python code
 * runs while `lock` is held, so either may be waited for under the other. */
#include "lane/relay.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#define MARK (UINT32_C(1) << 31)
#define LONGEST_BODY ((size_t)1 << 24)
#define READ_BYTES ((size_t)4 << 10)
#define NO_LINK (-1)

typedef struct {
    uint32_t length, origin, serial, subject, framing;
} Frame;

typedef struct {
    char *start;
    size_t size, capacity;
} Bytes;

typedef struct {
    Lane *lane;
    uint32_t peer;
    bool has_ended;
    bool has_explained; /* by a plain note, so that its end is no loss */
    Bytes received, unsent;
} Link;

typedef struct {
    uint32_t serial, addressed_serial;
    int route;
    bool is_gone;
} Origin;

typedef struct {
    PyObject_HEAD
    PyObject *weak_references;
    uint32_t rank, size, serial;
    bool has_left, is_closed, has_thread;
    pthread_t thread;
    pthread_mutex_t lock;
    int alarm, bell; /* they wake the thread, and whoever takes what it has heard */
    Origin *origins;
    Link *links; /* these keep their places */
    int link_count, link_capacity;
    struct pollfd *glanced, *awaited; /* by whoever holds the lock, and by the thread */
    Bytes lasting, heard;
} Relay;

static bool make_room(Bytes *bytes, size_t more)
{
    if (bytes->size + more <= bytes->capacity)
        return true;
    size_t capacity = 2 * (bytes->size + more);
    char *start = realloc(bytes->start, capacity);
    if (start)
        *bytes = (Bytes){start, bytes->size, capacity};
    return start != NULL;
}

static void drop_front(Bytes *bytes, size_t count)
{
    if (count)
        memmove(bytes->start, bytes->start + count, bytes->size -= count);
}

static void empty(Bytes *bytes)
{
    free(bytes->start);
    *bytes = (Bytes){0};
}

/* With no memory for a notice, this rank cuts itself off. That is reported, whereas a missing notice would not be. */
static void cut_off(Relay *relay)
{
    for (Link *link = relay->links; link < relay->links + relay->link_count; link++)
        if (!link->has_ended)
            shutdown(link->lane->socket, SHUT_RDWR);
}

static void append(Relay *relay, Bytes *bytes, const Frame *frame, const char *body)
{
    size_t length = frame->length & ~MARK;
    if (!make_room(bytes, sizeof *frame + length))
        return cut_off(relay);
    memcpy(mempcpy(bytes->start + bytes->size, frame, sizeof *frame), body, length);
    bytes->size += sizeof *frame + length;
}

static void hear(Relay *relay, const Frame *frame, const char *body)
{
    if (!relay->heard.size)
        eventfd_write(relay->bell, 1);
    append(relay, &relay->heard, frame, body);
}

static bool is_open(const Relay *relay, int link, int source)
{
    return link != NO_LINK && link != source && !relay->links[link].has_ended;
}

static int route_to(const Relay *relay, uint32_t rank, int source)
{
    for (int link = 0; link < relay->link_count; link++)
        if (is_open(relay, link, source) && relay->links[link].peer == rank)
            return link;
    return is_open(relay, relay->origins[rank].route, source) ? relay->origins[rank].route : NO_LINK;
}

static void pass_on(Relay *relay, const Frame *frame, const char *body, int source)
{
    int only = NO_LINK;
    if (frame->framing == ADDRESSED) {
        if (frame->subject == relay->rank)
            return;
        only = route_to(relay, frame->subject, source);
    } else if (frame->framing != PASSING)
        append(relay, &relay->lasting, frame, body);
    if (frame->framing == LAST || frame->framing == LOSS)
        relay->origins[frame->framing == LAST ? frame->origin : frame->subject].is_gone = true;
    for (int link = 0; link < relay->link_count; link++)
        if (only == NO_LINK ? is_open(relay, link, source) : link == only)
            append(relay, &relay->links[link].unsent, frame, body);
}

static void originate(Relay *relay, uint32_t framing, uint32_t subject, const char *body, size_t length)
{
    if (framing == LOSS && (relay->has_left || relay->origins[subject].is_gone))
        return;
    relay->has_left |= framing == LAST;
    pass_on(relay, &(Frame){MARK | length, relay->rank, ++relay->serial, subject, framing}, body, NO_LINK);
}

static void receive(Relay *relay, const Frame *frame, const char *body, int source)
{
    Origin *origin = &relay->origins[frame->origin];
    bool is_addressed = frame->framing == ADDRESSED;
    uint32_t *latest = is_addressed ? &origin->addressed_serial : &origin->serial;
    if (frame->origin == relay->rank || frame->serial <= *latest)
        return;
    *latest = frame->serial;
    if (!is_addressed)
        origin->route = source;
    if (!is_addressed || frame->subject == relay->rank)
        hear(relay, frame, body);
    pass_on(relay, frame, body, source);
}

/* Takes the whole frames that have come. Returns false on a malformed one. */
static bool take_frames(Relay *relay, int source)
{
    Link *link = &relay->links[source];
    size_t taken = 0, left;
    while ((left = link->received.size - taken) >= sizeof(uint32_t)) {
        Frame frame = {0};
        memcpy(&frame, link->received.start + taken, least(left, sizeof frame));
        size_t length = frame.length & ~MARK, head = frame.length & MARK ? sizeof frame : sizeof frame.length;
        if (length > LONGEST_BODY)
            return false;
        if (left < head + length)
            break;
        const char *body = link->received.start + taken + head;
        taken += head + length;
        if (!(frame.length & MARK)) {
            link->has_explained = true;
            hear(relay, &(Frame){MARK | length, link->peer, 0, 0, PASSING}, body);
        } else if (frame.origin < relay->size && frame.subject < relay->size && frame.framing < FRAMING_COUNT)
            receive(relay, &frame, body, source);
        else
            return false;
    }
    drop_front(&link->received, taken);
    return true;
}

static void read_link(Relay *relay, int source)
{
    Link *link = &relay->links[source];
    Bytes *bytes = &link->received;
    bool is_sound = true;
    while (is_sound && lane_has_bytes(link->lane) && (is_sound = make_room(bytes, READ_BYTES))) {
        bytes->size += lane_read(link->lane, bytes->start + bytes->size, bytes->capacity - bytes->size);
        is_sound = take_frames(relay, source);
    }
    if (is_sound && !link->lane->ended)
        return;
    link->has_ended = true;
    empty(&link->received);
    empty(&link->unsent);
    hear(relay, &(Frame){MARK, relay->rank, 0, link->peer, LOSS}, "");
    if (!link->has_explained)
        originate(relay, LOSS, link->peer, "", 0);
}

/* Returns whether any bytes are left over. */
static bool write_links(Relay *relay)
{
    bool is_behind = false;
    for (Link *link = relay->links; link < relay->links + relay->link_count; link++) {
        Bytes *bytes = &link->unsent;
        if (bytes->size)
            drop_front(bytes, lane_write(link->lane, &(struct iovec){bytes->start, bytes->size}, 1, 0));
        is_behind |= bytes->size > 0;
    }
    return is_behind;
}

static void list_sockets(const Relay *relay, struct pollfd *sockets)
{
    for (const Link *link = relay->links; link < relay->links + relay->link_count; link++)
        *sockets++ =
            (struct pollfd){link->has_ended ? -1 : link->lane->socket, POLLIN | (link->unsent.size ? POLLOUT : 0)};
}

static bool pump(Relay *relay)
{
    list_sockets(relay, relay->glanced);
    poll(relay->glanced, relay->link_count, 0);
    for (int link = 0; link < relay->link_count; link++)
        if (relay->glanced[link].revents & ~POLLOUT)
            read_link(relay, link);
    return write_links(relay);
}

static void *run(void *argument)
{
    Relay *relay = argument;
    eventfd_t rings;
    pthread_mutex_lock(&relay->lock);
    while (!relay->is_closed) {
        pump(relay);
        int count = relay->link_count;
        list_sockets(relay, relay->awaited);
        relay->awaited[count] = (struct pollfd){relay->alarm, POLLIN};
        pthread_mutex_unlock(&relay->lock);
        if (poll(relay->awaited, count + 1, -1) > 0 && relay->awaited[count].revents)
            eventfd_read(relay->alarm, &rings);
        pthread_mutex_lock(&relay->lock);
    }
    pthread_mutex_unlock(&relay->lock);
    return NULL;
}

static bool is_rank(const Relay *relay, long rank)
{
    if (rank < 0 || rank >= relay->size)
        PyErr_Format(PyExc_ValueError, "rank %ld is not in the group", rank);
    return rank >= 0 && rank < relay->size;
}

/* attach(peer, lane): the lane is the relay's alone from now on. */
static PyObject *relay_attach(Relay *relay, PyObject *args)
{
    int peer;
    Lane *lane;
    if (!PyArg_ParseTuple(args, "iO!", &peer, &LaneType, &lane) || !is_rank(relay, peer))
        return NULL;
    if (relay->is_closed || lane->closed || lane->in || relay->link_count == relay->link_capacity)
        return PyErr_Format(PyExc_ConnectionAbortedError, "the relay cannot take this lane");
    pthread_mutex_lock(&relay->lock);
    Link *link = &relay->links[relay->link_count];
    *link = (Link){(Lane *)Py_NewRef(lane), peer};
    lane->users++;
    relay->link_count++;
    if (!make_room(&link->unsent, relay->lasting.size))
        cut_off(relay);
    else if (relay->lasting.size)
        memcpy(link->unsent.start, relay->lasting.start, link->unsent.size = relay->lasting.size);
    pthread_mutex_unlock(&relay->lock);
    eventfd_write(relay->alarm, 1);
    Py_RETURN_NONE;
}

/* send(framing, subject, body) never blocks. */
static PyObject *relay_send(Relay *relay, PyObject *args)
{
    int framing, subject;
    const char *body;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "iiy#", &framing, &subject, &body, &length) || !is_rank(relay, subject))
        return NULL;
    if (framing < 0 || framing >= FRAMING_COUNT || (size_t)length > LONGEST_BODY)
        return PyErr_Format(PyExc_ValueError, "no frame has framing %d and %zd bytes", framing, length);
    if (relay->is_closed)
        Py_RETURN_NONE;
    pthread_mutex_lock(&relay->lock);
    originate(relay, framing, subject, body, length);
    if (write_links(relay))
        eventfd_write(relay->alarm, 1);
    pthread_mutex_unlock(&relay->lock);
    Py_RETURN_NONE;
}

static void release_lane(Link *link)
{
    Lane *lane = link->lane;
    if (lane) {
        link->lane = NULL;
        lane->closed = true;
        lane_unpin(lane);
        Py_DECREF(lane);
    }
}

/* take(): the frames for this rank, joined, including all that the links hold now. */
static PyObject *relay_take(Relay *relay, PyObject *unused)
{
    eventfd_t rings;
    if (relay->is_closed)
        return PyBytes_FromString("");
    pthread_mutex_lock(&relay->lock);
    if (pump(relay))
        eventfd_write(relay->alarm, 1);
    eventfd_read(relay->bell, &rings);
    Bytes heard = relay->heard;
    relay->heard = (Bytes){0};
    int ended = 0;
    while (ended < relay->link_count && !(relay->links[ended].has_ended && relay->links[ended].lane))
        ended++;
    bool must_release = ended < relay->link_count;
    if (must_release) {
        eventfd_write(relay->alarm, 1); /* a socket stays open for as long as the thread polls it */
        eventfd_write(relay->bell, 1);  /* for any further one */
    }
    pthread_mutex_unlock(&relay->lock);
    if (must_release)
        release_lane(&relay->links[ended]);
    PyObject *frames = PyBytes_FromStringAndSize(heard.start, heard.size);
    empty(&heard);
    return frames;
}

static PyObject *relay_fileno(Relay *relay, PyObject *unused) { return PyLong_FromLong(relay->bell); }

static void close_alarms(Relay *relay)
{
    if (relay->alarm >= 0)
        close(relay->alarm);
    if (relay->bell >= 0)
        close(relay->bell);
    relay->alarm = relay->bell = -1;
}

static void stop(Relay *relay)
{
    if (relay->is_closed)
        return;
    pthread_mutex_lock(&relay->lock);
    relay->is_closed = true;
    pthread_mutex_unlock(&relay->lock);
    if (relay->has_thread) {
        eventfd_write(relay->alarm, 1);
        pthread_join(relay->thread, NULL);
        pump(relay); /* a socket that closes with bytes unread is reset, which may lose what it has sent */
    }
    close_alarms(relay);
    empty(&relay->lasting);
    empty(&relay->heard);
    for (Link *link = relay->links; link < relay->links + relay->link_count; link++) {
        empty(&link->received);
        empty(&link->unsent);
        release_lane(link);
    }
}

static PyObject *relay_close(Relay *relay, PyObject *unused)
{
    stop(relay);
    Py_RETURN_NONE;
}

/* The thread may have been changing anything, so nothing is freed. The lanes close themselves. */
static PyObject *relay_after_fork(Relay *relay, PyObject *unused)
{
    relay->is_closed = true;
    close_alarms(relay);
    Py_RETURN_NONE;
}

static int start_thread(Relay *relay)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    errno = pthread_create(&relay->thread, NULL, run, relay);
    relay->has_thread = !errno;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return relay->has_thread ? 0 : -1;
}

static PyObject *relay_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    int rank, size;
    if (!PyArg_ParseTuple(args, "ii", &rank, &size))
        return NULL;
    if (rank < 0 || rank >= size || size > MOST_RELAYED_RANKS)
        return PyErr_Format(PyExc_ValueError, "no relay serves rank %d of %d", rank, size);
    Relay *relay = (Relay *)type->tp_alloc(type, 0);
    if (!relay)
        return NULL;
    relay->rank = rank;
    relay->size = size;
    relay->link_capacity = 2 * size; /* each end of a pair may dial once */
    relay->alarm = relay->bell = -1;
    pthread_mutex_init(&relay->lock, NULL);
    if (!(relay->origins = PyMem_Calloc(size, sizeof(Origin))) ||
        !(relay->links = PyMem_Calloc(relay->link_capacity, sizeof(Link))) ||
        !(relay->glanced = PyMem_Calloc(relay->link_capacity, sizeof(struct pollfd))) ||
        !(relay->awaited = PyMem_Calloc(relay->link_capacity + 1, sizeof(struct pollfd))))
        PyErr_NoMemory();
    else {
        for (int each = 0; each < size; each++)
            relay->origins[each].route = NO_LINK;
        if ((relay->alarm = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0 &&
            (relay->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0 && start_thread(relay) == 0)
            return (PyObject *)relay;
        PyErr_SetFromErrno(PyExc_OSError);
    }
    Py_DECREF(relay);
    return NULL;
}

static void relay_dealloc(Relay *relay)
{
    if (relay->weak_references)
        PyObject_ClearWeakRefs((PyObject *)relay);
    stop(relay);
    PyMem_Free(relay->origins);
    PyMem_Free(relay->links);
    PyMem_Free(relay->glanced);
    PyMem_Free(relay->awaited);
    Py_TYPE(relay)->tp_free(relay);
}

static PyMethodDef methods[] = {
    {"attach", (PyCFunction)relay_attach, METH_VARARGS},
    {"send", (PyCFunction)relay_send, METH_VARARGS},
    {"take", (PyCFunction)relay_take, METH_NOARGS},
    {"fileno", (PyCFunction)relay_fileno, METH_NOARGS},
    {"close", (PyCFunction)relay_close, METH_NOARGS},
    {"after_fork", (PyCFunction)relay_after_fork, METH_NOARGS},
    {NULL},
};

PyTypeObject RelayType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "eagermesh.native.extension.Relay",
    .tp_basicsize = sizeof(Relay),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_weaklistoffset = offsetof(Relay, weak_references),
    .tp_new = relay_new,
    .tp_dealloc = (destructor)relay_dealloc,
    .tp_methods = methods,
};
