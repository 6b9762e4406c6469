"""The log topic: the envelope stored with each block, fencing of writers, and the immutable settings.

Each record contains the offset at which its writer expected it, and is valid only at that offset. A record
from another writer shifts all later ones, so the writer of a valid block had read the entire log before it.
Two concurrent intakes can therefore produce invalid records, but cannot fork the log.
"""

from typing import Any

import msgspec
import xxhash
from confluent_kafka import TopicPartition
from msgspec.structs import replace

from ripieno.errors import UserError
from ripieno.kafka.client import clients
from ripieno.kafka.client.partitions import PartitionAdmin
from ripieno.kafka.client.topics import TopicNames
from ripieno.pipeline import formats
from ripieno.settings import Settings
from ripieno.settings.model import infer_preset

MAX_FRAGMENT_BYTES = clients.MAX_MESSAGE_BYTES // 2
"""Maximum block bytes per record, which leaves half of the message size limit for the envelope."""

Offsets = dict[str, dict[int, int]]
"""The next offset to read, by topic and partition."""


class DeadLetter(msgspec.Struct, forbid_unknown_fields=True):
    """The rejection reason and the position of an invalid input record."""

    reason: str
    topic: str
    partition: int
    offset: int


class IntakeState(msgspec.Struct, forbid_unknown_fields=True):
    """The state from which another intake resumes after a block."""

    offset: int
    """The log offset at which the writer expected this record."""
    immutable_settings: dict[str, Any]
    """The result of `get_immutable_settings` when the log was created."""
    input_offsets: Offsets = {}
    topic_ids: dict[str, str] = {}
    rules: dict[str, Any] = {}
    events_since_barrier: int = 0
    """The processing cost since the last barrier, measured in events."""
    dead_letter_count: int = 0
    recent_dead_letters: list[DeadLetter] = []
    members: tuple[str, ...] | None = None
    settings: dict[str, Any] | None = None
    """The mutable settings by dotted key; see `logged_settings`. None in a new or format-1 log."""
    loaded_erasure_topics: list[str] = []
    """The erasure topics whose records have been copied into the log."""


class Fragment(msgspec.Struct, array_like=True):
    """The position of a record among the `count` records of a fragmented block."""

    index: int
    count: int
    checksum: int
    """Checksum of the entire block. A sender that recovers on a different CPU may resend different bytes."""


class Envelope(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The metadata of a block, stored as the key of its Kafka record."""

    block_number: int
    event_count: int = 0
    is_barrier: bool = False
    """Whether every stage writes a checkpoint after this block."""
    role: str = ""
    instance: int = 0
    intake: IntakeState | None = None
    fragment: Fragment | None = None

    def is_valid_at(self, offset: int) -> bool:
        """Return whether the record is valid at `offset`. Only intake's records depend on their offset."""
        return self.intake is None or self.intake.offset == offset


_envelope_decoder = msgspec.msgpack.Decoder(Envelope)


def encode_envelope(envelope: Envelope) -> bytes:
    """Return the record key for `envelope`: a format version byte, then MessagePack."""
    return bytes([formats.BLOCKS]) + msgspec.msgpack.encode(envelope)


def encode_records(envelope: Envelope, block: bytes) -> list[tuple[bytes, bytes]]:
    """Return the (key, value) records for a stage's `block`: one per `MAX_FRAGMENT_BYTES`."""
    if len(block) <= MAX_FRAGMENT_BYTES:
        return [(encode_envelope(envelope), block)]
    starts = range(0, len(block), MAX_FRAGMENT_BYTES)
    checksum = xxhash.xxh3_64_intdigest(block)
    return [
        (
            encode_envelope(replace(envelope, fragment=Fragment(index, len(starts), checksum))),
            block[start : start + MAX_FRAGMENT_BYTES],
        )
        for index, start in enumerate(starts)
    ]


def decode_envelope(key: bytes) -> Envelope:
    """Decode the record `key`, migrating an earlier format. Raise `UserError` for an unknown format."""
    return _envelope_decoder.decode(formats.upgrade_envelope(key[1:], key[0]))


def get_immutable_settings(settings: Settings) -> dict[str, Any]:
    """Return the `settings` that are fixed for the lifetime of a log, by dotted key.

    `model.memberships` is represented by the file's checksum, not its path.
    """
    model_settings = settings.model.model_dump(mode="json", exclude={"members"})
    immutable_settings = {f"model.{name}": value for name, value in model_settings.items()}
    if memberships_path := settings.model.memberships:
        try:
            checksum = xxhash.xxh3_64_hexdigest(memberships_path.read_bytes())
        except OSError as error:
            raise UserError(f"Cannot read model.memberships, {memberships_path}: {error.strerror}.") from None
        # This text is stored and compared, so it must not change.
        immutable_settings["model.memberships"] = f"a file with checksum {checksum}"
    return immutable_settings | {"rankers": settings.rankers}


def get_logged_members(state: IntakeState) -> tuple[str, ...] | None:
    """Return the members recorded in `state`, or None if it has none yet."""
    return formats.infer_logged_members(state.immutable_settings) if state.members is None else state.members


def resolve_resume_settings(settings: Settings, last_envelope: Envelope | None) -> Settings:
    """Return `settings` with the log's value for each immutable setting that the user did not give.

    Raise `UserError` if a given value differs from the log's. `last_envelope` is None for an empty log.
    """
    if last_envelope is None or last_envelope.intake is None:
        return settings
    # A setting that is newer than the log must have a default that preserves the earlier behaviour.
    stored = get_immutable_settings(Settings.model_validate({})) | last_envelope.intake.immutable_settings
    stored_model = {
        key.removeprefix("model."): stored[key] for key in stored.keys() - {"model.members", "rankers"}
    }
    updates: dict[str, Any] = {"model": settings.model.with_stored_defaults(stored_model)}
    if "rankers" not in settings.model_fields_set:
        updates["rankers"] = stored["rankers"]
    if "preset" not in settings.model_fields_set:
        updates["preset"] = infer_preset(updates["model"])
    resolved = Settings.model_construct(set(settings.model_fields_set), **dict(settings) | updates)
    if conflicts := _format_differences(stored, get_immutable_settings(resolved)):
        raise UserError(
            f"The app {settings.app} was trained with other settings: {conflicts}. Restore the earlier "
            "values, learn the same input under another --app, or start again with `ripieno reset`."
        )
    return resolved


def check_immutable_settings(settings: Settings, last_envelope: Envelope | None) -> None:
    """Check that a process that is already running with `settings` can use the log of `last_envelope`.

    Raise `UserError` if a given value differs from the log's. Raise `RestartRequiredError` if only a default
    does, which happens if the process started before the log's first block.
    """
    resolved = resolve_resume_settings(settings, last_envelope)
    if differences := _format_differences(get_immutable_settings(settings), get_immutable_settings(resolved)):
        raise clients.RestartRequiredError(
            f"The log was created with other settings after this worker started: {differences}."
        )


def _format_differences(old_values: dict[str, Any], new_values: dict[str, Any]) -> str:
    """Describe the keys of `new_values` whose value differs in `old_values`. Return "" if none does."""
    return "; ".join(
        f"{key} was {old_values[key]}, and is now {value}"
        for key, value in new_values.items()
        if old_values[key] != value
    )


def read_log_end(settings: Settings) -> tuple[Envelope | None, int]:
    """Return the envelope of the log's last valid block (None if there is none) and the log's end offset.

    Raise `DataLossError` if records were deleted and no valid block remains.
    """
    topic, partition_admin = TopicNames(settings.app).log, PartitionAdmin(settings)
    offset_range = partition_admin.get_offset_range(topic)
    consumer = clients.create_consumer(settings, {"queued.min.messages": 1, "fetch.wait.max.ms": 10})
    try:
        for offset in reversed(offset_range):
            consumer.assign([TopicPartition(topic, 0, offset)])
            record = consumer.poll(clients.REQUEST_TIMEOUT_SECONDS)
            if record is None or record.error():
                raise clients.KafkaUnreachableError(f"Could not read the end of {topic}.")
            envelope = decode_envelope(record.key() or b"\0")
            if record.offset() == offset and envelope.is_valid_at(offset):
                return envelope, offset_range.stop
    finally:
        consumer.close()
    if partition_admin.get_offset_range(topic).start != offset_range.start:
        # A checkpoint deleted records during the scan.
        return read_log_end(settings)
    if offset_range.start:
        raise clients.DataLossError(f"The last blocks of {topic} were deleted.")
    return None, offset_range.stop
