"""Reading whole buffers from a socket, and *notes*: short JSON objects, each sent after its length."""

import errno
import json
import os
import socket
import struct
from typing import Any, TypeVar, overload

import msgspec

MAX_NOTE_BYTES = 1 << 16
_LENGTH = struct.Struct("<I")

_Note = TypeVar("_Note")


def describe_ending(code: int) -> str:
    """Why a link or a lane has ended with this error number."""
    return "its encrypted bytes were changed on the way" if code == errno.EBADMSG else os.strerror(code)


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


def encode_note(note: dict[str, Any] | msgspec.Struct) -> bytes:
    # msgspec's own JSON refuses lone surrogates, which an error's text has if it quotes a file name that is not UTF-8.
    body = json.dumps(note, default=msgspec.to_builtins).encode()
    return _LENGTH.pack(len(body)) + body


@overload
def read_note(sock: socket.socket) -> dict[str, Any]: ...
@overload
def read_note(sock: socket.socket, kind: type[_Note]) -> _Note: ...
def read_note(sock: socket.socket, kind: Any = dict) -> Any:
    """Reads one note, as a dict or as a msgspec struct. One that is malformed ends the connection."""
    (size,) = _LENGTH.unpack(read_exactly(sock, _LENGTH.size))
    if size > MAX_NOTE_BYTES:
        raise ConnectionAbortedError(f"the other end sent a note of {size} bytes, past the limit of {MAX_NOTE_BYTES}")
    body = read_exactly(sock, size)
    try:
        return msgspec.convert(json.loads(body), kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ConnectionAbortedError(f"the other end sent a malformed note: {error}") from None
