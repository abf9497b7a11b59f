"""The public functions. They check their arguments, then bind an operation or enter a scope."""
