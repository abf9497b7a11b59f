"""The one exception that jaxgemm adds to Python's own."""


class UnsupportedError(NotImplementedError):
    """The named backend cannot do this here. The message says why, and what can."""
