"""Tests of the CLI against a real broker. The roles run as in docker-compose.yml, but on loopback."""

import json
import signal
from contextlib import ExitStack
from pathlib import Path
from urllib.request import urlopen

import psutil
import yaml
from confluent_kafka import Producer

from ripieno.local.addresses import PIPELINE_ROLES
from ripieno.local.processes import find_free_port
from ripieno.pipeline.runner import Runner
from ripieno.settings import Settings
from tests.cli.process_helpers import PIPES, run_cli, start_cli, wait_for_exit
from tests.kafka.support.deployment import wait_until
from tests.web.http_helpers import is_ready

SERVICES = yaml.safe_load((Path(__file__).parents[2] / "docker-compose.yml").read_text())["services"]
ROLES = (*PIPELINE_ROLES, "server")
EVENT_COUNT = 2000
LOG_ARGUMENTS = ("synthetic", "--limit", EVENT_COUNT)


def test_monitor_ignores_summary_of_older_release(broker, app):
    summary = Runner(Settings()).get_summary()
    old_summary = {key: value for key, value in summary.items() if key != "placements"} | {"events": 7}
    producer = Producer({"bootstrap.servers": broker.address})
    for message in (summary, old_summary):
        producer.produce(f"{app}.metrics", json.dumps(message).encode())
    assert producer.flush(60) == 0
    result = run_cli("monitor", "--until", 0, "--json", "--brokers", broker.address, "--app", app)
    assert json.loads(result.stdout) == summary


def test_replay_run_monitor_tail_and_reset(broker, app, tmp_path):
    shared_env = {
        "RIPIENO_BROKERS": broker.address,
        "RIPIENO_APP": app,
        "RIPIENO_STATE_DIR": str(tmp_path),
        "RIPIENO_HTTP_DRAIN_SECONDS": "0",
        "RIPIENO_HTTP_TOKEN": "correct-horse-battery-staple",
    }

    def run_command(*arguments, **options):
        return run_cli(*arguments, env=shared_env, **options).stdout

    with ExitStack() as stack:
        processes, ports = {}, {role: find_free_port() for role in ROLES}
        for role in ROLES:
            service_env = {name: value or "" for name, value in SERVICES[role]["environment"].items()}
            address = service_env["RIPIENO_HTTP_ADDRESS"]
            assert f"http://{address}/healthz" in SERVICES[role]["healthcheck"]["test"][-1]
            env = (
                service_env | shared_env | {"RIPIENO_HTTP_ADDRESS": address.replace("8080", str(ports[role]))}
            )
            service_arguments = SERVICES[role]["command"]
            service_arguments = (
                service_arguments.partition("$")[0].split()
                if isinstance(service_arguments, str)
                else service_arguments
            )
            processes[role] = stack.enter_context(start_cli(*service_arguments, env=env))
        assert run_command("replay", *LOG_ARGUMENTS) == f"Sent 2,000 events to {app}.events.\n"
        assert run_command("replay", *LOG_ARGUMENTS).startswith("Sent 0 events")

        assert run_command("monitor", "--until", EVENT_COUNT, "--json") == run_command(
            "evaluate", *LOG_ARGUMENTS, "--served", "--json"
        )
        wait_until(lambda: is_ready(ports["server"]))
        assert [urlopen(f"http://127.0.0.1:{port}/healthz").status for port in ports.values()] == [200] * 6

        recommendations = [
            json.loads(line) for line in run_command("tail", "--from-start", "--exit", "--json").splitlines()
        ]
        assert [recommendation["seq"] for recommendation in recommendations] == list(range(EVENT_COUNT))
        user = recommendations[-1]["user"]
        lines = run_command("tail", "--from-start", "--exit", "--user", user).splitlines()
        assert [int(line.split()[0]) for line in lines] == [
            recommendation["seq"] for recommendation in recommendations if recommendation["user"] == user
        ]

        with start_cli("tail", env=shared_env, **PIPES) as tail:
            assert tail.stderr.readline().startswith("Waiting for new lists. Use --from-start")
            tail.send_signal(signal.SIGINT)
            assert (tail.stdout.read(), tail.wait()) == ("", 0)

        descendants = [
            child for process in processes.values() for child in psutil.Process(process.pid).children(True)
        ]
        signals = dict.fromkeys(ROLES, signal.SIGTERM) | {"ranker": signal.SIGINT, "nodes": signal.SIGKILL}
        for role, signal_number in signals.items():
            processes[role].send_signal(signal_number)
        assert [processes[role].wait() for role in ROLES] == [0, 0, -9, 0, 0, 0]
        wait_for_exit(descendants)

    assert run_command("reset", expected_exit_code=2) == ""
    assert run_command("reset", stdin_text="n\n", expected_exit_code=1) == ""
    reset_output = run_command("reset", stdin_text="y\n")
    assert f"{app}.recommendations" in reset_output
    assert f"{app}.events" not in reset_output
