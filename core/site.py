"""Where an op with effects runs."""

import threading
from dataclasses import dataclass, field
from typing import Any

from eagermesh.core.checkpoint_paths import NOWHERE, Root


@dataclass(frozen=True)
class Site:
    """One for each worker, and one for this process. All of its contexts see the same."""

    task: str
    shared: dict[str, Any] = field(default_factory=dict)  # what outlives contexts, by name
    lock: threading.RLock = field(default_factory=threading.RLock)
    checkpoint_root: Root = NOWHERE
