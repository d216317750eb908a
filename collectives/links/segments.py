"""Shared memory with no name, which goes when its last user does and needs no room in /dev/shm."""

import fcntl
import io
import os


def anonymous_file(purpose: str, size: int) -> io.FileIO:
    file = io.FileIO(os.memfd_create(f"eagermesh-{purpose}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "r+")
    try:
        os.fchmod(file.fileno(), 0o600)
        file.truncate(size)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)  # so no peer can pull pages from under a mapping
    except BaseException:
        file.close()
        raise
    return file


def reserved_file(purpose: str, size: int) -> io.FileIO:
    """Its pages exist already, so using them cannot fail."""
    file = anonymous_file(purpose, size)
    try:
        os.posix_fallocate(file.fileno(), 0, size)
    except BaseException:
        file.close()
        raise
    return file
