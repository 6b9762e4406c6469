"""Helpers that run CLI commands in the test process, to avoid the import time of a subprocess."""

import json

from typer.testing import CliRunner

from ripieno.cli.app import app


def run_command(*arguments):
    """Run the CLI with `arguments` and assert exit code 0. A `UserError` propagates to the caller."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def run_json_command(*arguments):
    return json.loads(run_command(*arguments, "--json").stdout)
