"""Beginning, committing and clearing away attempts, in an order that no kill and no second writer can spoil.

attempt  one try at saving a step, and the name of the folder of its shards
draft    its file ATTEMPT.pending, made before that folder. Renaming it to the step's manifest is the commit

Whoever clears an attempt away first removes its draft. It can then never commit, so the manifest has the last word.
"""

import contextlib
import re
import secrets
from collections import Counter

from eagermesh.client.checkpoint.manifest import Manifest, manifest_name, read_manifest, steps_among
from eagermesh.core.checkpoint_paths import SHARD_PATTERN, MissingFileError, StorageError
from eagermesh.core.checkpoint_storage import Folder

_ATTEMPT = re.compile(r"(step-(0|[1-9][0-9]*)-[0-9a-f]{32})(\.pending)?")


def new_attempt(step: int) -> str:
    return f"step-{step}-{secrets.token_hex(16)}"


def shard_file(attempt: str, number: int) -> str:
    return f"{attempt}/shard-{number:05}.safetensors"


def begin(folder: Folder, attempt: str) -> None:
    folder.make()
    sweep(folder)  # leftovers may be what fills the disk
    with folder.create(_draft(attempt)):
        pass
    folder.make(attempt)


def commit(folder: Folder, manifest: Manifest) -> None:
    draft = _draft(manifest.attempt)
    try:
        for shard in manifest.shards.values():
            if (size := folder.size(shard.file)) != shard.size:
                raise StorageError(f"{folder.where(shard.file)!r} has {size} bytes, but {shard.size} were written")
        folder.sync(manifest.attempt)
        folder.fill(draft, manifest.to_bytes())
        folder.replace(draft, manifest_name(manifest.step))
    except MissingFileError as error:
        raise unshared(error) from error
    folder.sync()


def unshared(error: MissingFileError) -> StorageError:
    """Says why a file of an attempt in progress may be missing."""
    return StorageError(f"{error}. All tasks must see the same directory, and only one save may run in it at a time")


def discard(folder: Folder, attempt: str, step: int) -> None:
    """Removes an attempt's files, unless it was committed or its step's manifest cannot tell."""
    folder.remove(_draft(attempt))
    try:
        if read_manifest(folder, step).attempt == attempt:
            return
    except MissingFileError:
        pass
    except StorageError:
        return
    if folder.is_link(attempt):
        return
    folder.sync()  # a manifest that a power cut brought back would find its shards gone
    for name in folder.names(attempt):
        if re.fullmatch(SHARD_PATTERN, f"{attempt}/{name}"):
            folder.remove(f"{attempt}/{name}")
    folder.remove_if_empty(attempt)


def sweep(folder: Folder) -> None:
    """Discards what failed saves, overwritten steps and dropped steps have left."""
    names = folder.names()
    found = [match for match in map(_ATTEMPT.fullmatch, names) if match]
    committed, counts = set(steps_among(names)), Counter(int(match[2]) for match in found)
    for match in found:
        step = int(match[2])
        if match[3] or step not in committed or counts[step] > 1:  # spares reading every manifest at every save
            discard(folder, match[1], step)


def drop_old_steps(folder: Folder, keep: int, saved: int) -> None:
    """Removes their manifests. One that we cannot read is neither counted nor removed."""
    readable = []
    for step in steps_among(folder.names()):
        with contextlib.suppress(StorageError):
            readable.append(read_manifest(folder, step).step)
    for step in readable[:-keep]:
        if step != saved:
            folder.remove(manifest_name(step))


def _draft(attempt: str) -> str:
    return f"{attempt}.pending"
