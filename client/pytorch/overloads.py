"""Matches a method's arguments to one of the forms that PyTorch declares for it."""

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch.distributed import ReduceOp

from eagermesh.client.pytorch.memory import ORDINARY
from eagermesh.client.pytorch.operators import UNSET, Operator, Options

_DEFAULTS: dict[str, Any] = {"opts": Options(), "op": ReduceOp.SUM, "timeout": None}
_OPTIONS = {*_DEFAULTS, "root"}
_INTEGERS = (int, np.integer, torch.Tensor)
_TYPES: dict[str, Any] = {
    "op": (ReduceOp, ReduceOp.RedOpType),
    "timeout": (timedelta, type(None)),
    **dict.fromkeys(("root", "dstRank", "srcRank", "tag"), _INTEGERS),
    **dict.fromkeys(("output_split_sizes", "input_split_sizes"), (Sequence, np.ndarray, torch.Tensor)),
}


def bind_ordinary(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Options] | None:
    """Like `bind`, and quicker, for the call that `torch.distributed` makes on ordinary tensors in the CPU's memory."""
    parameters, operands, opts = _parameters(operator.forms[0]), [], _DEFAULTS["opts"]
    if len(args) + len(kwargs) != len(parameters) or (kwargs and list(kwargs) != list(parameters)):
        return None
    for (name, depth), value in zip(parameters.items(), args or kwargs.values(), strict=True):
        if name == "opts" and hasattr(type(value), "asyncOp"):
            opts = value
        elif name != "opts" and (isinstance(value, _TYPES[name]) if name in _TYPES else _is_ordinary(value, depth)):
            operands.append(value.copy() if depth == 1 else _copied(value, depth, depth))
        else:
            return None
    return operands, opts


def bind(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Options]:
    """The operands and the options. Lists are copied, since the caller may change its own while the call goes on."""
    wanted = [depth for name, depth in _parameters(operator.forms[0]).items() if name != "opts"]
    for form in operator.forms:
        depths = _parameters(form)
        if (values := _match(depths, args, kwargs)) is not None:
            names = [name for name in depths if name not in _OPTIONS]
            operands = [_copied(values[name], depths[name], depth) for name, depth in zip(names, wanted, strict=True)]
            return operands, values.get("opts") or _options(values)
    forms = " or ".join(f"({form.replace(' ', ', ')})" for form in operator.forms)
    given = [*(type(value).__name__ for value in args), *(f"{k}={type(v).__name__}" for k, v in kwargs.items())]
    raise TypeError(f"{operator.methods[0]} takes {forms}, not ({', '.join(given)})")


@functools.cache
def _parameters(form: str) -> dict[str, int]:
    return {word.rstrip("[]"): word.count("[") for word in form.split()}


def _match(depths: dict[str, int], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    values = dict(zip(depths, args, strict=False), **kwargs)
    if len(values) != len(args) + len(kwargs):
        return None
    for name, depth in depths.items():
        if name in values:
            if not _fits(name, values[name], depth):
                return None
        elif name in _DEFAULTS:
            values[name] = _DEFAULTS[name]
        else:
            return None
    return values if len(values) == len(depths) else None


def _fits(name: str, value: Any, depth: int) -> bool:
    if depth:
        return isinstance(value, list | tuple) and all(_fits(name, item, depth - 1) for item in value)
    return hasattr(value, "asyncOp") if name == "opts" else isinstance(value, _TYPES.get(name, torch.Tensor))


def _is_ordinary(value: Any, depth: int) -> bool:
    if not depth:
        return type(value) in ORDINARY and value.is_cpu
    if type(value) is not list:
        return False
    return _is_ordinary(value[0], depth - 1) if len(value) == 1 else all(_is_ordinary(x, depth - 1) for x in value)


def _copied(value: Any, depth: int, wanted: int) -> Any:
    if wanted > depth:
        return [_copied(value, depth, wanted - 1)]
    return [_copied(item, depth - 1, depth - 1) for item in value] if depth else value


def _options(values: dict[str, Any]) -> Options:
    return Options(values.get("op", ReduceOp.SUM), int(values.get("root", 0)), timeout=values.get("timeout") or UNSET)
