"""Creation and validation of an app's topics."""

from collections.abc import Mapping, Sequence

from ripieno.errors import UserError
from ripieno.kafka.admin import ownership
from ripieno.kafka.client import clients, topics
from ripieno.kafka.client.partitions import PartitionAdmin
from ripieno.kafka.intake import log
from ripieno.pipeline import topology
from ripieno.pipeline.topology import Role
from ripieno.settings import Settings
from ripieno_common.protocol import cluster
from ripieno_common.protocol.topics import DEFAULT_REPLICATION_FACTOR


def ensure_topics(
    settings: Settings, roles: Sequence[Role] | None = None, is_restoring: bool = False
) -> None:
    """Create the missing topics of `roles`, and reconcile existing ones that have broker defaults.

    Raise `UserError` if a topic is foreign or incompatible with `settings`. `is_restoring` permits snapshots
    without a log, which an interrupted restore leaves.
    """
    admin = clients.create_admin_client(settings)
    required_topics = topics.list_required_topics(settings, roles)
    output_topics = {topic.name for topic in topics.list_output_topics(settings, roles)}
    if conflicting_inputs := output_topics & {mapping.topic for mapping in settings.inputs}:
        raise UserError(
            f"The app {settings.app} would write to its input topic {min(conflicting_inputs)}. "
            "Choose another --app."
        )

    partition_counts = topics.get_partition_counts(admin)
    configs = topics.read_configs(
        admin, [topic for topic in required_topics if topic.name in partition_counts]
    )
    unverified_topics = output_topics & {
        config.topic.name for config in configs if not ownership.has_ripieno_config(config)
    }
    is_owned_by_topic = ownership.detect_record_ownership(settings, partition_counts, unverified_topics)
    if foreign_topics := sorted(topic for topic, is_owned in is_owned_by_topic.items() if not is_owned):
        raise UserError(
            f"The app {settings.app} would write to topics with records that Ripieno did not write: "
            f"{', '.join(foreign_topics)}. Choose another --app."
        )
    if topics.TopicNames(settings.app).log in partition_counts:
        last_envelope, _ = log.read_log_end(settings)
        settings = log.resolve_resume_settings(settings, last_envelope)
        required_topics = topics.list_required_topics(settings, roles)  # With the log's partition counts.
        if last_envelope is None and not is_restoring:
            _reject_snapshots_without_log(settings, partition_counts)
    for topic in required_topics:
        if (
            topic.has_fixed_partition_count
            and partition_counts.get(topic.name, topic.partition_count) != topic.partition_count
        ):
            hint = (
                "Delete the topic if it is unused, or choose another --app."
                if topic.name in unverified_topics
                else "Use the model.nodes and rankers that it was created with, choose another --app, "
                "or run `ripieno reset`."
            )
            raise UserError(
                f"{topic.name} has {partition_counts[topic.name]} partitions, but the settings require "
                f"{topic.partition_count}. {hint}"
            )

    missing_topics = [topic for topic in required_topics if topic.name not in partition_counts]
    if missing_topics and not settings.kafka.create_topics:
        raise UserError(
            f"Missing topics: {', '.join(topic.name for topic in missing_topics)}. "
            "kafka.create_topics is false; `ripieno topics` prints the commands that create them."
        )
    topics.reconcile_topic_configs(admin, configs, settings)
    if missing_topics:
        with clients.translate_kafka_errors("create a topic"):
            cluster.create_topics(
                admin, missing_topics, settings.kafka.replication or DEFAULT_REPLICATION_FACTOR
            )
        # Validate again: another client may have created a topic concurrently.
        ensure_topics(settings, roles, is_restoring)


def _reject_snapshots_without_log(settings: Settings, partition_counts: Mapping[str, int]) -> None:
    """Raise `UserError` if a changelog has been written to but the log has not."""
    names, partition_admin = topics.TopicNames(settings.app), PartitionAdmin(settings)
    changelogs = [
        (name, 0)
        for role in topology.build_roles(settings)
        if (name := names.get_changelog_topic(role)) in partition_counts
    ]
    if (
        any(partition_admin.get_end_offsets(changelogs).values())
        and not partition_admin.get_offset_range(names.log).stop
    ):
        raise UserError(
            f"The app {settings.app} has snapshots but no log, which indicates an incomplete restore. "
            "Run `ripieno restore` again, or run `ripieno reset`."
        )
