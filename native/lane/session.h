/* The records of a TLS session whose handshake is over. OpenSSL makes and checks them in memory, and this moves them
 * over a socket, many to a system call. links/tls/portable_session.py is the same in Python.
 *
 * One thread may read while another writes, and neither needs the GIL. */
#pragma once
#include "common.h"

#include <sys/uio.h>

typedef struct Session Session;

extern PyTypeObject SessionType;

/* Both answer as recv() and sendmsg() do on a socket that does not block. EBADMSG means that a record was not genuine.
 *
 * With `keeps_readable`, a byte is left in the socket for as long as the session holds anything unread, so that a poll
 * of the socket tells the truth. That costs a system call. Otherwise ask `session_holds_bytes` before each poll. */
ssize_t session_read(Session *session, int socket, char *into, size_t size, bool keeps_readable);
/* The last byte is reported only once the kernel has every record, so a writer that has finished need not come back.
 * One that has not finished must offer the rest unchanged, since that byte may be encrypted already. */
ssize_t session_write(Session *session, int socket, const struct iovec *parts, int count, size_t skip);
bool session_holds_bytes(const Session *session);
