"""A distributed eager tensor service. Every public name is here, and loads on first use."""

import importlib

_HOMES = {
    "client.array_functions": (
        "abs add argmax asarray astype concat divide equal exp greater greater_equal less"
        " less_equal log matmul max maximum mean min minimum multiply negative not_equal "
        "permute_dims positive pow reshape sqrt subtract sum tanh where"
    ),
    "client.connecting": "connect init",
    "client.context": "Context",
    "client.custom_device": "CustomDevice",
    "client.dtype_names": (
        "bfloat16 bool complex64 complex128 float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
    ),
    "client.executors": "Executor",
    "client.placement": "placement_policy",
    "client.fifo_queue": "FIFOQueue",
    "client.messages": "recv send",
    "client.named_ops": "ops",
    "client.parallel_device": "ParallelDevice",
    "client.scopes": "device",
    "client.tensor": "Tensor",
    "client.variable": "Variable",
    "collectives.group": "Group",
    "core.cluster": "ClusterSpec ServerDef",
    "core.config": "Config",
    "core.errors": (
        "AbortedError AuthError ConfigError DeadlineError Error InvalidArgumentError "
        "MismatchError PeerLostError ResourceExhaustedError StaleHandleError"
    ),
    "core.ops_user": "register_op",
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
