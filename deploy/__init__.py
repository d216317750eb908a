"""The command line, the launcher and local clusters."""
