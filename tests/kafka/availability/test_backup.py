"""Backup and restore, within one cluster and across clusters."""

import json
import shutil

import pytest

from ripieno import Recommender
from ripieno.errors import UserError
from ripieno.kafka.admin.provision import ensure_topics
from ripieno.kafka.admin.reset import reset_app
from ripieno.kafka.backup import positions
from ripieno.kafka.backup.backup import create_backup
from ripieno.kafka.backup.restore import restore_backup
from ripieno.kafka.checkpoints import remote
from ripieno.kafka.client import topics
from ripieno.kafka.intake import erasures
from ripieno.kafka.intake.log import IntakeState
from ripieno.pipeline.ids.deletion_registry import hash_user_id
from ripieno.pipeline.serving.request import Request
from tests.cli.process_helpers import run_cli
from tests.kafka.support import reference
from tests.kafka.support.deployment import FAST_SETTINGS, ROLES, Deployment, make_events

SMALL_MODEL_SETTINGS = FAST_SETTINGS | {"model.nodes": 2}


def mirror_records(records, deployment, topic):
    """Produce `records` to `topic` with their original keys, values and timestamps, as a mirror does."""
    for record in records:
        deployment.producer.produce(topic, record.value(), record.key(), timestamp=record.timestamp()[1])
    deployment.send_messages([])


@pytest.mark.slow
def test_restore_on_new_cluster_matches_reference_run(broker, secure_broker, app, tmp_path):
    model_path, rules = tmp_path / "shop.ripieno", {"rules.list_length": 7}
    with Deployment(
        broker.address, app, tmp_path / "old", SMALL_MODEL_SETTINGS | rules | {"rankers": 2}
    ) as source_app:
        with pytest.raises(UserError, match="has no log at"):
            create_backup(source_app.settings, model_path)
        values = reference.load_synthetic_shop(source_app, 3000)
        source_app.send_messages(
            [
                *values[:2000],
                {"user": "deleted-user", "item": "1"},
                {"user": "deleted-user", "type": "forget"},
            ]
        )
        source_app.start_workers()
        source_app.wait_for_summary(1900)
        # With the nodes down, the stages stop at different blocks, and the backup must replay the rest.
        source_app.get_running_workers("nodes")[0].kill()
        source_app.send_messages(values[2000:2500])
        backup_reference = reference.run_reference(source_app)
        source_app.wait_until(
            lambda: create_backup(source_app.settings, model_path) == backup_reference.summary["events"]
        )
        source_app.stop_workers()
        source_app.send_messages(values[2500:])
        final_reference = reference.run_reference(source_app)

    saved_model, ranker = Recommender.load(model_path), backup_reference.runner.ranker
    for user in ranker.model.metadata.users.rows:
        assert saved_model.recommend(user)["items"] == ranker.service.recommend(user, Request())["items"]

    # The target has default rules and one ranker. Its mirror omits 700 records, so offsets differ.
    with Deployment(secure_broker.broker.address, app, tmp_path / "new", SMALL_MODEL_SETTINGS) as target_app:
        shutil.copytree(tmp_path / "old" / "state", tmp_path / "new" / "state")
        rejected_worker = target_app.add_worker("ranker")
        assert rejected_worker.process.wait() == 2
        assert "from another Kafka cluster" in rejected_worker.read_output()
        assert list(topics.get_state_directory(target_app.settings).glob("ranker-*/*/**/*.db"))

        mirror_records(
            source_app.read_topic(source_app.names.events)[700:], target_app, target_app.names.events
        )
        assert restore_backup(target_app.settings, model_path).input_offsets == {
            target_app.names.events: {0: 2502 - 700}
        }
        assert hash_user_id("deleted-user") in {
            erasure.digest
            for erasure in erasures.read_erasures(target_app.settings, target_app.names.erasures)
        }
        target_app.start_workers([*ROLES, "server"])
        expected = final_reference.messages[len(backup_reference.messages) :]
        assert target_app.wait_for_recommendations(len(expected), 90) == expected
        assert target_app.wait_for_summary(final_reference.summary["events"]) == final_reference.summary
        assert not reference.count_server_mismatches(target_app, final_reference.runner)
        with pytest.raises(UserError, match="already has a log"):
            restore_backup(target_app.settings, model_path)


def save_trained_model(path):
    """Train a model in process on 300 events, save it to `path`, and return `path`."""
    model = Recommender(settings={"model.nodes": 2, "rules.list_length": 3})
    for event in make_events(300):
        model.learn(event["user"], event["item"])
    model.save(path)
    return path


@pytest.mark.slow
def test_cli_restores_python_model_and_applies_newer_erasures(make_deployment, tmp_path):
    model_path, backup_path = save_trained_model(tmp_path / "history.ripieno"), tmp_path / "backup.ripieno"
    with make_deployment(SMALL_MODEL_SETTINGS) as deployment:
        settings = deployment.settings
        options = ("--brokers", settings.brokers, "--app", settings.app, "--set", "model.nodes=2")
        deployment.send_messages(make_events(300))
        assert "--from end" in run_cli("restore", model_path, *options, expected_exit_code=2).stderr
        assert (
            "--from takes"
            in run_cli("restore", model_path, "--from", "soon", *options, expected_exit_code=2).stderr
        )
        assert "resumes at 0:300" in run_cli("restore", model_path, "--from", "end", *options).stdout
        deployment.start_workers()
        deployment.send_messages([{"user": "5", "item": "1"}, {"user": "7", "type": "forget"}])
        (_, list_value), tombstone = deployment.wait_for_recommendations(2, 90)
        assert (json.loads(list_value)["seq"], len(json.loads(list_value)["items"]), tombstone) == (
            300,
            3,
            (b"7", None),
        )
        assert "after 301 events" in run_cli("backup", backup_path, *options[:4]).stdout

        deployment.stop_workers()
        reset_app(settings)
        assert restore_backup(settings, backup_path) == (
            301,
            {deployment.names.events: {0: 302}} | _get_metadata_topic_offsets(deployment),
            0,
        )
        reset_app(settings)
        assert restore_backup(settings, model_path, "end").deleted_user_count == 1
        create_backup(settings, backup_path)
    ranker = Recommender.load(backup_path)._runner.ranker
    assert ranker.service.get_history("5") and not ranker.service.get_history("7")


def _get_metadata_topic_offsets(deployment):
    return {deployment.names.items: {0: 0}, deployment.names.users: {0: 0}}


def test_incompatible_or_interrupted_restore_blocks_startup(make_deployment, tmp_path, monkeypatch):
    model_path = save_trained_model(tmp_path / "history.ripieno")
    settings = make_deployment(SMALL_MODEL_SETTINGS).settings
    with pytest.raises(UserError, match=r"model\.nodes = 2, not 3"):
        restore_backup(make_deployment({"model.nodes": 3}).settings, model_path)
    (invalid_path := tmp_path / "invalid").write_text("user,item")
    with pytest.raises(UserError, match="not a saved Ripieno model"):
        restore_backup(settings, invalid_path)

    def save_then_interrupt(*arguments, save=remote.save_snapshot):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(remote, "save_snapshot", save_then_interrupt)
        restore_backup(settings, model_path)
    with pytest.raises(UserError, match="an incomplete restore"):
        ensure_topics(settings)
    assert restore_backup(settings, model_path).event_count == 300
    ensure_topics(settings)
    backup_path = tmp_path / "backup"
    assert create_backup(settings, backup_path) == 300
    original_model, restored_model = (Recommender.load(path) for path in (model_path, backup_path))
    assert original_model.recommend("5")["items"] == restored_model.recommend("5")["items"] != []
    assert original_model.summary() == restored_model.summary()


def test_start_offset_is_resolved_or_from_option_is_required(make_deployment):
    with make_deployment() as deployment:
        settings, topic = deployment.settings, deployment.names.events

        def recreate_topic(indexes, item_prefix="", first_ms=10**12):
            deployment.delete_topic(topic)
            deployment.create_topic(topic, **{"retention.ms": "-1"})
            for index in indexes:
                deployment.producer.produce(topic, f"{item_prefix}{index}", timestamp=first_ms + index)
            deployment.send_messages([])

        def resolve_offset(start=None):
            return positions.resolve_start_offsets(settings, progress, start)[0].get(topic, {}).get(0)

        recreate_topic(range(100))
        topic_ids = {
            topic: positions.resolve_start_offsets(settings, positions.InputProgress(), "start")[1][topic]
        }
        progress = positions.capture_progress(settings, IntakeState(0, {}, {topic: {0: 80}}, topic_ids))
        assert resolve_offset() == resolve_offset("start") == 80
        recreate_topic(range(30, 100))
        assert resolve_offset() == 50
        recreate_topic(range(100), first_ms=11 * 10**11)  # The same records, with new timestamps.
        assert resolve_offset() == 80
        recreate_topic(range(80, 100))
        assert resolve_offset() is None
        recreate_topic(range(100), "other")
        with pytest.raises(UserError, match="--from"):
            resolve_offset()
        assert [resolve_offset(start) for start in ("start", "end", 10**12 + 60)] == [None, 100, 60]
