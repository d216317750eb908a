"""Inference where lengths, ranks or dtypes are unknown, as they may be in a trace."""

from eagermesh.core.ops import Op, Scalar, Spec, infer


def infer_partially(op: Op, attrs: str, *operands: Spec | Scalar) -> tuple[Spec, ...]:
    return infer(op, attrs, *operands)
