"""Small blocking reads and writes on a socket, for set-up and notices."""

import json
import socket
import struct
from typing import Any

MAX_NOTE_BYTES = 1 << 16
_LENGTH = struct.Struct("<I")


def read_into(sock: socket.socket, buffer: memoryview) -> None:
    """Fills the buffer. The socket's own timeout limits each silence."""
    filled = 0
    while filled < len(buffer):
        count = sock.recv_into(buffer[filled:])
        if not count:
            raise ConnectionResetError("the other end closed the connection")
        filled += count


def read_exactly(sock: socket.socket, size: int) -> bytes:
    buffer = bytearray(size)
    read_into(sock, memoryview(buffer))
    return bytes(buffer)


def encode_note(note: dict[str, Any]) -> bytes:
    body = json.dumps(note).encode()
    return _LENGTH.pack(len(body)) + body


def read_note(sock: socket.socket) -> dict[str, Any]:
    """Reads one length-prefixed JSON object."""
    (size,) = _LENGTH.unpack(read_exactly(sock, _LENGTH.size))
    if size > MAX_NOTE_BYTES:
        raise ConnectionAbortedError(f"the other end sent a note of {size} bytes, past the limit of {MAX_NOTE_BYTES}")
    body = read_exactly(sock, size)
    try:
        note = json.loads(body)
    except (ValueError, RecursionError):
        note = None
    if not isinstance(note, dict):
        raise ConnectionAbortedError("the other end sent a note that is not a JSON object")
    return note
