"""Collectives on views whose sign or conjugation is pending, such as `z.conj().imag`. They go through a copy."""

import functools
from typing import Any

import torch

from eagermesh.client.pytorch.memory import overwrite
from eagermesh.collectives.calls.session import Kind, Session
from eagermesh.core.foreign import is_pending, resolved


def has_pending(tensors: Any) -> bool:
    """For a tensor, or nested lists of them."""
    return any(map(has_pending, tensors)) if isinstance(tensors, list) else is_pending(tensors)


def through_copies(kind: Kind, results: list[torch.Tensor]) -> Kind:
    """The same call, which makes the copies in its turn, and so sees what earlier asynchronous calls wrote."""

    @functools.wraps(kind)
    def call(session: Session, variant: Any, x: Any, out: Any) -> None:
        copies: dict[int, torch.Tensor] = {}

        def plain(given: Any) -> Any:
            if isinstance(given, list):
                return [plain(each) for each in given]
            return copies.setdefault(id(given), resolved(given.detach())) if is_pending(given) else given

        kind(session, variant, plain(x), plain(out))
        for tensor in results:
            if id(tensor) in copies:
                overwrite(tensor, copies[id(tensor)])

    return call
