"""Test deployment of an app: worker processes, and plain Kafka clients for its input and output."""

import itertools
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic

from ripieno.kafka.admin.provision import ensure_topics
from ripieno.kafka.client import clients, topics
from ripieno.kafka.health.status_monitor import StatusMonitor
from ripieno.local.processes import find_free_port, spawn_process, terminate_processes
from ripieno.settings.loading import load_settings
from tests.kafka.support import child

ROLES = ("intake", "clusterer", "nodes", "ranker", "evaluator")
FAST_SETTINGS = {"kafka.session_seconds": 3, "kafka.checkpoint_events": 1000}
_SINGLE_THREAD_ENV = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def make_events(count, start=0):
    return [{"user": str(index % 97), "item": str(index)} for index in range(start, start + count)]


def wait_until(condition, timeout_seconds=90, get_diagnostics=lambda: ""):
    """Poll `condition` and return its first truthy result, or fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"Condition not met after {timeout_seconds} s. {get_diagnostics()}"
        )
        time.sleep(0.1)
    return result


class ForkedProcess:
    """A `Popen`-like worker process from a fork server that has preloaded the imports and kernels."""

    stdin = None
    _context = multiprocessing.get_context("forkserver")
    _context.set_forkserver_preload(["pytest", "tests.kafka.support.preloaded"])
    _lock = threading.Lock()

    def __init__(self, *arguments):
        self._process = self._context.Process(target=child.main, args=arguments, daemon=True)
        with self._lock:
            self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    def poll(self):
        with self._lock:
            return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=60):
        wait_until(lambda: self.poll() is not None, timeout)
        return self.returncode

    def send_signal(self, signal_number):
        if self.poll() is None:
            os.kill(self.pid, signal_number)


class WorkerProcess:
    """A handle to one worker process, its log file and its fault injection commands."""

    def __init__(self, role, worker_config, path_prefix, use_fork_server):
        self.role = role
        self.log_file = path_prefix.with_suffix(".log")
        self._command_path = path_prefix.with_suffix(".command")
        self.log_file.touch()
        self.port = int(worker_config["overrides"].get("http.address", ":0").rpartition(":")[2])
        if use_fork_server:
            self.process = ForkedProcess(role, path_prefix, worker_config)
        else:
            self.process = spawn_process(
                [sys.executable, "-m", "tests.kafka.support.child", role, path_prefix],
                cwd=Path(__file__).parents[3],
                env=os.environ | _SINGLE_THREAD_ENV | {"WORKER_CONFIG": json.dumps(worker_config)},
            )

    def is_alive(self):
        return self.process.poll() is None

    def is_ready(self):
        return self.is_alive() and self._command_path.with_suffix(".ready").exists()

    def read_output(self):
        return self.log_file.read_text(errors="replace")

    def send_command(self, command):
        """Inject a fault. `command` is "fill_disk" or one of `child.CHECKPOINT_STEPS`."""
        self._command_path.write_text(command)

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        terminate_processes([self.process], 0)

    def stop(self):
        terminate_processes([self.process], 30)


class Deployment:
    """An app under test. Entering the context creates its topics, and exiting kills its workers.

    With `relay`, `RelayStage` replaces the real stages. Without `use_fork_server`, each worker starts in a
    new interpreter, as in production.
    """

    def __init__(
        self, brokers, app, directory, overrides=FAST_SETTINGS, preset=None, relay=False, use_fork_server=True
    ):
        self.directory, self._use_fork_server = directory, use_fork_server
        overrides = {"brokers": brokers, "app": app, "state_dir": str(directory / "state"), **overrides}
        self._worker_config = {"preset": preset, "overrides": overrides, "relay": relay}
        self.settings = load_settings(preset, overrides=overrides, use_environment=False)
        self.names = topics.TopicNames(self.settings.app)
        self.config = clients.build_client_config(self.settings)
        self.producer = Producer(self.config | {"enable.idempotence": True, "message.max.bytes": 50_000_000})
        self.workers = []
        self._worker_ids = itertools.count()

    def __enter__(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        ensure_topics(self.settings)
        self.monitor = StatusMonitor(self.settings)
        return self

    def __exit__(self, *_):
        terminate_processes([worker.process for worker in self.workers], 0)
        self.monitor.close()

    def add_worker(self, role, overrides={}):  # noqa: B006
        """Start and return a worker of `role`, with additional settings `overrides`."""
        http_overrides = (
            {"http.address": f"127.0.0.1:{find_free_port()}", "http.drain_seconds": 2}
            if role == "server"
            else {}
        )
        worker_config = self._worker_config | {
            "overrides": self._worker_config["overrides"] | http_overrides | overrides
        }
        worker = WorkerProcess(
            role, worker_config, self.directory / f"{role}-{next(self._worker_ids)}", self._use_fork_server
        )
        self.workers.append(worker)
        return worker

    def start_workers(self, roles=ROLES):
        return [self.add_worker(role) for role in roles]

    def stop_workers(self):
        terminate_processes([worker.process for worker in self.workers], 30)

    def get_running_workers(self, role):
        return [worker for worker in list(self.workers) if worker.role == role and worker.is_alive()]

    def send_messages(self, messages, topic=None, **options):
        """Produce `messages` to `topic` (default: events) and flush. Bytes and None are not JSON-encoded."""
        for message in messages:
            value = message if isinstance(message, bytes | None) else json.dumps(message)
            self.producer.produce(topic or self.names.events, value, **options)
        assert self.producer.flush(60) == 0

    def create_topic(self, topic, partition_count=1, **config):
        admin = clients.create_admin_client(self.settings)
        admin.create_topics([NewTopic(topic, partition_count, config=config)])[topic].result()
        wait_until(lambda: topic in topics.get_partition_counts(admin))

    def delete_topic(self, topic):
        admin = clients.create_admin_client(self.settings)
        admin.delete_topics([topic])[topic].result()
        wait_until(lambda: topic not in topics.get_partition_counts(admin))

    def alter_topic_config(self, topic, config):
        admin, resource = clients.create_admin_client(self.settings), ConfigResource("topic", topic)
        for key, value in config.items():
            resource.add_incremental_config(
                ConfigEntry(key, str(value), incremental_operation=AlterConfigOpType.SET)
            )
        admin.incremental_alter_configs([resource])[resource].result()

    def get_topic_config(self, topic):
        admin, resource = clients.create_admin_client(self.settings), ConfigResource("topic", topic)
        return {
            key: entry.value for key, entry in admin.describe_configs([resource])[resource].result().items()
        }

    def list_topics(self):
        """Return the names of the app's existing topics, without the app prefix."""
        partition_counts = topics.get_partition_counts(clients.create_admin_client(self.settings))
        prefix = self.names.add_prefix("")
        return {name.removeprefix(prefix) for name in partition_counts if name.startswith(prefix)}

    def wait_until(self, condition, timeout_seconds=90):
        return wait_until(condition, timeout_seconds, self.get_diagnostics)

    def wait_for_summary(self, event_count, skipped_count=0, timeout_seconds=90):
        """Return the summary once it has at least `event_count` events and `skipped_count` skipped inputs."""

        def get_summary_if_reached():
            summary = self.monitor.get_status()["summary"]
            return (
                summary
                and summary["events"] >= event_count
                and summary["skipped"] >= skipped_count
                and summary
            )

        return self.wait_until(get_summary_if_reached, timeout_seconds)

    def wait_until_caught_up(self):
        """Wait until there is no input lag and every stage has processed the last block."""

        def is_caught_up():
            status = self.monitor.get_status()
            rows = status["stages"]
            return not status["input_lag"] and all(
                row["state"] == "running" and not row["lag"] for row in rows
            )

        self.wait_until(is_caught_up)

    def read_topic(self, topic, isolation="read_committed"):
        """Return all records of `topic`, read by a plain consumer with the given `isolation` level."""
        config = {"group.id": "test-reader", "enable.partition.eof": True, "isolation.level": isolation}
        with closing(Consumer(self.config | config | {"fetch.wait.max.ms": 20})) as consumer:
            pending_partitions = set(consumer.list_topics(topic, 30).topics[topic].partitions)
            consumer.assign(
                [TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in pending_partitions]
            )
            records = []
            while pending_partitions:
                for record in consumer.consume(10_000, 0.05):
                    if not record.error():
                        records.append(record)
                    elif record.error().code() == KafkaError._PARTITION_EOF:
                        pending_partitions.discard(record.partition())
        return records

    def wait_for_recommendations(self, min_count, timeout_seconds=20):
        """Return the recommendations topic's (key, value) pairs once there are `min_count`, or on timeout."""
        deadline = time.monotonic() + timeout_seconds
        while (
            len(records := self.read_topic(self.names.recommendations)) < min_count
            and time.monotonic() < deadline
        ):
            time.sleep(0.1)
        return [(record.key(), record.value()) for record in records]

    def get_diagnostics(self):
        """Return the stage statuses and the ends of the latest worker logs, for assertion messages."""
        logs = [f"--- {worker.log_file}\n{worker.read_output()[-1500:]}" for worker in self.workers[-10:]]
        return "\n".join([*map(str, self.monitor.get_status()["stages"]), *logs])
