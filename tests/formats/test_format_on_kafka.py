"""Apps that earlier releases ran resume from their stored state alone: their input topics are empty."""

import json
import tarfile
from contextlib import contextmanager

import pytest

from ripieno import Recommender
from ripieno.kafka.admin.reset import plan_reset, reset_app
from ripieno.kafka.backup.backup import create_backup
from ripieno.kafka.backup.restore import restore_backup
from ripieno.kafka.client import topics
from ripieno.kafka.client.partitions import PartitionAdmin
from ripieno.kafka.intake import erasures
from ripieno.local.broker import Broker
from ripieno.pipeline.ids.deletion_registry import hash_user_id
from tests.formats.shop import (
    FORMAT_1,
    FORMAT_2,
    assert_contains,
    assert_no_value_lost,
    assert_same_lists,
    compute_recall_between,
    get_lists,
    read_metadata,
)
from tests.kafka.support.deployment import Deployment

NO_EXPIRY_PROPERTIES = {"offsets.retention.minutes": 2**31 - 1, "log.cleaner.enable": "false"}
FORMAT_2_SETTINGS = {key: FORMAT_2.shop["settings"][key] for key in ("model.nodes", "model.factors")}
"""For a new app whose topics are created before `restore`. A resumed format-2 app needs no settings."""
SESSION_SETTINGS = {"kafka.session_seconds": 3}


@contextmanager
def run_broker(fixtures, directory):
    with tarfile.open(fixtures.directory / "kafka.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    broker = Broker(directory, properties=NO_EXPIRY_PROPERTIES)
    broker.start()
    try:
        yield broker
    finally:
        broker.kill()


def assert_later_events_are_learned(deployment, fixtures, name):
    """Start the workers and send the later events of the model `name`. Return the total event count."""
    expected = fixtures.expected[name]["summary"]
    workers = deployment.start_workers()
    deployment.wait_until(lambda: all(worker.is_ready() for worker in workers))
    earlier = deployment.wait_for_summary(expected["events"])
    assert_contains(earlier, {key: expected[key] for key in ("events", "scored")})

    deployment.send_messages(fixtures.shop["later"])
    total_count = expected["events"] + len(fixtures.shop["later"])
    later = deployment.wait_for_summary(total_count)
    assert compute_recall_between(earlier, later) >= fixtures.get_min_later_recall(name)
    assert "user_neighbours" in later["members"]
    return total_count


class ResumedAppTests:
    """Subclasses set `fixtures`, the apps' `settings`, and the `model_name` that has the expected outputs."""

    @pytest.fixture(scope="class")
    @classmethod
    def old_broker(cls, kafka_installed, tmp_path_factory):
        with run_broker(cls.fixtures, tmp_path_factory.mktemp(cls.fixtures.name)) as broker:
            yield broker

    @pytest.fixture(scope="class")
    @classmethod
    def backup_path(cls, old_broker, tmp_path_factory):
        """A backup of the app `stopped`, taken by this release before any of its workers has run."""
        directory = tmp_path_factory.mktemp("backup")
        create_backup(
            Deployment(old_broker.address, "stopped", directory, cls.settings).settings, directory / "file"
        )
        return directory / "file"

    def test_backup_before_upgrade_keeps_every_member(self, backup_path):
        recommender = Recommender.load(backup_path)
        assert recommender.summary()["events"] == self.fixtures.expected[self.model_name]["summary"]["events"]
        assert "user_neighbours" in recommender._runner.ranker.model.stack.members.by_name

    @pytest.mark.usefixtures("backup_path")
    @pytest.mark.parametrize("app", ["stopped", "killed"])
    def test_app_resumes_with_no_list_missing_or_repeated(self, app, old_broker, tmp_path):
        shop, learned_count = self.fixtures.shop, self.fixtures.expected[self.model_name]["summary"]["events"]
        deployment = Deployment(old_broker.address, app, tmp_path, self.settings | SESSION_SETTINGS)
        derived = [topic.name for topic in topics.list_derived_topics(deployment.settings)]
        assert plan_reset(deployment.settings) == (derived, {})
        with deployment:
            names = deployment.names
            for topic in (names.events, names.items, names.users):
                assert not PartitionAdmin(deployment.settings).get_offset_range(topic)
            old_values = [record.value() for record in deployment.read_topic(names.recommendations)]
            assert (sum(map(bool, old_values)) < learned_count) == (app == "killed")

            total_count = assert_later_events_are_learned(deployment, self.fixtures, self.model_name)

            published = [
                value for _, value in deployment.wait_for_recommendations(total_count + self.tombstone_count)
            ]
            assert published[: len(old_values)] == old_values
            lists = [json.loads(value) for value in published if value]
            assert [response["seq"] for response in lists] == list(range(total_count))
            assert published.count(None) == self.tombstone_count
            assert len(lists[-1]["items"]) == shop["settings"]["rules.list_length"]
            assert lists[-1].get("placement") == shop["settings"].get("rules.placement")
            assert int(deployment.get_topic_config(names.items)["delete.retention.ms"]) > 10**12

            deployment.stop_workers()
            assert reset_app(deployment.settings) == (derived, {})


class TestFormat1(ResumedAppTests):
    fixtures, settings, model_name = FORMAT_1, FORMAT_1.shop["settings"], "default"
    tombstone_count = 13
    """For 10 merged visitors and 3 erased users."""


class TestFormat2(ResumedAppTests):
    fixtures, settings, model_name = FORMAT_2, {}, "backup"
    tombstone_count = 14
    """For 10 merged visitors and 4 erased users."""

    def test_snapshots_give_same_state_as_released_backup(self, backup_path, tmp_path):
        assert_no_value_lost(
            read_metadata(backup_path), read_metadata(FORMAT_2.extract_model("backup", tmp_path))
        )
        recommender, expected = Recommender.load(backup_path), FORMAT_2.expected["backup"]
        assert_same_lists(get_lists(recommender, expected["lists"]), expected["lists"])
        assert_contains(recommender.summary(), expected["summary"])

    def test_erasures_topic_is_decoded(self, old_broker, tmp_path):
        deployment = Deployment(old_broker.address, "stopped", tmp_path, self.settings)
        stored = {
            erased.digest for erased in erasures.read_erasures(deployment.settings, deployment.names.erasures)
        }
        assert stored >= {hash_user_id("erased"), hash_user_id("tablet")}

    def test_released_backup_is_restored_and_continues(self, old_broker, tmp_path):
        with Deployment(
            old_broker.address, "restored", tmp_path, FORMAT_2_SETTINGS | SESSION_SETTINGS
        ) as deployment:
            # A copy of the original input, in which `restore` must find the backup's position.
            messages = [b"not JSON", *FORMAT_2.shop["learned"]]
            deployment.send_messages(messages)
            restored = restore_backup(deployment.settings, FORMAT_2.extract_model("backup", tmp_path))
            assert restored.input_offsets == {deployment.names.events: {0: len(messages)}}

            total_count = assert_later_events_are_learned(deployment, FORMAT_2, "backup")

            lists = [
                json.loads(value)
                for _, value in deployment.wait_for_recommendations(total_count - restored.event_count)
            ]
            assert [response["seq"] for response in lists] == list(range(restored.event_count, total_count))
            assert {response["placement"] for response in lists} == {"home"}
