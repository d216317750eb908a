"""A distributed eager tensor service. Every public name is here, and loads on first use."""

import importlib

_HOMES = {
    "client.connecting": "connect init",
    "client.context": "Context",
    "collectives.group": "Group",
    "core.cluster": "ClusterSpec ServerDef",
    "core.errors": (
        "AbortedError AuthError ConfigError DeadlineError Error InvalidArgumentError "
        "MismatchError PeerLostError ResourceExhaustedError StaleHandleError"
    ),
    "deploy.local_cluster": "LocalCluster",
    "server.server": "Server",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> object:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'eagermesh' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"eagermesh.{_HOME_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
