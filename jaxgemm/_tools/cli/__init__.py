"""The `jaxgemm` command: one module per subcommand."""
