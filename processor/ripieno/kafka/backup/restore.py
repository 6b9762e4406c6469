"""Initialization of a new app from a backup or any other saved model."""

from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from ripieno.errors import UserError
from ripieno.kafka.admin import provision, reset
from ripieno.kafka.backup import positions
from ripieno.kafka.backup.positions import PROGRESS_ARRAY_KEY, InputProgress, StartPosition
from ripieno.kafka.checkpoints import remote
from ripieno.kafka.client import clients, topics
from ripieno.kafka.client.partitions import PartitionAdmin
from ripieno.kafka.intake import erasures, log, logged_settings
from ripieno.kafka.intake.log import Envelope, IntakeState, Offsets
from ripieno.pipeline import formats, persistence, topology
from ripieno.pipeline.blocks import codec
from ripieno.pipeline.blocks.entries import ErasureRecord, ForgetUser
from ripieno.pipeline.ids.deletion_registry import hash_user_id
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.topology import INTAKE
from ripieno.settings import Settings

_INITIAL_BLOCK = 0
"""Number of the log's first block, which is empty. The restored snapshots are the state after it."""


class RestoreResult(NamedTuple):
    """The outcome of a restore. `event_count` is the number of events that the model has learned."""

    event_count: int
    input_offsets: Offsets
    """Intake's start offsets. Other partitions are consumed from the beginning."""
    deleted_user_count: int
    """Number of users removed from the model because they were erased after the file was written."""


def restore_backup(settings: Settings, path: Path, start: StartPosition | None = None) -> RestoreResult:
    """Restore the model at `path` into an app with an empty log, or raise `UserError`.

    `start` applies to input partitions whose position is unknown. The log's first block is written last:
    until then workers refuse to start, and the restore can be retried.
    """
    runner = persistence.load_runner(path)
    progress = _load_progress(path)
    settings = settings.model_copy(
        update={"model": settings.model.with_stored_defaults(dict(runner.settings.model))}
    )
    _check_model_settings(settings, runner.settings, path)
    names = topics.TopicNames(settings.app)
    provision.ensure_topics(settings, is_restoring=True)
    if PartitionAdmin(settings).get_offset_range(names.log).stop:
        raise UserError(
            f"The app {settings.app} already has a log in this cluster. "
            "Restore under another --app, or after `ripieno reset`."
        )
    reset.wait_for_workers_to_stop(settings)

    saved_settings = (
        progress.settings if progress.app else logged_settings.get_explicit_settings(runner.settings)
    )
    state = IntakeState(
        0,
        log.get_immutable_settings(settings),
        dead_letter_count=progress.dead_letter_count,
        members=runner.settings.model.members,
        settings=saved_settings,
    )
    # `state` keeps the file's settings, so that intake later logs any that differ.
    settings, _ = logged_settings.merge_settings(settings, state)
    state.input_offsets, state.topic_ids = positions.resolve_start_offsets(settings, progress, start)
    deleted_user_count = _apply_newer_erasures(settings, runner)

    sender = clients.Sender(settings, {"message.timeout.ms": int(2 * clients.REQUEST_TIMEOUT_SECONDS * 1000)})
    with clients.translate_kafka_errors("write the restored model"):
        # Add 1 ms as the clusterer does, so that a replay also skips records with the same timestamp.
        erasure_times = runner.clusterer.metadata.erasures.cutoffs
        erasure_records = (
            ErasureRecord(digest, erased_at + 1, erased_until + 1)
            for digest, (erased_at, erased_until) in erasure_times.items()
        )
        for key, value in erasures.encode_erasures(erasure_records):
            sender.send(names.erasures, key, value)
        for role in topology.build_roles(settings):
            stages = [stage for name, stage in runner.stages.values() if name == role.name]
            for instance in range(role.instance_count):
                # All ranker instances start from the single saved ranker.
                arrays = stages[instance % len(stages)].snapshot()
                remote.save_snapshot(
                    sender, (names.get_changelog_topic(role), instance), arrays, _INITIAL_BLOCK
                )
        key = log.encode_envelope(Envelope(_INITIAL_BLOCK, role=INTAKE, intake=state))
        sender.send(names.log, key, codec.encode_block(codec.Block(_INITIAL_BLOCK, [])), partition=0)
        sender.flush()
    if PartitionAdmin(settings).get_offset_range(names.log).stop != 1:
        raise UserError(
            f"Another producer wrote to {names.log} during the restore. "
            "Stop it, run `ripieno reset`, and restore again."
        )
    return RestoreResult(runner.clusterer.metadata.seq, state.input_offsets, deleted_user_count)


def _load_progress(path: Path) -> InputProgress:
    """Return the input progress in the file at `path`, which is empty for a plain saved model."""
    with np.load(path, allow_pickle=False) as archive:
        try:
            if PROGRESS_ARRAY_KEY not in archive:
                return InputProgress()
            data = formats.upgrade_backup_progress(
                archive[PROGRESS_ARRAY_KEY].tobytes(), int(archive["format"])
            )
            return msgspec.json.decode(data, type=InputProgress)
        except Exception as error:  # A corrupt archive can raise many types, as in `persistence.load_runner`.
            raise UserError(f"{path} is corrupt: cannot decode its input progress.") from error


def _check_model_settings(settings: Settings, saved_settings: Settings, path: Path) -> None:
    """Raise `UserError` if the model settings differ from `saved_settings`.

    `memberships` and `members` are exempt: the snapshots store the former, and the log the latter.
    """
    configured, saved = (
        source.model.model_dump(mode="json", exclude={"members", "memberships"})
        for source in (settings, saved_settings)
    )
    if differences := [
        f"model.{name} = {saved[name]}, not {configured[name]}"
        for name in configured
        if configured[name] != saved[name]
    ]:
        raise UserError(
            f"{path} was trained with {'; '.join(differences)}. "
            "Omit these settings, or give the file's values."
        )


def _apply_newer_erasures(settings: Settings, runner: Runner) -> int:
    """Apply the erasures in Kafka that `runner` lacks, and return the number of users deleted.

    Otherwise a restore would bring back a user whose `forget` is newer than the file and has expired.
    """
    metadata = runner.clusterer.metadata
    newer_erasures = {
        erasure.digest: erasure
        for names in topics.list_source_apps(settings)
        for erasure in erasures.read_erasures(settings, names.erasures)
        if not metadata.erasures.has_deletion_since(erasure.digest, erasure.records_before - 1)
    }
    affected_users = (
        [user_id for user_id in metadata.users.rows if hash_user_id(user_id) in newer_erasures]
        if newer_erasures
        else []
    )
    runner.feed_entries(
        [
            ForgetUser(user_id, newer_erasures[hash_user_id(user_id)].records_before - 1)
            for user_id in affected_users
        ]
    )
    runner.feed_entries(newer_erasures.values())
    return len(affected_users)
