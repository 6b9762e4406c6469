"""Helpers that run intake in a thread and read the log that it writes."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from ripieno.errors import UserError
from ripieno.kafka.client import clients
from ripieno.kafka.intake import intake, log
from ripieno.pipeline.blocks import codec
from ripieno.pipeline.blocks.entries import EventBatch
from tests.kafka.support.deployment import wait_until


class StubStatusMonitor:
    """A `StatusMonitor` stub with fixed values. The defaults never cause backpressure."""

    def __init__(self, finished_block=10**9, heartbeat_age=0):
        self.finished_block, self.heartbeat_age = finished_block, heartbeat_age

    def get_finished_block(self):
        return self.finished_block

    def get_intake_heartbeat_age(self):
        return self.heartbeat_age

    def is_gap_accepted(self, gap):
        return False

    def get_max_state_bytes(self):
        return 0


@contextmanager
def run_intake(deployment, monitor=None):
    """Run intake in a thread and yield its future. On exit, raise any unexpected error from it."""
    stop_event = threading.Event()
    with ThreadPoolExecutor() as pool:
        worker = intake.Intake(deployment.settings, monitor or StubStatusMonitor(), Counter())
        future = pool.submit(worker.run, stop_event)
        try:
            yield future
        finally:
            stop_event.set()
            if (error := future.exception()) and not isinstance(
                error, UserError | clients.RestartRequiredError
            ):
                raise error


def read_log_parts(deployment):
    """Return the parts of all valid blocks in the log, asserting that block numbers are consecutive."""
    records = [
        record
        for record in deployment.read_topic(deployment.names.log)
        if log.decode_envelope(record.key()).is_valid_at(record.offset())
    ]
    assert [log.decode_envelope(record.key()).block_number for record in records] == list(range(len(records)))
    return [part for record in records for part in codec.decode_block(record.value()).parts]


def wait_for_logged_items(deployment, min_count):
    """Return the item ids of the events in the log, once there are at least `min_count`."""

    def get_items_if_complete():
        items = [
            item for part in read_log_parts(deployment) if isinstance(part, EventBatch) for item in part.item
        ]
        return len(items) >= min_count and items

    return wait_until(get_items_if_complete, 30)
