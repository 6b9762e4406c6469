"""Tests of the CLI that need no broker: help, errors, options and input sources."""

import json
from importlib.metadata import version

import pytest

from ripieno.cli.options import ConfigOptions
from ripieno.local.processes import find_free_port
from ripieno.settings.model import PRESETS
from tests.cli.process_helpers import PIPES, run_cli, start_cli


def test_help_imports_no_heavy_modules():
    result = run_cli("evaluate", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported_modules
    assert imported_modules.isdisjoint({"numpy", "numba", "polars", "faust", "confluent_kafka", "aiohttp"})
    assert "--min-rating" in result.stdout


def test_version_option_prints_version():
    assert run_cli("--version").stdout == f"ripieno {version('ripieno')}\n"


def test_help_lists_every_preset():
    help_text = ConfigOptions.__annotations__["preset"].__metadata__[0].help
    assert all(preset in help_text for preset in PRESETS)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run rankers", "There is no role 'rankers'"),
        ("run --set model.node=2", "Did you mean model.nodes?"),
        ("run --set hunter2", "--set takes KEY=VALUE"),
        ("run --set kafka.password=hunter2", "RIPIENO_KAFKA_PASSWORD"),
        ("run --set kafka.client.ssl.keystore.password=hunter2", "config file"),
        ("replay synthetic --rate 5 --speed 2", "not both"),
        ("demo --rate nan", "above 0"),
        ("evaluate [red]absent\x1b[2J.csv", "[red]absent\\x1b[2J.csv"),
    ],
)
def test_user_error_prints_one_line_and_exits_2(command, message):
    result = run_cli(*command.split(), expected_exit_code=2)
    assert message in result.stderr
    assert "hunter2" not in result.stderr
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)


def test_unreachable_broker_error_includes_address():
    address = f"127.0.0.1:{find_free_port()}"
    result = run_cli("run", "--brokers", address, expected_exit_code=2)
    assert f"Cannot reach Kafka at {address}" in result.stderr


def test_topics_command_uses_settings():
    output = run_cli("topics", "--app", "shop", "--set", "model.nodes=7").stdout
    assert "--topic shop.events --partitions 1 " in output
    assert "--partitions 7 " in output


def test_broken_pipe_prints_no_error():
    with start_cli("topics", env={"PYTHONUNBUFFERED": ""}, **PIPES) as process:
        process.stdout.close()
        assert process.stderr.read() == ""


def test_evaluate_accepts_thesis_options(tmp_path):
    log, memberships = tmp_path / "log.csv", tmp_path / "memberships.jsonl"
    log.write_text("user,item,ts\na,x,1\na,y,2\nb,x,3\na,x,4\nb,z,5\nb,z,6\n")
    memberships.write_text(
        '{"user": "a", "memberships": [0.9, 0.1, 0]}\n{"user": "b", "memberships": null}\n'
    )
    options = ["--preset", "cluster-bagging", "--memberships", memberships, "--join", "mean"]
    summary = json.loads(run_cli("evaluate", log, *options, "--drop-single-pairs", "--json").stdout)
    assert (summary["events"], summary["items"], summary["hindsight"]) == (4, 2, True)


def test_file_and_stdin_are_merged_and_reported(tmp_path):
    (log_file := tmp_path / "first.csv").write_text("user,sku,event,date\n\x1b[2J,tea,like,2024-01-30\n")
    stdin_csv = "user,sku,event,date\nbob,tea,read,2024-01-31\n"
    weights = "events.weights={like=3}"
    result = run_cli("evaluate", log_file, "-", "--json", "--set", weights, stdin_text=stdin_csv)
    assert json.loads(result.stdout)["events"] == 1
    for expected in (
        r"such as '\x1b[2J'",
        "item     column 'sku'",
        "to 2024-01-31",
        "no weight for the type 'read'",
    ):
        assert expected in result.stderr
