"""Kafka admin requests with retries. They raise `KafkaException`, which callers translate for the user."""

import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from confluent_kafka import KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec, TopicDescription

from ripieno_common.protocol.topics import DEFAULT_REPLICATION_FACTOR, TopicSpec

T = TypeVar("T")
PartitionKey = tuple[str, int]
"""(topic, partition index)."""

CONNECT_TIMEOUT_SECONDS = 5.0
ATTEMPT_TIMEOUT_SECONDS = 5.0
REQUEST_TIMEOUT_SECONDS = 30.0
"""Total timeout of one request, including retries."""
BROKER_TIMEOUT_SECONDS = 10
"""Time after which a client abandons an unresponsive broker, such as one on a failed host."""
AUTH_ERROR_CODES = (KafkaError._AUTHENTICATION, KafkaError._SSL)
"""Errors from a broker that is reachable, but fails authentication or the TLS handshake."""

_RETRY_BACKOFF_SECONDS = 0.1
_METADATA_POLL_SECONDS = 0.05
_PERMANENT_ERROR_NAMES = (
    "AUTHORIZATION_FAILED",
    "POLICY_VIOLATION",
    "INVALID_CONFIG",
    "INVALID_REPLICATION_FACTOR",
    "INVALID_TRANSACTION_TIMEOUT",
    "INVALID_SESSION_TIMEOUT",
    "TOPIC_EXCEPTION",
    "TOPIC_DELETION_DISABLED",
    "UNSUPPORTED",
    "_BAD_COMPRESSION",
    "_BAD_MSG",
    "_NOT_IMPLEMENTED",
)


def connect_admin_client(
    config: Mapping[str, Any], timeout_seconds: float = CONNECT_TIMEOUT_SECONDS
) -> AdminClient:
    """Return an admin client for the librdkafka `config`, once a broker has responded.

    Raises `KafkaException` at once on an authentication or TLS error. After `timeout_seconds` it raises the
    last connection error, which is more specific than a timeout.
    """
    errors: list[KafkaError] = []
    client_config: dict[str, Any] = {**config, "error_cb": errors.append}
    admin, deadline = AdminClient(client_config), time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        try:
            admin.cluster_id(timeout=1)  # Any broker can serve this, so one that is down is harmless.
        except KafkaException:
            admin.poll(0)
        else:
            return admin
        if auth_error := next((error for error in errors if error.code() in AUTH_ERROR_CODES), None):
            raise KafkaException(auth_error)
        # Under TLS 1.3, a client's certificate is refused only after the handshake.
        if ssl_alert := next((error for error in errors if "SSL alert" in error.str()), None):
            raise KafkaException(KafkaError(KafkaError._SSL, ssl_alert.str()))
    causes = [error for error in errors if error.code() != KafkaError._ALL_BROKERS_DOWN]
    raise KafkaException(causes[-1]) if causes else make_timeout_error("no broker responded")


def make_timeout_error(reason: str) -> KafkaException:
    return KafkaException(KafkaError(KafkaError._TIMED_OUT, reason))


def is_permanent_error(error: KafkaError) -> bool:
    """Return whether `error` will recur until a setting or an ACL is changed.

    Authentication errors after `connect_admin_client` are retriable: a token may have expired while its
    issuer was unavailable.
    """
    return any(error_name in error.name() for error_name in _PERMANENT_ERROR_NAMES)


def retry_request(request: Callable[[], T], timeout_seconds: float = REQUEST_TIMEOUT_SECONDS) -> T:
    """Call `request`, retrying on non-permanent errors for `timeout_seconds`, and return its result.

    Requests fail briefly after a partition is created and during a leader election.
    """
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            return request()
        except KafkaException as exception:
            if is_permanent_error(exception.args[0]) or time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_BACKOFF_SECONDS)


def retry_topic_request(
    admin: AdminClient,
    topics: Collection[str],
    request: Callable[[], T],
    timeout_seconds: float = REQUEST_TIMEOUT_SECONDS,
) -> T:
    """Like `retry_request`, but refresh the metadata of `topics` through `admin` before each retry.

    Use it for requests that go to the topics' partition leaders or to the controller.
    """

    def attempt_request() -> T:
        try:
            return request()
        except KafkaException as exception:
            # Without a refresh, librdkafka keeps using the cached broker until that broker returns.
            for topic in () if is_permanent_error(exception.args[0]) else topics:
                admin.list_topics(topic, ATTEMPT_TIMEOUT_SECONDS)
            raise

    return retry_request(attempt_request, timeout_seconds)


def fetch_offsets(
    admin: AdminClient,
    partition_keys: Collection[PartitionKey],
    offset_spec: OffsetSpec,
    timeout_seconds: float = REQUEST_TIMEOUT_SECONDS,
) -> dict[PartitionKey, int]:
    """Return the offset that `offset_spec` selects in each of `partition_keys`, which must not be empty."""

    def list_offsets() -> dict[PartitionKey, int]:
        offset_specs = {TopicPartition(*partition_key): offset_spec for partition_key in partition_keys}
        futures = admin.list_offsets(offset_specs, request_timeout=ATTEMPT_TIMEOUT_SECONDS)
        offsets = {
            (topic_partition.topic, topic_partition.partition): future.result().offset
            for topic_partition, future in futures.items()
        }
        # If the broker disconnects mid-request, librdkafka can return a negative offset and no error.
        if min(offsets.values()) < 0:
            raise make_timeout_error("the broker returned no offset")
        return offsets

    return retry_topic_request(admin, {topic for topic, _ in partition_keys}, list_offsets, timeout_seconds)


def describe_topic(admin: AdminClient, topic: str) -> TopicDescription:
    """Return the description of `topic`. Its `topic_id` changes if the topic is deleted and recreated."""
    topic_collection = TopicCollection([topic])

    def fetch_description() -> TopicDescription:
        futures = admin.describe_topics(topic_collection, request_timeout=ATTEMPT_TIMEOUT_SECONDS)
        return futures[topic].result()

    return retry_topic_request(admin, [topic], fetch_description)


def fetch_partition_counts(admin: AdminClient) -> dict[str, int]:
    """Return the partition count of every topic in the cluster, by topic name."""

    def fetch_counts() -> dict[str, int]:
        # Unlike a request for one topic, a request for all topics never triggers auto-creation.
        metadata = admin.list_topics(timeout=REQUEST_TIMEOUT_SECONDS)
        if not metadata.brokers:
            raise make_timeout_error("the broker is still starting")
        return {name: len(topic.partitions) for name, topic in metadata.topics.items()}

    return retry_request(fetch_counts)


def create_topics(
    admin: AdminClient, topics: Collection[TopicSpec], replication_factor: int = DEFAULT_REPLICATION_FACTOR
) -> dict[str, int]:
    """Create the `topics` that do not exist, and return all partition counts once the metadata lists them.

    Existing topics are not modified. A `replication_factor` of -1 selects the broker's default.
    """
    new_topics = [
        NewTopic(
            name,
            partition_count,
            replication_factor,
            config={key: str(value) for key, value in config.items()},
        )
        for name, partition_count, config, *_ in topics
    ]

    def send_request() -> None:
        collect_results(
            admin.create_topics(new_topics, request_timeout=BROKER_TIMEOUT_SECONDS),
            KafkaError.TOPIC_ALREADY_EXISTS,
        )

    retry_topic_request(admin, [topic.name for topic in topics], send_request)
    return wait_for_topics(
        admin, lambda partition_counts: all(partition_counts.get(topic.name) for topic in topics)
    )


def wait_for_topics(admin: AdminClient, predicate: Callable[[dict[str, int]], bool]) -> dict[str, int]:
    """Poll `fetch_partition_counts` until `predicate` accepts the counts, and return them.

    Raises `KafkaException` after `REQUEST_TIMEOUT_SECONDS`.
    """
    deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
    while not predicate(partition_counts := fetch_partition_counts(admin)):
        if time.monotonic() > deadline:
            raise make_timeout_error("the topic change was accepted, but is not yet in the metadata")
        time.sleep(_METADATA_POLL_SECONDS)
    return partition_counts


def collect_results(futures: Mapping[str, Future[T]], *ignored_error_codes: int) -> list[T]:
    """Wait for `futures`, keyed by topic or group name, and return their results.

    Futures that fail with one of `ignored_error_codes` are omitted. Any other error is raised as a
    `KafkaException` whose message starts with the name.
    """
    results = []
    for name, future in futures.items():
        try:
            results.append(future.result())
        except KafkaException as exception:
            if (error := exception.args[0]).code() not in ignored_error_codes:
                # If the broker sends no error message, librdkafka's text names only the request.
                cause = error.str().strip()
                cause = KafkaError(error.code()).str() if cause[-1:] in ":" else cause
                raise KafkaException(KafkaError(error.code(), f"{name}: {cause}")) from None
    return results
