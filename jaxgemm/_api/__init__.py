"""The public operations: they check and normalise their arguments, then bind a primitive."""
