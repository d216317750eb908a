from collections.abc import Callable
from typing import Any

from eagermesh.collectives.opening import Leg
from eagermesh.core.dtypes import Array, DType

RING_HEAD_BYTES: int

class Lane:
    pid: int
    error: int
    window_bytes: int
    reading: bool
    writing: bool
    def __init__(self, socket: int, segment: int = -1, first: bool = False) -> None: ...
    def attach_arena(self, descriptor: int, /) -> None: ...
    def read(self, parts: tuple[Array, ...], done: Array, patience: float, /) -> bool: ...
    def write(self, parts: tuple[Array, ...], done: Array, patience: float, /) -> bool: ...
    def send_at_once(self, x: object, tag: object, timeout: object, /) -> bool: ...
    def receive_at_once(self, tag: object, out: object, timeout: object, /) -> Array | None: ...
    def close(self) -> None: ...
    def _after_fork(self) -> None: ...

class Call:
    def __init__(
        self,
        signature: bytes,
        attaches: bool,
        streamed: bytes,
        direct: bytes,
        always_direct: bool,
        dtype: int,
        reduction: int,
        ranks: int,
        /,
    ) -> None: ...

class Engine:
    number: int
    finished: int
    claims: int
    busy: bool
    def __init__(
        self,
        rank: int,
        group: int,
        lanes: tuple[Lane | None, ...],
        legs: tuple[Leg, ...],
        arena: tuple[int, int],
        on_wait: Callable[[bytes, float, Any, tuple[int, ...]], None],
        on_miss: Callable[..., Any],
        on_failure: Callable[[BaseException], Any],
        /,
    ) -> None: ...
    def call(self, kind: object, variant: object, x: object, out: object, name: object, timeout: object, /) -> Any: ...
    def run(
        self, call: Call, inputs: tuple[Array, ...], outputs: tuple[Array, ...], continues: bool, /
    ) -> list[tuple[bytes, bytes]] | None: ...
    def remember(
        self, kind: object, variant: object, x: object, name: object, call: Call, result: object, /
    ) -> None: ...
    def stop(self) -> None: ...

def await_readable(lanes: tuple[Lane, ...], alarm: int, seconds: float, /) -> None: ...
def can_reach(pid: int, address: int, nonce: bytes, /) -> bool: ...
def empty(shape: tuple[int, ...], dtype: DType, /) -> Array: ...
def release_pool() -> None: ...
