"""Functions of functions: `accelerate` and `explain`."""
