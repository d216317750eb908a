"""Importing this fills the registry."""

from eagermesh.client.gradients import (  # noqa: F401
    rules_creation,
    rules_elementwise,
    rules_fft,
    rules_indexing,
    rules_linalg,
    rules_neural,
    rules_reducing,
    rules_shaping,
    rules_sorting,
)
