"""A distributed eager tensor service. Every public name is here, and loads on first use."""

import importlib
from typing import Any

_HOMES = {
    "core.errors": [
        "AbortedError",
        "AuthError",
        "ConfigError",
        "DeadlineError",
        "Error",
        "InvalidArgumentError",
        "MismatchError",
        "PeerLostError",
        "ResourceExhaustedError",
        "StaleHandleError",
    ],
    "collectives.group": ["Group"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'eagermesh' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"eagermesh.{_HOME_OF[name]}"), name)
    return value
