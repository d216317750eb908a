"""What `ProcessGroup._get_backend` gives for the CPU."""

from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist


class DeviceBackend:
    """PyTorch's `Backend` cannot be subclassed in Python. Its methods are those of the group, so they go there."""

    supports_splitting = True
    supports_coalescing = supports_time_estimate = supports_shrinking = False

    def __init__(self, group: Any) -> None:
        self._group = group

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """PyTorch's `_set_pg_timeout` passes over every backend on the CPU that is not an instance of Gloo's."""
        return getattr(dist, "ProcessGroupGloo", DeviceBackend)

    @property
    def options(self) -> SimpleNamespace:
        group = self._group
        timeout = timedelta(seconds=group.group.timeout)
        return SimpleNamespace(backend=group.name(), group_name=group.group_name, _timeout=timeout)

    def supports_tensor_alloc(self, device: object) -> bool:
        return False

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)
