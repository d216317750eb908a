"""The gRPC worker."""
