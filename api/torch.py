"""Importing this module makes "eagermesh" a backend of `torch.distributed`."""

import importlib.util

if not importlib.util.find_spec("torch"):
    raise ModuleNotFoundError(
        "eagermesh.torch needs PyTorch, which is not installed; run: pip install 'eagermesh[torch]'", name="torch"
    )

from eagermesh.client.pytorch import backend as _backend

__all__: list[str] = []

_backend.register()
