"""Importing this module makes "eagermesh" a backend of `torch.distributed`, whose jobs can outlive a rank."""

import importlib.util

if not importlib.util.find_spec("torch"):
    raise ModuleNotFoundError(
        "eagermesh.torch needs PyTorch, which is not installed; run: pip install 'eagermesh[torch]'", name="torch"
    )

import torch as _torch

_OLDEST = "2.13"

if _torch.__version__ < f"{_OLDEST}.0a0":  # which compares as a version, and lets that release's previews pass
    raise ImportError(
        f"eagermesh.torch needs PyTorch {_OLDEST} or later, but {_torch.__version__} is installed; "
        f"run: pip install --upgrade 'torch>={_OLDEST}'",
        name="torch",
    )
if not _torch.distributed.is_available():
    raise ImportError("eagermesh.torch needs torch.distributed, which this build of PyTorch lacks", name="torch")

from eagermesh.client.pytorch import backend as _backend  # noqa: E402
from eagermesh.client.pytorch.recovery import rejoin, shrink, waiting_tasks  # noqa: E402

__all__ = ["rejoin", "shrink", "waiting_tasks"]

_backend.register()
