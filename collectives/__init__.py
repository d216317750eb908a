"""The data plane: links, transports, plans and groups."""
