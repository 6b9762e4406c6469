"""Synthetic input with many message types, and comparison with a fault-free single-process reference run."""

import json
import random
import time
from itertools import filterfalse
from typing import NamedTuple
from urllib.parse import quote

from ripieno.kafka.intake import erasures
from ripieno.pipeline.blocks.entries import SkippedInput
from ripieno.pipeline.input import messages
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.serving.request import Request
from ripieno.pipeline.stages.stage import StageMode
from ripieno_common.protocol import wire
from ripieno_producers import synthetic
from tests.web.http_helpers import is_ready, send_request

SPECIAL_MESSAGE_PERIOD, IMPRESSION_PERIOD = 150, 9


def load_synthetic_shop(deployment, event_count, seed=0):
    """Produce a synthetic shop's items and users, and return its encoded event messages.

    About one event in `SPECIAL_MESSAGE_PERIOD` is followed by a forget, an alias or an invalid message.
    """
    log = synthetic.generate(event_count, users=300, items=400, seed=seed)
    names = deployment.names
    rng = random.Random(seed)
    metadata_frames = {names.items: wire.encode_items(log.items), names.users: wire.encode_users(log.users)}
    for topic, frame in metadata_frames.items():
        for key, value in frame.iter_rows():
            deployment.producer.produce(topic, value, key)
        deployment.producer.flush()
    values, users = [], log.events["user"]
    for index, value in enumerate(wire.encode_events(log.events)["value"]):
        values.append(value.encode())
        if rng.randrange(SPECIAL_MESSAGE_PERIOD) == 0:
            user, other_user = users[index], users[rng.randrange(index + 1)]
            special_messages = [
                {"user": user, "type": "forget", "ts": log.events["ts"][index]},
                {"user": user, "type": "alias", "previous": other_user},
                "junk",
            ]
            values.append(json.dumps(rng.choice(special_messages)).encode())
    return values


def add_impressions(values):
    """Yield `values`, giving one event per `IMPRESSION_PERIOD` a preceding impression and a `value`."""
    for index, value in enumerate(values):
        if index % IMPRESSION_PERIOD == 0 and "item" in (event := json.loads(value)):
            impression = {
                "type": "shown",
                "items": [event["item"]],
                "placement": "home",
                "variant": "ab"[index % 2],
            }
            yield json.dumps({"user": event["user"], "ts": event["ts"]} | impression).encode()
            value = json.dumps(event | {"value": index / 100}).encode()
        yield value


class ReferenceResult(NamedTuple):
    """The expected output of a deployment, and the `Runner` that computed it."""

    messages: list
    summary: dict
    dead_letter_offsets: set
    runner: Runner


def run_reference(deployment):
    """Run the pipeline in process on the input topics, not the log, so that intake is verified too."""
    entries, dead_letter_offsets = [], set()
    for topic, decode in messages.build_decoders(deployment.settings).items():
        for record in filterfalse(erasures.is_erasure_tombstone, deployment.read_topic(topic)):
            try:
                entries += decode(record.key(), record.value(), record.timestamp()[1])
            except messages.InvalidMessageError:
                entries.append(SkippedInput("dead_letter"))
                dead_letter_offsets.add(record.offset())
    runner = Runner(deployment.settings, StageMode.PUBLISH)
    published = [tuple(message) for message in runner.feed_entries(entries)]
    return ReferenceResult(
        published, json.loads(json.dumps(runner.get_summary())), dead_letter_offsets, runner
    )


def compare_with_reference(deployment):
    """Return the expected list count, and the counts of differences from the reference run by category."""
    expected, names = run_reference(deployment), deployment.names
    deployment.wait_for_summary(expected.summary["events"], expected.summary["skipped"])
    deployment.wait_until_caught_up()
    actual_messages = deployment.wait_for_recommendations(len(expected.messages))
    uncommitted = deployment.read_topic(names.recommendations, "read_uncommitted")
    actual_lists = _key_lists_by_seq(actual_messages)
    expected_lists = dict(_key_lists_by_seq(expected.messages))
    actual_last = {record.key(): record.value() for record in uncommitted}
    expected_last = dict(expected.messages)
    dead_letter_offsets = {
        int(dict(record.headers())["offset"]) for record in deployment.read_topic(names.dead_letters)
    }
    summary = deployment.monitor.get_status()["summary"]
    return len(expected_lists), {
        "lists missing": len(expected_lists.keys() - dict(actual_lists).keys()),
        "lists different": sum(expected_lists.get(seq) != value for seq, value in actual_lists),
        "lists repeated": len(actual_lists) - len(dict(actual_lists)),
        "users whose last message differs": sum(
            actual_last.get(user) != expected_last.get(user) for user in actual_last | expected_last
        ),
        "lists that differ on a server": count_server_mismatches(deployment, expected.runner),
        "dead letters missing or wrong": len(dead_letter_offsets ^ expected.dead_letter_offsets),
        "final metrics that differ": sum(
            summary.get(name) != value for name, value in expected.summary.items()
        ),
    }


def count_server_mismatches(deployment, runner):
    """Return the number of lists that differ between the caught-up servers and `runner`.

    The comparison covers every user in `runner`, and 20 more ids that it may not know.
    """
    ranker, mismatch_count = runner.ranker, 0
    for server in deployment.get_running_workers("server"):

        def get_recommendations(user, port=server.port):
            return send_request(port, f"/recommendations?user={quote(user)}").json

        deployment.wait_until(
            lambda port=server.port: (
                is_ready(port) and get_recommendations("nobody")["seq"] == ranker.model.metadata.seq
            )
        )

        def count_mismatches():
            pairs = (
                (get_recommendations(user), ranker.service.recommend(user, Request()))
                for user in (*ranker.model.metadata.users.rows, *map(str, range(20)))
            )
            return sum(
                any(actual[key] != expected[key] for key in ("items", "scores", "seq"))
                for actual, expected in pairs
            )

        # A trailing `forget` does not advance `seq` and may still be pending, so retry once on a mismatch.
        mismatch_count += count_mismatches() and (time.sleep(2) or count_mismatches())
    return mismatch_count


def _key_lists_by_seq(records):
    return [(json.loads(value)["seq"], value) for _, value in records if value is not None]
