#include "lane/session.h"

#include "lane/wait.h"

#include <pthread.h>
#include <sys/socket.h>

#define RECORD_BYTES ((size_t)16 << 10)
#define RECORD_OVERHEAD 22 /* a header, the content's type and a tag */
#define SEALED_RECORD_BYTES (RECORD_BYTES + RECORD_OVERHEAD)
/* Long enough to make system calls rare, and short enough to stay in the second-level cache. */
#define BATCH_BYTES (16 * SEALED_RECORD_BYTES)
/* Besides our records, OpenSSL may have an answer to the peer's change of keys to send. */
#define BUFFER_BYTES (BATCH_BYTES + 1024)
#define SPARE_BUFFERS 8
#define SSL_ERROR_WANT_READ 2
#define SSL_ERROR_ZERO_RETURN 6
#define NOTHING_OWED (-1)

/* links/tls/openssl.py supplies these, in this order. */
typedef struct {
    int (*SSL_read)(void *ssl, void *into, int size);
    int (*SSL_write)(void *ssl, const void *from, int size);
    int (*SSL_pending)(const void *ssl);
    int (*SSL_get_error)(const void *ssl, int result);
    int (*BIO_read)(void *bio, void *into, int size);
    int (*BIO_write)(void *bio, const void *from, int size);
    long (*BIO_get_mem_data)(void *bio, char **start);
    void (*ERR_clear_error)(void);
} OpenSsl;

struct Session {
    PyObject_HEAD
    PyObject *endpoint; /* which owns the next three */
    void *ssl, *incoming, *outgoing;
    OpenSsl call;
    /* The last is taken under either of the others, and for one record at a time. */
    pthread_mutex_t reading, writing, in_openssl;
    _Atomic int error; /* of TLS itself, which ends both directions */

    _Atomic bool holds_bytes;
    size_t peeked; /* bytes that OpenSSL has been given, and that are still in the socket */

    char *backlog; /* records that the socket has yet to take */
    size_t backlog_start, backlog_end;
    int owed; /* the writer's last byte, if that is in the backlog and so has not been reported */
};

/* All sessions share their buffers, so an idle one has none, and a busy one finds its buffer in cache. */
static _Atomic(char *) spare_buffers[SPARE_BUFFERS];

static char *take_buffer(void)
{
    for (int i = 0; i < SPARE_BUFFERS; i++) {
        char *buffer = spare_buffers[i] ? atomic_exchange(&spare_buffers[i], NULL) : NULL;
        if (buffer)
            return buffer;
    }
    return malloc(BUFFER_BYTES);
}

static void return_buffer(char *buffer)
{
    for (int i = 0; i < SPARE_BUFFERS; i++)
        if (atomic_compare_exchange_strong(&spare_buffers[i], &(char *){NULL}, buffer))
            return;
    free(buffer);
}

static ssize_t failure(int error)
{
    errno = error;
    return -1;
}

/* Hanging up tells the peer, and wakes whoever waits for the socket here. */
static void break_off(Session *session, int socket, int error)
{
    atomic_compare_exchange_strong(&session->error, &(int){0}, error);
    session->call.ERR_clear_error(); /* others in this process use the same library */
    shutdown(socket, SHUT_RDWR);
}

bool session_holds_bytes(const Session *session) { return session->holds_bytes; }

/* Gives OpenSSL the records, or the piece of one, and takes as much as fits of all that it can then decrypt. */
static size_t unseal(Session *session, int socket, const char *records, size_t length, char *into, size_t size)
{
    const OpenSsl *call = &session->call;
    size_t moved = 0;
    char *unused;
    pthread_mutex_lock(&session->in_openssl);
    if (length && call->BIO_write(session->incoming, records, length) != (int)length)
        break_off(session, socket, ENOMEM);
    bool holds_bytes = true;
    while (holds_bytes && moved < size && !session->error) {
        int count = call->SSL_read(session->ssl, into + moved, least(size - moved, RECORD_BYTES));
        if (count > 0) {
            moved += count;
            holds_bytes = call->SSL_pending(session->ssl) || call->BIO_get_mem_data(session->incoming, &unused);
            continue;
        }
        int reason = call->SSL_get_error(session->ssl, count);
        if (reason != SSL_ERROR_WANT_READ)
            break_off(session, socket, reason == SSL_ERROR_ZERO_RETURN ? ECONNRESET : EBADMSG);
        holds_bytes = false;
    }
    session->holds_bytes = holds_bytes;
    pthread_mutex_unlock(&session->in_openssl);
    return moved;
}

static void discard_peeked(Session *session, int socket, char *buffer)
{
    size_t kept = session->holds_bytes;
    while (session->peeked > kept) {
        /* TCP takes MSG_TRUNC to mean that it need not copy. */
        ssize_t count = recv(socket, buffer, least(session->peeked - kept, BUFFER_BYTES), MSG_DONTWAIT | MSG_TRUNC);
        if (count > 0)
            session->peeked -= count;
        else { /* they must never be read as new */
            break_off(session, socket, ECONNRESET);
            return;
        }
    }
}

/* It takes little more than the reader wants, since OpenSSL must keep the rest. */
static ssize_t read_socket(Session *session, int socket, char *buffer, char *into, size_t size, bool keeps_readable)
{
    size_t wanted = least(size + (size / RECORD_BYTES + 1) * RECORD_OVERHEAD, BATCH_BYTES), moved = 0;
    ssize_t length = recv(socket, buffer, wanted < SEALED_RECORD_BYTES ? SEALED_RECORD_BYTES : wanted,
                          MSG_DONTWAIT | (keeps_readable ? MSG_PEEK : 0));
    if (length <= 0)
        return length;
    session->peeked = keeps_readable ? length : 0;
    session->call.ERR_clear_error(); /* or SSL_get_error would report another's failure */
    for (size_t fed = 0, piece; fed < (size_t)length && !session->error; fed += piece) {
        piece = least(length - fed, SEALED_RECORD_BYTES);
        moved += unseal(session, socket, buffer + fed, piece, into + moved, size - moved);
    }
    discard_peeked(session, socket, buffer);
    return moved ? (ssize_t)moved : failure(EAGAIN);
}

ssize_t session_read(Session *session, int socket, char *into, size_t size, bool keeps_readable)
{
    char *buffer = take_buffer();
    if (!buffer)
        return failure(ENOMEM);
    pthread_mutex_lock(&session->reading);
    ssize_t moved = 0;
    if (session->holds_bytes) {
        session->call.ERR_clear_error();
        moved = unseal(session, socket, NULL, 0, into, size);
        discard_peeked(session, socket, buffer);
    }
    if (!moved && !session->error)
        moved = read_socket(session, socket, buffer, into, size, keeps_readable);
    int error = errno;
    pthread_mutex_unlock(&session->reading);
    return_buffer(buffer);
    return moved > 0 ? moved : session->error ? failure(session->error) : moved ? failure(error) : 0;
}

/* What a writer has yet to hand over. */
typedef struct {
    const struct iovec *part;
    size_t skip, left;
} Source;

static const char *next_byte(Source *source)
{
    for (; source->skip >= source->part->iov_len; source->part++)
        source->skip -= source->part->iov_len;
    return (const char *)source->part->iov_base + source->skip;
}

/* Short parts are joined at `spare`, since each record has a cost of its own. */
static const char *take_bytes(Source *source, size_t size, char *spare)
{
    source->left -= size;
    for (size_t filled = 0, piece;; filled += piece) {
        const char *start = next_byte(source);
        piece = least(source->part->iov_len - source->skip, size - filled);
        source->skip += piece;
        if (piece == size)
            return start;
        memcpy(spare + filled, start, piece);
        if (filled + piece == size)
            return spare;
    }
}

/* Fills the empty backlog. */
static size_t seal(Session *session, int socket, Source *source)
{
    const OpenSsl *call = &session->call;
    size_t moved = 0;
    while (source->left && session->backlog_end + SEALED_RECORD_BYTES <= BATCH_BYTES) {
        char *end = session->backlog + session->backlog_end;
        int size = least(source->left, RECORD_BYTES), room = BUFFER_BYTES - session->backlog_end;
        const char *start = take_bytes(source, size, end);
        if (!source->left)
            session->owed = (unsigned char)start[size - 1];
        pthread_mutex_lock(&session->in_openssl);
        bool is_sealed = call->SSL_write(session->ssl, start, size) == size;
        int length = is_sealed ? call->BIO_read(session->outgoing, end, room) : 0;
        pthread_mutex_unlock(&session->in_openssl);
        if (length <= 0 || length == room) {
            break_off(session, socket, EPROTO);
            return 0;
        }
        session->backlog_end += length;
        moved += size;
    }
    return moved;
}

/* Gives 0 once the backlog is empty, and otherwise why it is not. */
static int flush(Session *session, int socket)
{
    if (!session->backlog)
        return 0;
    ssize_t count = send(socket, session->backlog + session->backlog_start,
                         session->backlog_end - session->backlog_start, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count < 0)
        return errno;
    if ((session->backlog_start += count) < session->backlog_end)
        return EAGAIN;
    return_buffer(session->backlog);
    session->backlog = NULL;
    session->backlog_start = session->backlog_end = 0;
    return 0;
}

static ssize_t write_batch(Session *session, int socket, Source *source)
{
    if (session->owed != NOTHING_OWED && session->owed != (unsigned char)*next_byte(source))
        break_off(session, socket, EPROTO);
    int error = session->error ? session->error : flush(session, socket);
    if (error)
        return failure(error);
    size_t moved = 1;
    if (session->owed == NOTHING_OWED) {
        if (!(session->backlog = take_buffer()))
            return failure(ENOMEM);
        if (!(moved = seal(session, socket, source)))
            return failure(session->error);
        error = flush(session, socket);
    }
    if (!error)
        session->owed = NOTHING_OWED;
    moved -= session->owed != NOTHING_OWED;
    return moved ? (ssize_t)moved : failure(error);
}

ssize_t session_write(Session *session, int socket, const struct iovec *parts, int count, size_t skip)
{
    Source source = {parts, skip, -skip};
    for (int part = 0; part < count; part++)
        source.left += parts[part].iov_len;
    if (!source.left)
        return failure(EAGAIN);
    pthread_mutex_lock(&session->writing);
    ssize_t moved = write_batch(session, socket, &source);
    int error = errno;
    pthread_mutex_unlock(&session->writing);
    return moved < 0 ? failure(error) : moved;
}

/* Goes on for a tick at most, and waits only during its first `seconds`. */
static ssize_t move(Session *session, int socket, char *start, size_t size, short event, double seconds)
{
    size_t done = 0;
    int64_t began = now(), patience = seconds > 0 ? (seconds < 1 ? seconds * 1e9 : TICK) : 0;
    for (;;) {
        ssize_t moved = event == POLLIN ? session_read(session, socket, start + done, size - done, true)
                                        : session_write(session, socket, &(struct iovec){start, size}, 1, done);
        int error = errno;
        done += moved > 0 ? moved : 0;
        int64_t passed = now() - began, left = (patience < TICK ? patience : TICK) - passed;
        bool goes_on = moved > 0;
        if (moved < 0 && error == EAGAIN && left > 0)
            goes_on = ppoll(&(struct pollfd){socket, event}, 1, &(struct timespec){0, left}, NULL) > 0;
        if (!goes_on || done == size || passed >= TICK)
            return done ? (ssize_t)done : moved ? failure(error) : 0;
    }
}

/* (socket, buffer, seconds): gives the bytes moved, which is 0 at the stream's end, or None if none can be yet. */
static PyObject *transfer(Session *session, PyObject *args, short event)
{
    PyObject *link;
    Py_buffer buffer;
    double seconds;
    if (!PyArg_ParseTuple(args, event == POLLIN ? "Ow*d" : "Oy*d", &link, &buffer, &seconds))
        return NULL;
    int socket = PyObject_AsFileDescriptor(link), error = 0;
    ssize_t moved = 0;
    if (socket >= 0 && buffer.len) {
        Py_BEGIN_ALLOW_THREADS
        moved = move(session, socket, buffer.buf, buffer.len, event, seconds);
        error = errno;
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&buffer);
    if (socket < 0) { /* another thread has closed it */
        PyErr_Clear();
        moved = failure(error = EBADF);
    }
    if (moved >= 0)
        return PyLong_FromSsize_t(moved);
    errno = error;
    return error == EAGAIN || error == EINTR ? Py_NewRef(Py_None) : PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *read_for_link(Session *session, PyObject *args) { return transfer(session, args, POLLIN); }

static PyObject *write_for_link(Session *session, PyObject *args) { return transfer(session, args, POLLOUT); }

static PyObject *abandon_write(Session *session, PyObject *unused)
{
    pthread_mutex_lock(&session->writing);
    session->owed = NOTHING_OWED;
    pthread_mutex_unlock(&session->writing);
    Py_RETURN_NONE;
}

/* Session(endpoint): see `Endpoint.addresses`, in links/tls/endpoint.py. */
static PyObject *session_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    PyObject *endpoint;
    if (!PyArg_ParseTuple(args, "O", &endpoint))
        return NULL;
    struct {
        void *ssl, *incoming, *outgoing;
        OpenSsl call;
    } given;
    PyObject *addresses = PyObject_CallMethod(endpoint, "addresses", NULL);
    if (!addresses)
        return NULL;
    bool fits = PyBytes_CheckExact(addresses) && PyBytes_GET_SIZE(addresses) == sizeof given;
    if (fits)
        memcpy(&given, PyBytes_AS_STRING(addresses), sizeof given);
    Py_DECREF(addresses);
    if (!fits)
        return PyErr_Format(PyExc_ValueError, "an endpoint has %zu addresses", sizeof given / sizeof(void *));
    Session *session = (Session *)type->tp_alloc(type, 0);
    if (!session)
        return NULL;
    session->endpoint = Py_NewRef(endpoint);
    session->ssl = given.ssl;
    session->incoming = given.incoming;
    session->outgoing = given.outgoing;
    session->call = given.call;
    session->reading = session->writing = session->in_openssl = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    session->holds_bytes = true; /* the handshake may have read past its end */
    session->owed = NOTHING_OWED;
    return (PyObject *)session;
}

static void session_dealloc(Session *session)
{
    free(session->backlog);
    Py_XDECREF(session->endpoint);
    Py_TYPE(session)->tp_free(session);
}

static PyMethodDef methods[] = {
    {"read", (PyCFunction)read_for_link, METH_VARARGS},
    {"write", (PyCFunction)write_for_link, METH_VARARGS},
    {"abandon_write", (PyCFunction)abandon_write, METH_NOARGS},
    {NULL},
};

PyTypeObject SessionType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "eagermesh.native.extension.Session",
    .tp_basicsize = sizeof(Session),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = session_new,
    .tp_dealloc = (destructor)session_dealloc,
    .tp_methods = methods,
};
