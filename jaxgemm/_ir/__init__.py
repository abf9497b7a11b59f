"""The graph that passes edit, with its importer, patterns, verifier and printer."""
