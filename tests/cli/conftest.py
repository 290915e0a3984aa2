from cli.terminals import terminal  # noqa: F401
