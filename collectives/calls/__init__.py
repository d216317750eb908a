"""Each collective's checks, signature and results."""
