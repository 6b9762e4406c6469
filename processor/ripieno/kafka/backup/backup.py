"""Consistent backup of a running or stopped app, as of the last block in its log."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ripieno.kafka.backup import positions
from ripieno.kafka.backup.positions import PROGRESS_ARRAY_KEY
from ripieno.kafka.client import clients
from ripieno.kafka.intake import log, logged_settings
from ripieno.kafka.intake.log import Envelope, IntakeState
from ripieno.kafka.replica.ranker import apply_log_settings, read_last_block
from ripieno.kafka.replica.replica import Replica, fetch_inboxes, retry_on_offset_out_of_range
from ripieno.pipeline import persistence, topology
from ripieno.pipeline.blocks import codec
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.topology import Role
from ripieno.settings import Settings

_Replicas = list[tuple[Role, int, Replica]]


def create_backup(settings: Settings, path: Path) -> int:
    """Write a backup to `path`, and return the number of events learned. Nothing is written to Kafka."""
    settings = apply_log_settings(settings)
    log.check_immutable_settings(settings, log.read_log_end(settings)[0])
    replicas, last_block_number, intake_state = retry_on_offset_out_of_range(
        lambda: _fetch_replicas(settings)
    )
    intake_state.settings = logged_settings.get_logged_settings(settings, intake_state)
    progress = positions.capture_progress(settings, intake_state)
    _replay_replicas(replicas, last_block_number)

    stages: dict[str, list[Any]] = defaultdict(list)
    for role, _, replica in replicas:
        stages[role.name].append(replica.stage)
    runner = Runner(logged_settings.apply_overrides(settings, progress.settings), is_restoring=True)
    # This runner can be saved but must not be fed, since it would still step its original nodes.
    runner.clusterer, runner.nodes = stages["clusterer"][0], stages["nodes"]
    runner.ranker, runner.evaluator = stages["ranker"][0], stages["evaluator"][0]
    progress_array = np.frombuffer(msgspec.json.encode(progress), np.uint8)
    persistence.save_runner(runner, path, {PROGRESS_ARRAY_KEY: progress_array})
    return runner.clusterer.metadata.seq


def _fetch_replicas(settings: Settings) -> tuple[_Replicas, int, IntakeState]:
    """Return a replica of every instance, the log's last block number, and intake's state at that block.

    Snapshots are loaded first, so that none is newer than that block, and each inbox extends to its senders'
    snapshots.
    """
    roles = topology.build_roles(settings)
    replicas = [
        (role, instance, Replica(settings, role, roles, instance, role.create_stage(instance)))
        for role in roles
        for instance in range(role.instance_count)
    ]
    last_block_number, intake_state = read_last_block(settings)
    fetch_inboxes(settings, [replica for _, _, replica in replicas])
    return replicas, last_block_number, intake_state


def _replay_replicas(replicas: _Replicas, last_block_number: int) -> None:
    """Advance all `replicas` to `last_block_number`, or raise `DataLossError`.

    Each replica forwards its output to those downstream, since the real instance may not have sent it yet.
    """
    for role, instance, replica in replicas:
        downstream_replicas = [
            other_replica
            for other_role, _, other_replica in replicas
            if role.name in other_role.upstream_roles
        ]
        for _, output in replica.replay_blocks(until_block=last_block_number):
            block = codec.encode_block(output.block)
            for downstream_replica in downstream_replicas:
                downstream_replica.joiner.add_record(
                    Envelope(replica.last_block, role=role.name, instance=instance), block
                )
        if replica.last_block != last_block_number:
            raise clients.DataLossError(
                f"Block {replica.last_block + 1} is missing from {replica.inbox_partition[0]}."
            )
