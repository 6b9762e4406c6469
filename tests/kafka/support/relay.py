"""Pass-through stages, for testing and benchmarking the Kafka layer without a model."""

import zlib
from dataclasses import replace

import msgspec
import numpy as np

from ripieno.pipeline import topology
from ripieno.pipeline.blocks.codec import Block
from ripieno.pipeline.blocks.entries import EventBatch, ForgetUser, SkippedInput
from ripieno.pipeline.serving.status import SUMMARY_KEYS
from ripieno.pipeline.stages.stage import StageOutput


class RelayStage:
    """A stage that forwards its blocks and keeps a running checksum of the events' items.

    A lost, duplicated or reordered event changes all later output.
    """

    def __init__(self, role, instance):
        self.role, self.instance = role, instance
        self.state = {"counts": np.zeros(3, np.int64), "padding": np.arange(150_000)}

    def step(self, blocks, pause=None):
        messages = []
        for part in blocks[0].parts:
            if isinstance(part, EventBatch):
                messages += self._process_events(part)
            elif isinstance(part, ForgetUser):
                messages.append((part.user.encode(), None))
            elif isinstance(part, SkippedInput):
                self.state["counts"][2] += part.count
        assigned_messages = [
            message
            for message in messages
            if zlib.crc32(message[0]) % self.role.instance_count == self.instance
        ]
        return StageOutput(
            Block(blocks[0].number, blocks[0].parts), assigned_messages if self.role.name == "ranker" else ()
        )

    def _process_events(self, events):
        seq, checksum, _ = self.state["counts"].tolist()
        messages = []
        if self.role.name in ("ranker", "evaluator"):
            for event_seq, (user, item) in enumerate(zip(events.user, events.item, strict=True), seq):
                checksum = zlib.crc32(item.encode(), checksum)
                value = {"user": user, "items": [item], "scores": [checksum], "seq": event_seq}
                messages.append((user.encode(), msgspec.json.encode(value)))
        self.state["counts"][:2] = seq + len(events.user), checksum
        return messages

    def get_summary(self):
        event_count, checksum, skipped = self.state["counts"].tolist()
        counts = {"events": event_count, "checksum": checksum, "skipped": skipped, "skipped_by": {}}
        return dict.fromkeys(SUMMARY_KEYS) | counts

    def snapshot(self):
        return self.state

    def restore(self, arrays):
        self.state = dict(arrays)


def build_relay_roles(settings):
    """Return the standard topology with every stage replaced by a `RelayStage`."""
    return [
        replace(role, create_stage=lambda instance, role=role: RelayStage(role, instance))
        for role in topology.build_roles(settings)
    ]
