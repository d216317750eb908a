"""`restore` and `latest`."""

from typing import Any

from eagermesh.client.checkpoint.agreement import Ranks
from eagermesh.client.checkpoint.manifest import checked_number, load_manifest, steps_among
from eagermesh.client.checkpoint.rebuilding import rebuilt
from eagermesh.collectives.group import Group
from eagermesh.core.checkpoint_paths import PathLike
from eagermesh.core.checkpoint_storage import Folder
from eagermesh.core.errors import MismatchError


class Restored:
    """A checkpoint's `step` and `tree`, and this rank's `per_rank`."""

    def __init__(self, step: int, tree: Any, per_rank: Any, objection: str | None) -> None:
        self.step, self.tree = step, tree
        self._per_rank, self._objection = per_rank, objection

    @property
    def per_rank(self) -> Any:
        """None if none was saved. Raises MismatchError if it was saved by another number of ranks."""
        if self._objection:
            raise MismatchError(self._objection)
        return self._per_rank

    def __repr__(self) -> str:
        return f"<checkpoint of step {self.step}>"


def latest(dir: PathLike) -> int | None:
    """The highest step that has been committed, or None."""
    return max(steps_among(Folder(dir).names()), default=None)


def restore(dir: PathLike, *, step: int | None = None, group: Group | None = None) -> Restored:
    """Reads that step, or else the latest, and checks every byte. With `group`, every rank calls this."""
    return _Restore(group).run(dir, step)


class _Restore:
    def __init__(self, group: Group | None) -> None:
        self._ranks, self._is_local = Ranks(group, "restore"), group is not None

    def run(self, dir: PathLike, step: int | None) -> Restored:
        attempts = self._ranks.each("open", lambda: self._open(dir, step))
        for rank, attempt in enumerate(attempts):
            if attempt != attempts[0]:
                raise MismatchError(
                    f"checkpoint.restore found {attempts[0]} on rank 0, but {attempt} on rank {rank}; "
                    "pass the same step on every rank, and a directory that all of them see"
                )
        self._ranks.each("read", self._read)
        return self._restored

    def _open(self, dir: PathLike, step: int | None) -> str:
        self._folder = Folder(dir)
        self._manifest = load_manifest(self._folder, None if step is None else checked_number(step, "step", 0))
        return self._manifest.attempt

    def _read(self) -> None:
        manifest, ranks = self._manifest, self._ranks
        own = objection = None
        if manifest.per_rank and len(manifest.per_rank) == ranks.size:
            own = manifest.per_rank[ranks.rank]
        elif manifest.per_rank:
            objection = (
                f"step {manifest.step} has the per-rank state of {len(manifest.per_rank)} ranks, and is restored on "
                f"{ranks.size}; use only its tree, or restore it with a group of {len(manifest.per_rank)}"
            )
        tree, per_rank = rebuilt(self._folder, manifest, ["tuple", [manifest.tree, own]], is_local=self._is_local)
        self._restored = Restored(manifest.step, tree, per_rank, objection)
