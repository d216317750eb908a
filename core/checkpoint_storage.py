"""A folder of files on any fsspec store. Listings and files that can change are never cached."""

import contextlib
import errno
import functools
import importlib
import os
import posixpath
import threading
from collections.abc import Iterator
from typing import Any

from eagermesh.core.checkpoint_paths import MissingFileError, PathLike, StorageError, as_location, is_url
from eagermesh.core.dtypes import Array
from eagermesh.core.errors import ConfigError, Error, ResourceExhaustedError

BLOCK_BYTES = 4 << 20
_CACHED_BLOCKS = 8
_CACHED_FILES = 4096
_CACHE_SECS = 60

_metadata_lock = threading.Lock()


def _extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(f"checkpoints need {module}; run pip install 'eagermesh[checkpoint]'") from error


def crc32c(data: bytes | Array, so_far: int = 0) -> int:
    """Of bytes, or of a contiguous array of them."""
    return int(_extra("google_crc32c").extend(so_far, data))


@functools.cache
def _metadata() -> Any:
    return _extra("cachetools").TTLCache(_CACHED_FILES, _CACHE_SECS)


class Folder:
    """Names are relative to it. Every failure is one of our errors, and names the file."""

    def __init__(self, path: PathLike) -> None:
        self.location = as_location(path)
        self._is_remote = is_url(self.location)
        fsspec = _extra("fsspec")
        if not self._is_remote:
            self._store, self._path = fsspec.filesystem("file"), self.location
            return
        try:
            self._store, self._path = fsspec.url_to_fs(self.location, use_listings_cache=False)
        except Exception as error:  # each store has errors of its own
            raise ConfigError(f"cannot use {self.location!r}: {error}") from error

    def where(self, name: str) -> str:
        return posixpath.join(self.location, name) if name else self.location

    def names(self, name: str = "") -> list[str]:
        """What a folder holds. One that does not exist holds nothing."""
        with contextlib.suppress(MissingFileError), self._trying("list", name) as path:
            entries = self._store.ls(path, detail=False) if self._is_remote else os.listdir(path)
            return [posixpath.basename(entry.rstrip("/")) for entry in entries]
        return []

    def size(self, name: str) -> int:
        return int(self._details(name)["size"])

    def read(self, name: str) -> bytes:
        with self._trying("read", name) as path:
            return bytes(self._store.cat_file(path))

    @contextlib.contextmanager
    def open(self, name: str, *, immutable: bool = False) -> Iterator[tuple[Any, int]]:
        """A binary file to read, and its size. A remote one has a block cache, and if immutable cached metadata."""
        details = self._cached_details(name) if immutable and self._is_remote else self._details(name)
        size = int(details["size"])
        caching = {"cache_type": "blockcache", "cache_options": {"maxblocks": _CACHED_BLOCKS}, "size": size}
        options = {"block_size": BLOCK_BYTES, **caching} if self._is_remote else {}
        try:
            with self._trying("read", name) as path, self._store.open(path, "rb", **options) as file:
                if isinstance(file, _extra("fsspec.spec").AbstractBufferedFile):
                    file.details = details  # or it would ask the store again
                yield file, size
        except StorageError:
            self._forget(name)  # the file may be repaired before the next try
            raise

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[Any]:
        """A new binary file, whose bytes are durable when the block ends."""
        with self._writing(name, "xb") as file:
            yield file

    def fill(self, name: str, data: bytes) -> None:
        """Writes an empty file durably, and fails if it has been removed."""
        self.size(name)
        with self._writing(name, "r+b") as file:
            file.write(data)

    def replace(self, source: str, name: str) -> None:
        """Atomically. `sync` makes it durable."""
        with self._trying("write", name) as path:
            (self._store.mv if self._is_remote else os.replace)(posixpath.join(self._path, source), path)

    def make(self, name: str = "") -> None:
        """A folder, with those above it."""
        with self._trying("create", name) as path:
            if not self._is_remote:
                _make_durably(path.rstrip("/") or "/")
            elif not self._store.async_impl:  # those are object stores, which have no folders and would make a bucket
                self._store.makedirs(path, exist_ok=True)

    def sync(self, name: str = "") -> None:
        """Makes a folder's entries durable."""
        if not self._is_remote:
            with self._trying("write", name) as path:
                _sync_folder(path)

    def remove(self, name: str) -> None:
        self._forget(name)
        with contextlib.suppress(MissingFileError), self._trying("remove", name) as path:
            self._store.rm_file(path)

    def remove_if_empty(self, name: str) -> None:
        if not self._store.async_impl and not self.names(name):
            with contextlib.suppress(MissingFileError), self._trying("remove", name) as path:
                self._store.rmdir(path)

    def is_link(self, name: str) -> bool:
        return not self._is_remote and os.path.islink(self.where(name))

    def _details(self, name: str) -> Any:
        with self._trying("find", name) as path:
            return self._store.info(path)

    def _cached_details(self, name: str) -> Any:
        with _metadata_lock:
            details = _metadata().get(self.where(name))
        if details is None:
            details = self._details(name)
            with _metadata_lock:
                _metadata()[self.where(name)] = details
        return details

    def _forget(self, name: str) -> None:
        with _metadata_lock:
            _metadata().pop(self.where(name), None)

    @contextlib.contextmanager
    def _writing(self, name: str, local_mode: str) -> Iterator[Any]:
        with self._trying("write", name) as path:
            if self._is_remote:
                with self._store.open(path, "wb") as file:
                    yield file
                return
            with open(path, local_mode) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())

    @contextlib.contextmanager
    def _trying(self, verb: str, name: str) -> Iterator[str]:
        try:
            yield posixpath.join(self._path, name)
        except (Error, MemoryError):
            raise
        except Exception as error:  # each store has errors of its own
            message = f"cannot {verb} {self.where(name)!r}"
            if isinstance(error, FileNotFoundError):
                raise MissingFileError(f"{message}: it is missing, or its folder is") from error
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise ResourceExhaustedError(f"{message}: {error}; make room, or save elsewhere") from error
            raise StorageError(f"{message}: {error}") from error


def _make_durably(path: str) -> None:
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        _make_durably(parent)
        os.makedirs(path, exist_ok=True)
        _sync_folder(parent)


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems have no such call for folders
            raise
    finally:
        os.close(descriptor)
