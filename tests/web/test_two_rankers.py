"""Tests that a deployment with two rankers serves the same lists as one ranker."""

from contextlib import ExitStack

from ripieno.local.processes import find_free_port
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.serving.request import Request
from ripieno.pipeline.stages.stage import StageMode
from ripieno_producers.sending.replay import replay_log
from tests.cli.process_helpers import COMMAND_TIMEOUT_SECONDS, start_cli
from tests.kafka.support.deployment import Deployment
from tests.web import shared_model
from tests.web.http_helpers import is_ready, send_request


def test_each_of_two_rankers_matches_single_ranker(broker, app, tmp_path):
    log, ports = shared_model.get_log(), [find_free_port(), find_free_port()]
    with Deployment(broker.address, app, tmp_path, {"rankers": 2}) as deployment, ExitStack() as exit_stack:
        deployment.start_workers(["intake", "clusterer", "nodes", "evaluator"])
        shared_arguments = ["--brokers", broker.address, "--app", app, "--state-dir", tmp_path]
        shared_arguments += ["--set", "rankers=2"]
        for port in ports:
            exit_stack.enter_context(
                start_cli("run", "ranker", *shared_arguments, "--http", f"127.0.0.1:{port}")
            )
        replay_log(log, deployment.config, app)
        reference_runner = Runner(deployment.settings, StageMode.PUBLISH)
        reference_runner.feed_log(log)
        deployment.wait_for_summary(len(log.events), timeout_seconds=COMMAND_TIMEOUT_SECONDS)

        users = [*log.events["user"].unique(), "new-user"]
        expected = [reference_runner.ranker.service.recommend(user, Request()) for user in users]
        for port in ports:
            # While the second worker joins, the rebalance may briefly put both into recovery.
            deployment.wait_until(lambda: all(map(is_ready, ports)))
            assert [send_request(port, f"/recommendations/{user}").json for user in users] == expected
