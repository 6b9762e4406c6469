"""The Faust workarounds, tested by triggering each defect in an in-process `FaustStageRunner`."""

import asyncio
import threading
import time
from collections import Counter
from contextlib import asynccontextmanager

import pytest
from aiokafka.cluster import ClusterMetadata
from aiokafka.errors import GroupAuthorizationFailedError
from faust.tables.recovery import Recovery
from faust.transport.consumer import Consumer as FaustConsumer
from faust.types import TP

from ripieno.kafka.client import clients
from ripieno.kafka.faust import workarounds
from ripieno.kafka.faust.stage_runner import FaustStageRunner
from ripieno.kafka.faust.table import PageStore
from ripieno.kafka.health import watchdog
from ripieno.kafka.intake.intake import LogWriter
from ripieno.kafka.stage.publisher import Publisher
from ripieno.pipeline.blocks.entries import InputEvent
from ripieno.pipeline.serving.host import NotReadyError
from ripieno.pipeline.stages.stage import StageOutput
from tests.kafka.support.deployment import Deployment
from tests.kafka.support.relay import RelayStage, build_relay_roles

TIMEOUT_SECONDS = 20


@pytest.fixture
def deployment(broker, app, tmp_path):
    with Deployment(broker.address, app, tmp_path, relay=True) as deployment:
        yield deployment


def append_block(deployment):
    sender = clients.Sender(deployment.settings, {"delivery.report.only.error": False})
    LogWriter(deployment.settings, sender).append_block([InputEvent("u", "i", 0)], {}, is_barrier=False)
    sender.flush()


async def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.02)


@asynccontextmanager
async def run_stage_runner(deployment):
    """Run the clusterer role as a task, and yield its runner with `counters` and `task` attached."""
    roles, stop_event = build_relay_roles(deployment.settings), asyncio.Event()
    runner = FaustStageRunner(deployment.settings, roles[0], roles, counters := Counter())
    runner.counters, runner.task = counters, asyncio.create_task(runner.run(stop_event))
    try:
        yield runner
    finally:
        stop_event.set()
        await asyncio.wait([runner.task])
    assert not runner._app.consumer._thread._thread.is_alive()


def with_event_loop(test):
    """Run the async `test` on a new event loop, and assert that all remaining tasks can be cancelled."""

    def run_test(deployment, monkeypatch):
        loop = asyncio.new_event_loop()
        loop.run_until_complete(test(deployment, monkeypatch))
        for task in (pending_tasks := asyncio.all_tasks(loop)):
            task.cancel()
        assert (
            not pending_tasks
            or not loop.run_until_complete(asyncio.wait(pending_tasks, timeout=TIMEOUT_SECONDS))[1]
        )
        loop.close()

    return run_test


@with_event_loop
async def test_paused_inbox_is_not_consumed(deployment, monkeypatch):
    inbox, was_active_at_recovery = TP(deployment.names.log, 0), []
    on_rebalance_end = workarounds.App.on_rebalance_end

    def spy_on_rebalance_end(app):
        was_active_at_recovery.append(inbox in app.consumer._active_partitions)
        on_rebalance_end(app)

    monkeypatch.setattr(workarounds.App, "on_rebalance_end", spy_on_rebalance_end)
    async with run_stage_runner(deployment) as runner:
        with pytest.raises(NotReadyError):
            await runner.read(RelayStage.get_summary)
        append_block(deployment)
        await wait_until(lambda: runner.counters["blocks"] == 1)
        assert was_active_at_recovery == [False]

        # Simulate a full queue that drains while the inbox is paused, as in a rebalance.
        consumer = runner._app.consumer
        consumer.on_buffer_full(inbox)
        consumer.pause_partitions({inbox})
        consumer.on_buffer_drop(inbox)
        assert inbox not in consumer._active_partitions

        # Produce a record during a poll whose partition set has become empty.
        sender = clients.Sender(deployment.settings, {"delivery.report.only.error": False})
        writer = LogWriter(deployment.settings, sender)
        for block_count in (2, 3, 4):
            FaustConsumer.resume_partitions(consumer, {inbox})
            await wait_until(lambda: runner.counters["blocks"] == block_count - 1)  # noqa: B023
            await asyncio.sleep(0.1)
            consumer.pause_partitions({inbox})
            writer.append_block([InputEvent("u", "i", 0)], {}, is_barrier=False)
            await asyncio.sleep(0.2)
        FaustConsumer.resume_partitions(consumer, {inbox})
        await wait_until(lambda: runner.counters["blocks"] == 4)
        assert (await runner.read(RelayStage.get_summary))["events"] == 4


@with_event_loop
async def test_fetch_max_wait_is_overridden(deployment, monkeypatch):
    async with run_stage_runner(deployment) as runner:
        await wait_until(runner.is_ready)
        client, max_wait_values = runner._app.consumer._thread._consumer._client, set()
        send = client.send

        def spy_on_send(node, request, **options):
            max_wait_values.add(getattr(request, "_max_wait_ms", None))
            return send(node, request, **options)

        monkeypatch.setattr(client, "send", spy_on_send)
        await wait_until(lambda: max_wait_values - {None})
        assert max_wait_values - {None} == {workarounds.FETCH_WAIT_MS}


@with_event_loop
async def test_partition_without_position_does_not_crash(deployment, monkeypatch):
    append_block(deployment)
    async with run_stage_runner(deployment) as runner:
        await wait_until(lambda: runner.counters["blocks"] == 1)
        consumer, inbox = runner._app.consumer, TP(deployment.names.log, 0)
        state = consumer._thread._consumer._subscription.subscription.assignment.state_value(inbox)
        with monkeypatch.context() as patch:
            patch.setattr(state, "_position", None)
            assert consumer.verify_event_path(time.monotonic(), inbox) is None


@with_event_loop
async def test_topic_missing_at_rebalance_is_assigned_after_refresh(deployment, monkeypatch):
    async with run_stage_runner(deployment) as runner:
        with monkeypatch.context() as patch:
            patch.setattr(ClusterMetadata, "partitions_for_topic", lambda *_: None)
            await wait_until(lambda: runner._generation > 0)
            assert not runner._loading_instances
        await wait_until(runner.is_ready)


def test_broker_url_environment_variable_is_ignored(monkeypatch):
    monkeypatch.setenv("BROKER_URL", "redis://127.0.0.1:1")
    assert workarounds.App("app", broker="kafka://127.0.0.1:2").conf.broker[0].port == 2


@with_event_loop
async def test_worker_exits_on_stage_error(deployment, monkeypatch):
    monkeypatch.setattr(RelayStage, "step", lambda *_: 1 / 0)
    append_block(deployment)
    async with run_stage_runner(deployment) as runner:
        await wait_until(runner.task.done)
    assert isinstance(runner.task.exception(), ZeroDivisionError)


@with_event_loop
async def test_worker_exits_on_faust_crash(deployment, monkeypatch):
    async def raise_error(*_):
        raise LookupError

    monkeypatch.setattr(Recovery, "_build_highwaters", raise_error)
    async with run_stage_runner(deployment) as runner:
        await wait_until(runner.task.done)
    assert isinstance(runner.task.exception(), LookupError)


@with_event_loop
async def test_worker_exits_on_recovery_write_error(deployment, monkeypatch):
    def raise_error(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(PageStore, "apply_changelog_batch", raise_error)
    deployment.send_messages([b"a page"], deployment.names.add_prefix("clusterer-snapshots"), key=b"#")
    async with run_stage_runner(deployment) as runner:
        await wait_until(runner.task.done)
    assert isinstance(runner.task.exception(), OSError)


@with_event_loop
async def test_worker_exits_on_fatal_group_error(deployment, monkeypatch):
    monkeypatch.setattr(watchdog, "CHECK_INTERVAL_SECONDS", 0.2)
    async with run_stage_runner(deployment) as runner:
        await wait_until(runner.is_ready)
        runner._app.consumer._thread._consumer._coordinator._pending_exception = (
            GroupAuthorizationFailedError()
        )
        await wait_until(runner.task.done)
    assert "GroupAuthorizationFailed" in str(runner.task.exception())


@with_event_loop
async def test_worker_exits_on_stalled_commit(deployment, monkeypatch):
    monkeypatch.setattr(watchdog, "CHECK_INTERVAL_SECONDS", 0.2)
    monkeypatch.setattr(watchdog, "STALL_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(
        RelayStage, "step", lambda _, blocks, pause: StageOutput(blocks[0], [(b"ann", b"list")])
    )
    monkeypatch.setattr(Publisher, "_commit_batch", lambda *_: release_event.wait(TIMEOUT_SECONDS))
    release_event = threading.Event()
    append_block(deployment)
    async with run_stage_runner(deployment) as runner:
        await wait_until(runner.task.done)
    release_event.set()
    assert "publishing after block" in str(runner.task.exception())


@with_event_loop
async def test_worker_exits_on_lag_without_progress(deployment, monkeypatch):
    monkeypatch.setattr(watchdog, "CHECK_INTERVAL_SECONDS", 0.2)
    monkeypatch.setattr(watchdog, "STALL_TIMEOUT_SECONDS", 0)
    append_block(deployment)
    async with run_stage_runner(deployment) as runner:
        await wait_until(lambda: runner.counters["blocks"] == 1)
        runner._app.consumer.pause_partitions({TP(deployment.names.log, 0)})
        append_block(deployment)
        await wait_until(runner.task.done)
    assert "with unconsumed records" in str(runner.task.exception())
