"""`eagermesh.ops`: every op in the table, by name."""

from collections.abc import Callable
from typing import Any

from eagermesh.client.tensor import apply_op
from eagermesh.core.ops_table import OPS


class _Ops:
    """`ops.<name>(*tensors, **attrs)` gives a tensor, or a tuple of them if the op has several outputs."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPS:
            raise AttributeError(f"there is no op named {name!r}; dir(eagermesh.ops) lists them")

        def call(*values: Any, **attrs: Any) -> Any:
            outputs = apply_op(name, *values, **attrs)
            return outputs[0] if len(outputs) == 1 else tuple(outputs)

        return call

    def __dir__(self) -> list[str]:
        return list(OPS)


ops = _Ops()
