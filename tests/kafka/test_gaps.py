"""Detection and acceptance of input gaps: records that Kafka loses before intake consumes them."""

from ripieno.kafka.admin import gap_acceptance
from ripieno.kafka.client.partitions import PartitionAdmin
from ripieno.kafka.intake import inputs
from ripieno.kafka.intake.gaps import GapDetector
from ripieno.kafka.intake.log import IntakeState
from tests.cli.process_helpers import run_cli
from tests.kafka.support.deployment import make_events
from tests.kafka.support.intake import run_intake, wait_for_logged_items


def test_gap_blocks_only_its_partition_until_accepted(make_deployment, app, monkeypatch):
    monkeypatch.setattr(inputs, "_IDLE_LAYOUT_CHECK_SECONDS", 0.2)
    clicks_topic = f"{app}-clicks"
    with make_deployment({"inputs": [{"topic": clicks_topic}]}) as deployment:
        settings, monitor, topic = deployment.settings, deployment.monitor, deployment.names.events

        def get_gaps():
            return [(gap["topic"], gap["cause"]) for gap in monitor.get_status()["gaps"]]

        def has_logged_items(*item_ids):
            return wait_for_logged_items(deployment, len(item_ids)) == list(map(str, item_ids))

        deployment.create_topic(clicks_topic)
        deployment.send_messages(make_events(2))
        with run_intake(deployment, monitor):
            assert has_logged_items(0, 1)
        deployment.send_messages(make_events(2, 2))
        PartitionAdmin(settings).delete_records(topic, 0, 3)

        with run_intake(deployment, monitor) as intake_future:
            deployment.send_messages(make_events(1, 4), clicks_topic)
            deployment.wait_until(
                lambda: get_gaps() == [(topic, "dropped")] and monitor.get_status()["input_lag"] == 1
            )
            assert has_logged_items(0, 1, 4)
            assert monitor.get_status()["stuck"] == "intake"
            result = run_cli("accept-gaps", "--brokers", settings.brokers, "--app", app, stdin_text="y\n")
            assert result.stdout == f"Resumed {topic}\n"
            assert has_logged_items(0, 1, 4, 3)

            deployment.delete_topic(topic)
            deployment.wait_until(lambda: get_gaps() == [(topic, "missing")])
            # Recreate the topic with broker defaults, and fill it past the old offset.
            deployment.create_topic(topic)
            deployment.send_messages(make_events(6, 5))
            deployment.wait_until(lambda: get_gaps() == [(topic, "recreated")])
            assert has_logged_items(0, 1, 4, 3)
            gap_acceptance.accept_gaps(settings, monitor, gap_acceptance.get_open_gaps(monitor))
            assert has_logged_items(0, 1, 4, 3, *range(5, 11))
            assert deployment.get_topic_config(topic)["retention.ms"] == "-1"
            assert not intake_future.done()


def test_truncated_partition_resumes_at_end_offset():
    state = IntakeState(0, {}, {"clicks": {0: 9, 1: 4}}, {"clicks": "id"})
    detector = GapDetector(state, {"clicks": "id"}, {("clicks", 0): range(7), ("clicks", 1): range(7)})
    assert detector.get_blocked_partitions() == {("clicks", 0)}
    detector.accept_gap(*detector.get_open_gaps())
    assert state.input_offsets == {"clicks": {0: 7, 1: 4}}
