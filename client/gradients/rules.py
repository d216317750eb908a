"""Importing this fills the registry."""

from eagermesh.client.gradients import (  # noqa: F401
    rules_creation,
    rules_elementwise,
    rules_indexing,
    rules_neural,
    rules_reducing,
    rules_shaping,
    rules_sorting,
)
