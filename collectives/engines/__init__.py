"""What runs plans: the native module, or its stand-ins in Python."""
