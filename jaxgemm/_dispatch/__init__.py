"""From a problem and a request to a backend, a kernel and a config."""
