"""Importing this fills the registry."""

from eagermesh.client.gradients.registry import RULES, Rule

RULES["stop_gradient"] = Rule(None)
