"""The CLI commands. A command function's docstring is its `--help` text."""
