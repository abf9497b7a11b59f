"""What every layer shares: problems, programs, layouts and the protocol of a backend."""
