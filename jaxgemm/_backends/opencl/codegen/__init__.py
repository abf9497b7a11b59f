"""From a problem and its config to source text and launches. Needs no driver."""
