"""Makes the kernel refuse access to other processes' memory, as a container's seccomp profile may."""

import ctypes
import errno
import platform
import struct

# process_vm_readv. The next number is process_vm_writev.
_READV = {"x86_64": 310, "aarch64": 270}
_LOAD_NUMBER, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_FAIL, _ALLOW = 0x50000, 0x7FFF0000
_PR_SET_NO_NEW_PRIVS, _PR_SET_SECCOMP, _MODE_FILTER = 38, 22, 2


def refuse_process_vm_calls() -> None:
    """Binds this thread and those that it starts later."""
    readv = _READV[platform.machine()]
    program = [
        (_LOAD_NUMBER, 0, 0, 0),
        (_JUMP_IF_EQUAL, 1, 0, readv),
        (_JUMP_IF_EQUAL, 0, 1, readv + 1),
        (_RETURN, 0, 0, _FAIL | errno.EPERM),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or libc.prctl(_PR_SET_SECCOMP, _MODE_FILTER, header, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot install a seccomp filter")
