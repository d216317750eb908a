"""The wire protocol, package eagermesh.v1."""
