"""A local Apache Kafka broker on loopback, for the demo, the tests and development."""

import base64
import contextlib
import fcntl
import secrets
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Self

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from ripieno.errors import UserError
from ripieno.local.distribution import KafkaUnavailableError, find_jars, find_java
from ripieno.local.processes import LOOPBACK, find_free_port, spawn_process, terminate_processes

START_TIMEOUT_SECONDS = 180
STOP_TIMEOUT_SECONDS = 30

_JVM_OPTIONS = (
    "-Xms256m",
    "-Xmx768m",
    # On a few shared cores, the optimizing compiler and a concurrent collector cost more than they save.
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:CompileThresholdScaling=0.3",
    "-Xmn128m",
    # UseTransparentHugePages is recognized only on Linux.
    "-XX:+IgnoreUnrecognizedVMOptions",
    "-XX:+UseTransparentHugePages",
    "-XX:-UsePerfData",
    "-XX:+ExitOnOutOfMemoryError",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
)

_SERVER_PROPERTIES: dict[str, object] = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "log.dirs": "data",
    "num.network.threads": 2,
    "num.io.threads": 2,
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    "share.coordinator.state.topic.replication.factor": 1,
    "share.coordinator.state.topic.min.isr": 1,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    # A broker starts serving after a few heartbeats, and after a kill only once its old session expires.
    "broker.heartbeat.interval.ms": 250,
    "broker.session.timeout.ms": 5000,
    # Deleted records free disk space one segment at a time.
    "log.segment.bytes": 64 << 20,
    "log.retention.check.interval.ms": 2000,
    "log.initial.task.delay.ms": 2000,
    "log.segment.delete.delay.ms": 1000,
    "log.cleaner.backoff.ms": 1000,
    "log.cleaner.dedupe.buffer.size": 32 << 20,
}


class Broker:
    """A Kafka node in KRaft mode, which can be stopped or killed and then restarted with the same data.

    The JVM is killed when the process that started it exits.

    Args:
        directory: Holds the data, the configuration and the log file.
        port: The PLAINTEXT port. By default, a free one.
        protocols: Security protocols, such as SASL_SSL, that each get an additional listener.
        properties: Overrides of the server properties.
        cluster_id: By default, a random one. Nodes form a cluster if they share it and their `properties`
            name the same quorum.
        controller_port: By default, a free port on each start.
    """

    def __init__(
        self,
        directory: Path,
        port: int | None = None,
        protocols: Sequence[str] = (),
        properties: Mapping[str, object] = {},
        cluster_id: str | None = None,
        controller_port: int | None = None,
    ) -> None:
        self._cluster_id, self._controller_port = cluster_id or generate_cluster_id(), controller_port
        self.directory = directory
        self.log_file = directory / "ripieno-broker.log"
        self._ports = {"PLAINTEXT": port or find_free_port()} | {
            protocol: find_free_port() for protocol in protocols
        }
        self.address = self.get_address("PLAINTEXT")
        self._overrides = properties
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def get_address(self, protocol: str) -> str:
        """Return `host:port` of the listener for the security `protocol`."""
        return f"{LOOPBACK}:{self._ports[protocol]}"

    @property
    def pid(self) -> int | None:
        """The JVM's process id, or None if it is not running."""
        return self._process.pid if self._process and self._process.poll() is None else None

    def start(self) -> None:
        """Start the broker, formatting its storage if new, and block until it serves clients.

        Raises `KafkaUnavailableError` if Java or Kafka is missing or fails to start, and `UserError` if a
        port or the directory is in use.
        """
        java_command = [find_java(), *_JVM_OPTIONS, "-cp", str(find_jars() / "*")]
        self._check_ports()
        self.directory.mkdir(parents=True, exist_ok=True)
        with self.log_file.open("ab") as log_stream:
            self._acquire_lock(log_stream)
            config = self._write_config()
            spawn_options = {"cwd": self.directory, "stdout": log_stream, "stderr": log_stream}
            try:
                if not (self.directory / "data" / "meta.properties").exists():
                    format_arguments = ["kafka.tools.StorageTool", "format", "-c", config]
                    self._process = spawn_process(
                        [*java_command, *format_arguments, f"--cluster-id={self._cluster_id}"],
                        **spawn_options,
                    )
                    if self._process.wait():
                        raise self._build_error("could not format its data directory")
                    self.kill()
                self._process = spawn_process([*java_command, "kafka.Kafka", config], **spawn_options)
                self._wait_until_ready()
            except BaseException:
                self.kill()
                raise

    def stop(self) -> None:
        """Shut down gracefully, and kill the JVM if that takes more than `STOP_TIMEOUT_SECONDS`."""
        self._terminate_process(STOP_TIMEOUT_SECONDS)

    def kill(self) -> None:
        """Kill the JVM with SIGKILL."""
        self._terminate_process(0)

    def restart(self) -> None:
        self.stop()
        self.start()

    def _terminate_process(self, grace_seconds: float) -> None:
        if self._process:
            terminate_processes([self._process], grace_seconds)

    def _check_ports(self) -> None:
        for port in self._ports.values():
            try:
                socket.create_server((LOOPBACK, port)).close()
            except OSError as error:
                raise UserError(
                    f"Port {port} is in use, or needs privileges. Choose another with --port."
                ) from error

    def _acquire_lock(self, log_stream: IO[bytes]) -> None:
        # The JVM inherits the log's file descriptor, and so holds the lock until it exits.
        try:
            fcntl.flock(log_stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another broker is using {self.directory}. Choose another with --dir.") from None

    def _write_config(self) -> str:
        """Write the server properties file, and return its name relative to `directory`."""
        controller = f"{LOOPBACK}:{self._controller_port or find_free_port()}"
        listeners = ",".join(f"{protocol}://{self.get_address(protocol)}" for protocol in self._ports)
        protocols = ",".join(f"{protocol}:{protocol}" for protocol in self._ports)
        properties = _SERVER_PROPERTIES | {
            "controller.quorum.voters": f"1@{controller}",
            "listeners": f"{listeners},CONTROLLER://{controller}",
            "advertised.listeners": listeners,
            "listener.security.protocol.map": f"{protocols},CONTROLLER:PLAINTEXT",
            **self._overrides,
        }
        config = self.directory / "ripieno-broker.properties"
        config.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        return config.name

    def _wait_until_ready(self) -> None:
        admin = AdminClient(
            {"bootstrap.servers": self.address, "reconnect.backoff.max.ms": 100, "log_level": 0}
        )
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while self.pid and time.monotonic() < deadline:
            with contextlib.suppress(KafkaException):
                if admin.list_topics(timeout=0.5).brokers:
                    return
        raise self._build_error("did not start")

    def _build_error(self, reason: str) -> KafkaUnavailableError:
        lines = self.log_file.read_text(errors="replace").splitlines()
        last_line = next((line for line in reversed(lines) if line[:1].strip()), "")
        return KafkaUnavailableError(f"The local Kafka {reason}. {self.log_file} ends: {last_line}")


def generate_cluster_id() -> str:
    """Return a random KRaft cluster id: 16 bytes in unpadded URL-safe Base64."""
    return base64.urlsafe_b64encode(secrets.token_bytes(16)).decode().rstrip("=")
