"""A model setting that the user does not give comes from the stored state. A conflicting one is rejected."""

import pickle

import pytest

from ripieno import Recommender
from ripieno.errors import UserError
from ripieno.kafka.admin.reset import reset_app
from ripieno.kafka.backup.backup import create_backup
from ripieno.kafka.backup.restore import restore_backup
from ripieno.kafka.client.clients import RestartRequiredError
from ripieno.kafka.intake import log, logged_settings
from ripieno.kafka.worker import run_preflight_checks
from ripieno.settings.loading import load_settings
from ripieno.settings.model import PRESETS, ModelSettings
from tests.kafka.support.deployment import FAST_SETTINGS, Deployment, make_events
from tests.kafka.support.intake import run_intake, wait_for_logged_items

NON_DEFAULT_VALUES = {
    "model.learner": "isgd",
    "model.routing": "random",
    "model.nodes": 2,
    "model.overlap": 0.25,
    "model.overlap_rule": "uniform",
    "model.inertia": 0.5,
    "model.catch_up": 3,
    "model.factors": 8,
    "model.iterations": 3,
    "model.learning_rate": 0.1,
    "model.regularization": 0.2,
    "model.shortlist": None,
    "model.votes": 64,
    "model.candidates": 128,
    "model.ranking": "votes",
    "model.train_every": 2,
    "model.seed": 9,
    "rankers": 2,
}


def make_settings(overrides={}, preset=None):  # noqa: B006
    return load_settings(preset, overrides=overrides, use_environment=False)


def make_envelope(settings):
    envelope = log.Envelope(0, intake=log.IntakeState(0, log.get_immutable_settings(settings)))
    return log.decode_envelope(log.encode_envelope(envelope))


def read_stored_settings(deployment):
    return log.read_log_end(deployment.settings)[0].intake.immutable_settings


@pytest.fixture
def make_deployment(broker, app, tmp_path):
    return lambda overrides={}: Deployment(broker.address, app, tmp_path, FAST_SETTINGS | overrides)


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_name_is_inferred_from_log(preset):
    envelope = make_envelope(make_settings({"model.nodes": 3}, preset))
    assert log.resolve_resume_settings(make_settings(), envelope).preset == preset


def test_every_unset_setting_comes_from_log():
    original = make_settings(NON_DEFAULT_VALUES)
    assert ModelSettings.model_fields.keys() - original.model.model_fields_set == {"members", "memberships"}
    resolved = log.resolve_resume_settings(make_settings({"model.seed": 9}), make_envelope(original))
    assert resolved.model_dump(exclude={"preset"}) == original.model_dump(exclude={"preset"})
    unpickled = pickle.loads(pickle.dumps(resolved))
    assert unpickled.model_dump(exclude_unset=True) == {"model": {"seed": 9}}


@pytest.mark.parametrize("key", NON_DEFAULT_VALUES)
def test_explicit_default_conflicts_with_log(key):
    default = log.get_immutable_settings(make_settings())[key]
    envelope = make_envelope(make_settings(NON_DEFAULT_VALUES))
    with pytest.raises(
        UserError, match=f"settings: {key} was {NON_DEFAULT_VALUES[key]}, and is now {default}"
    ):
        log.resolve_resume_settings(make_settings({key: default}), envelope)


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_is_not_needed_after_first_start(preset):
    original = make_settings(preset=preset)
    resolved = log.resolve_resume_settings(make_settings(), make_envelope(original))
    assert log.get_immutable_settings(resolved) == log.get_immutable_settings(original)


def test_preset_values_count_as_given():
    with pytest.raises(UserError, match=r"model\.learner was sequence, and is now isgd"):
        log.resolve_resume_settings(make_settings(preset="isgd"), make_envelope(make_settings()))


def test_memberships_file_must_be_given(tmp_path):
    (path := tmp_path / "memberships.jsonl").write_text('{"user": "u", "memberships": [0.5, 0.5]}')
    settings = make_settings({"model.memberships": path})
    envelope = make_envelope(settings)
    log.check_immutable_settings(settings, envelope)
    with pytest.raises(UserError, match=r"settings: model\.memberships was a file with checksum \w+, and"):
        log.resolve_resume_settings(make_settings(), envelope)


def test_unset_members_come_from_log_and_given_members_replace_them():
    state = log.IntakeState(0, {}, members=("nodes", "trending"), settings={})
    settings, values_to_log = logged_settings.merge_settings(make_settings(), state)
    assert (settings.model.members, values_to_log) == (("nodes", "trending"), {})
    settings, _ = logged_settings.merge_settings(make_settings({"model.members": "nodes"}), state)
    assert settings.model.members == ("nodes",)


def test_process_started_before_log_restarts_unless_its_values_were_given():
    envelope = make_envelope(make_settings({"model.seed": 9}))
    with pytest.raises(RestartRequiredError, match=r"model\.seed was 0, and is now 9"):
        log.check_immutable_settings(log.resolve_resume_settings(make_settings(), None), envelope)
    with pytest.raises(UserError, match=r"model\.seed was 9, and is now 0"):
        log.check_immutable_settings(make_settings({"model.seed": 0}), envelope)


def test_follower_app_and_reset_app_use_defaults(make_deployment, app):
    with make_deployment(NON_DEFAULT_VALUES) as original, run_intake(original):
        original.send_messages(make_events(1))
        wait_for_logged_items(original, 1)
    run_preflight_checks(make_deployment().settings)

    def assert_new_log_has_defaults(deployment):
        with deployment, run_intake(deployment):
            wait_for_logged_items(deployment, 1)
        assert read_stored_settings(deployment) == log.get_immutable_settings(make_settings())

    assert_new_log_has_defaults(make_deployment({"app": f"{app}-next", "kafka.follows": app}))
    reset_app(make_deployment().settings)
    assert_new_log_has_defaults(make_deployment())


def test_app_resumes_and_is_restored_without_model_settings(make_deployment, app, tmp_path):
    model_overrides = {"preset": "cluster-bagging", "model.nodes": 2, "model.factors": 8, "model.seed": 9}
    events = [
        {"user": str(index % 7), "item": str(index * index % 31), "ts": 1_600_000_000 + 60 * index}
        for index in range(300)
    ]
    reference = Recommender(settings=model_overrides)
    for event in events:
        reference.learn(**event)

    def learn_events(overrides, start, stop):
        with make_deployment(overrides) as deployment:
            deployment.start_workers()
            deployment.send_messages(events[start:stop])
            deployment.wait_for_summary(stop, timeout_seconds=300)
            deployment.stop_workers()
        create_backup(deployment.settings, backup_path)

    backup_path, restored_app = tmp_path / "backup", {"app": f"{app}-restored"}
    learn_events(model_overrides | {"rankers": 2}, 0, 100)
    learn_events({}, 100, 200)
    restore_backup(make_deployment(restored_app).settings, backup_path)
    learn_events(restored_app, 200, 300)
    restored = Recommender.load(backup_path)
    assert restored._runner.settings.model.model_dump() == reference._runner.settings.model.model_dump()
    assert [restored.recommend(user) for user in range(7)] == [reference.recommend(user) for user in range(7)]


def test_worker_started_before_log_exits_for_restart(make_deployment):
    with make_deployment() as deployment:
        early_worker = deployment.add_worker("clusterer")
        deployment.wait_until(early_worker.is_ready, 300)
        deployment.add_worker("intake", {"model.seed": 9})
        assert early_worker.process.wait(90) == 1
        assert "model.seed was 0, and is now 9" in early_worker.read_output()
        deployment.start_workers(["clusterer", "nodes", "ranker", "evaluator"])
        deployment.send_messages(make_events(10))
        deployment.wait_for_summary(10, timeout_seconds=300)


def test_standby_started_before_log_exits_for_restart_at_takeover(make_deployment):
    with make_deployment() as deployment:
        active_worker = deployment.add_worker("clusterer", {"model.seed": 9})
        deployment.wait_until(active_worker.is_ready, 300)
        standby_worker = deployment.add_worker("clusterer")
        deployment.wait_until(lambda: "standby" in active_worker.read_output() + standby_worker.read_output())
        deployment.add_worker("intake", {"model.seed": 9})
        deployment.wait_until(lambda: log.read_log_end(deployment.settings)[0])
        active_worker.stop()
        assert standby_worker.process.wait(90) == 1
        assert "model.seed was 0, and is now 9" in standby_worker.read_output()
