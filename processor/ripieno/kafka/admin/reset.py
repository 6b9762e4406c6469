"""App reset: deletion of the derived topics, consumer groups and local state. Input topics are retained."""

import shutil
import time
from contextlib import suppress
from typing import NamedTuple

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError
from confluent_kafka.admin import AdminClient

from ripieno.errors import UserError
from ripieno.kafka.admin import ownership
from ripieno.kafka.client import clients, topics
from ripieno.kafka.client.clients import translate_kafka_errors
from ripieno.kafka.intake import log
from ripieno.pipeline import topology
from ripieno.pipeline.topology import INTAKE
from ripieno.settings import Settings
from ripieno_common.protocol import cluster


class ResetPlan(NamedTuple):
    """The derived topics that a reset deletes, and those that it skips."""

    topics_to_delete: list[str]
    skipped_topics: dict[str, str]
    """The reason for retaining each skipped topic, by topic name."""


def reset_app(settings: Settings) -> ResetPlan:
    """Delete the app's derived topics, consumer groups and local state, and return the executed plan.

    Raise `UserError` if workers are still running.
    """
    admin = clients.create_admin_client(settings)
    names = topics.TopicNames(settings.app)
    roles = topology.build_roles(settings)
    wait_for_workers_to_stop(settings)
    plan = plan_reset(settings)

    # The workers' own groups have no committed offsets, so Kafka deletes them automatically.
    expected_topics_by_group = {
        names.get_publisher_group(role): {names.get_inbox_topic(role)} for role in roles
    }
    if names.log in plan.topics_to_delete:
        with suppress(clients.DataLossError):
            if (last_envelope := log.read_log_end(settings)[0]) and last_envelope.intake:
                expected_topics_by_group[names.input_group] = set(last_envelope.intake.input_offsets)
    if groups := [
        group
        for group, expected_topics in expected_topics_by_group.items()
        if _has_only_expected_offsets(admin, group, expected_topics, plan)
    ]:
        with translate_kafka_errors("delete a consumer group"):
            cluster.retry_request(
                lambda: cluster.collect_results(
                    admin.delete_consumer_groups(groups), KafkaError.GROUP_ID_NOT_FOUND
                )
            )
    if topics_to_delete := plan.topics_to_delete:
        with translate_kafka_errors("delete a topic"):
            futures = admin.delete_topics(topics_to_delete, request_timeout=cluster.REQUEST_TIMEOUT_SECONDS)
            cluster.collect_results(futures, KafkaError.UNKNOWN_TOPIC_OR_PART)
            cluster.wait_for_topics(
                admin, lambda existing_topics: existing_topics.keys().isdisjoint(topics_to_delete)
            )

    state_directory = topics.get_state_directory(settings)
    lock_paths = [path for role in roles for path in state_directory.glob(f"{role.name}-[0-9]*/lock")]
    for lock_path in lock_paths:
        shutil.rmtree(lock_path.parent)
    with suppress(OSError):
        state_directory.rmdir()
    return plan


def plan_reset(settings: Settings) -> ResetPlan:
    """Return the topics to delete and to skip, without modifying any.

    Ownership is inferred from a topic's records or, if it has none, from its configuration.
    """
    admin = clients.create_admin_client(settings)
    partition_counts = topics.get_partition_counts(admin)
    input_topics = {mapping.topic for mapping in settings.inputs}
    existing_topics = [
        topic for topic in topics.list_derived_topics(settings) if topic.name in partition_counts
    ]
    plan = ResetPlan(
        [], {topic.name: "it is an input topic" for topic in existing_topics if topic.name in input_topics}
    )
    existing_topics = [topic for topic in existing_topics if topic.name not in input_topics]
    is_owned_by_topic = ownership.detect_record_ownership(
        settings, partition_counts, [topic.name for topic in existing_topics]
    )
    for config in topics.read_configs(admin, existing_topics):
        name = config.topic.name
        if is_owned_by_topic.get(name, ownership.has_ripieno_config(config)):
            plan.topics_to_delete.append(name)
        elif name in is_owned_by_topic:
            plan.skipped_topics[name] = "it has records that Ripieno did not write"
        else:
            plan.skipped_topics[name] = "neither its records nor its config show that Ripieno created it"
    return plan


def _has_only_expected_offsets(
    admin: AdminClient, group: str, expected_topics: set[str], plan: ResetPlan
) -> bool:
    """Return whether `group` has committed offsets, all for `expected_topics` that `plan` does not skip."""

    def list_group_offsets() -> list[ConsumerGroupTopicPartitions]:
        futures = admin.list_consumer_group_offsets(
            [ConsumerGroupTopicPartitions(group)], request_timeout=cluster.ATTEMPT_TIMEOUT_SECONDS
        )
        return cluster.collect_results(futures, KafkaError.GROUP_ID_NOT_FOUND)

    with translate_kafka_errors("describe a consumer group"):
        committed_topics = {
            topic_partition.topic
            for group_offsets in cluster.retry_request(list_group_offsets)
            for topic_partition in group_offsets.topic_partitions or ()
        }
    return bool(committed_topics) and committed_topics <= expected_topics - plan.skipped_topics.keys()


def wait_for_workers_to_stop(settings: Settings) -> None:
    """Block until the workers' consumer groups are empty.

    A killed worker remains a group member until its session expires, so `UserError` is raised only after
    `kafka.session_seconds`.
    """
    admin, names = clients.create_admin_client(settings), topics.TopicNames(settings.app)
    groups = [
        names.add_prefix(name) for name in (INTAKE, *(role.name for role in topology.build_roles(settings)))
    ]

    def list_active_groups() -> list[str]:
        futures = admin.describe_consumer_groups(groups, request_timeout=cluster.REQUEST_TIMEOUT_SECONDS)
        descriptions = cluster.collect_results(futures, KafkaError.GROUP_ID_NOT_FOUND)
        return [group.group_id for group in descriptions if group.members]

    deadline = time.monotonic() + settings.kafka.session_seconds + 1
    while True:
        # A new cluster creates its group coordinator on the first request, and fails that request.
        with translate_kafka_errors("describe a consumer group"):
            active_groups = cluster.retry_request(list_active_groups)
        if not active_groups:
            return
        if time.monotonic() > deadline:
            raise UserError(f"Workers are still running ({', '.join(active_groups)}). Stop them first.")
        time.sleep(0.25)
