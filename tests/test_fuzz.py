"""Seeded fuzzing of the message decoders and the file readers.

Each input is either rejected with a clear error, or is learned and leaves the state finite. For a longer run:

    FUZZ_SEEDS=200 pytest tests/test_fuzz.py
"""

import csv
import gzip
import io
import json
import os
import random
from contextlib import suppress

import polars as pl
import pytest

from ripieno.checks.invariants import find_non_finite_keys
from ripieno.checks.logs import START_MS, generate_clustered_log
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.pipeline.blocks.entries import InputEvent
from ripieno.pipeline.input.messages import InvalidMessageError, build_decoders, iter_metadata_entries
from ripieno.pipeline.serving.request import Request
from ripieno.settings import Settings
from ripieno_common.errors import SourceError
from ripieno_common.protocol import wire
from ripieno_producers.logs import LogOptions, read_log
from ripieno_producers.reading.catalog import read_items

SEEDS = range(int(os.environ.get("FUZZ_SEEDS", "1")))
RECORD_TIME_MS = 1_800_000_000_000

NUMBERS = [
    *(
        0,
        1,
        -1,
        -0.0,
        0.5,
        19_753,
        45_000,
        20_240_131,
        99_999_999,
        202_401_311_200,
        START_MS,
        START_MS * 10**6,
    ),
    *(
        5e-324,
        1e-300,
        1e-200,
        1e-160,
        1e-45,
        1e30,
        -1e30,
        1e31,
        1e308,
        2**53,
        2**63,
        -(2**63) - 1,
        2**64,
        10**400,
    ),
    *(float("nan"), float("inf")),
]
TEXTS = [
    *(
        "",
        " ",
        "\0",
        "null",
        "undefined",
        "NaN",
        "inf",
        "-inf",
        "1e999",
        "1e-999",
        "1_0",
        "1,5",
        "1.234,5",
        "$5",
    ),
    *(
        "1.2E+17",
        "1E+3",
        "007",
        "\u0663",
        "\u00b2",
        "\ud800",
        "\ufeff",
        "\u0130",
        "\U0001f600",
        "x" * 513,
        "9" * 400,
    ),
    *("2024-01-31", "2024-02-30", "0000-00-00", "0001-01-01T00:00+23:59", "9999-12-31T23:59:59-23:59"),
    *("31/01/2024", "1/2/03", "Jan 5 2024", "5 mayo 24", "2024-01-31 25:61", "12:30", "2024-W05", "5 USD"),
    *(
        "{",
        "[",
        "[]",
        "{}",
        "[1,2]",
        "[1e-200 0]",
        '{"item":1}',
        '["a",null]',
        '"',
        "a|b",
        "a;b",
        "a,b",
        "a\nb",
    ),
    *(
        "&#0;",
        "&#xD800;",
        "&amp;",
        "*",
        "^a$",
        "Total",
        "true",
        "no",
        "forget",
        "alias",
        "shown",
        "dislike",
        "buy",
    ),
]
PARQUET_DTYPES = [
    *(
        pl.Binary,
        pl.Categorical,
        pl.Null,
        pl.Boolean,
        pl.UInt64,
        pl.Float32,
        pl.Decimal(38, 2),
        pl.Date,
        pl.Time,
    ),
    *(
        pl.Datetime("ns", "UTC"),
        pl.Duration("ms"),
        pl.List(pl.Int64),
        pl.List(pl.Binary),
        pl.Array(pl.Float32, 2),
    ),
]
CORRUPTIONS = [b"", b"\0", b"\xff", b'"', b"\\", b",", b"\n", b"\r", b"{", b"]", b"\t", b"e9", b"-"]


def draw_value(rng, depth=0):
    """Return a random JSON value, biased to boundary cases."""
    selector = rng.random() * (0.8 if depth > 1 else 1)
    if selector < 0.8:
        return rng.choice(NUMBERS if selector < 0.3 else TEXTS if selector < 0.72 else [None, True, False])
    values = [draw_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return values if selector < 0.92 else {rng.choice(["item", "id", *TEXTS]): value for value in values}


def draw_record(rng, kind):
    """Return a valid record of `kind`: events, items or users."""
    user, item = f"u{rng.randrange(12)}", f"i{rng.randrange(40)}"
    if kind == "users":
        return {"user": user, "age": rng.randrange(90), "country": rng.choice("ab")}
    if kind == "items":
        scale = 10.0 ** rng.randrange(-320, 30)
        return {
            "item": item,
            "title": rng.choice(["red cup", "blue cup"]),
            "categories": [rng.choice("abc")],
            "available": rng.random() < 0.8,
            "expires": "2100-01-31",
            "parent": f"p{rng.randrange(40)}",
            "attributes": {"price": rng.random(), "sizes": ["S", "M"], "added": "2024-01-31"},
            "embedding": [scale, scale * rng.uniform(-1, 1)],
        }
    return {
        "user": user,
        "item": item,
        "ts": START_MS + rng.randrange(10**7),
        "type": rng.choice(["view", "view", "view", "buy", "buy", "shown", "alias"]),
        "id": f"e{rng.randrange(10**6)}",
        "value": rng.random(),
        "quantity": 2,
        "previous": f"v{rng.randrange(12)}",
        "items": [item],
        "placement": "home",
    }


def mutate_value(rng, value):
    """Return `value` with one of its elements, at any depth, replaced, removed or renamed."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.3:
        return draw_value(rng)
    mutated = value.copy()
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    mutated[key] = mutate_value(rng, value[key])
    if rng.random() < 0.1:
        element = mutated.pop(key)
        if isinstance(value, dict) and rng.random() < 0.5:
            mutated[rng.choice(TEXTS)] = element
    return mutated


def mutate_record(rng, record):
    while not isinstance(mutated := mutate_value(rng, record), dict):
        pass
    return mutated


def corrupt_bytes(rng, data):
    offset = rng.randrange(len(data) + 1)
    return data[:offset] + rng.choice(CORRUPTIONS) + data[offset + rng.choice([0, 1, 2, len(data)]) :]


def assert_learnable(entries):
    """Assert that `entries` pass through all stages, and that the state and every output are finite."""
    settings = build_settings(model={"nodes": 2}, events={"weights": {"view": 1e-300, "buy": 100}})
    pipeline = InMemoryPipeline(settings)
    for start in range(0, len(entries), 500):
        pipeline.feed_entries([*entries[start : start + 500], *generate_clustered_log(40, 12, 40, start)])
    for snapshot in pipeline.create_snapshots().values():
        assert not find_non_finite_keys(snapshot)
    service = pipeline.restart().ranker.service
    responses = [service.recommend("u1", Request(explain=True)), service.find_similar("i1", Request())]
    json.dumps([pipeline.get_summary(), responses], allow_nan=False)
    assert all(None not in message["scores"] for message in pipeline.get_published_lists())


MAPPINGS = [
    {"topic": "mapped.events", "id": "id", "value": "value", "quantity": "quantity", "auto_alias": True},
    {"topic": "arrays.events", "item": ["items[].item", "items[]"], "id": "id", "unless": {"placement.0": 1}},
    {
        "topic": "mapped.items",
        "kind": "items",
        "attributes": {"price": "attributes.price", "size": "attributes.sizes.0"},
        "deleted": {"parent": "p0"},
    },
    {
        "topic": "mapped.users",
        "kind": "users",
        "attributes": {"age": "age", "city": ["country.id", "country"]},
    },
    {"topic": "mapped.users", "default_type": "forget", "where": {"age": 1}},
]


@pytest.mark.parametrize("seed", SEEDS)
def test_message_is_rejected_or_learnable(seed):
    rng, entries = random.Random(seed), []
    decoders = list(build_decoders(Settings(inputs=MAPPINGS)).items())
    for _ in range(4000):
        topic, decode = rng.choice(decoders)
        message = draw_record(rng, topic.rpartition(".")[2])
        key = message.get("item", message.get("user"))
        for _ in range(rng.randrange(1, 4)):
            message = mutate_record(rng, message)
        key = key.encode() if rng.random() < 0.9 else json.dumps(mutate_value(rng, {"item": key})).encode()
        value = json.dumps(message if rng.random() < 0.98 else draw_value(rng)).encode()
        try:
            entries += decode(key, corrupt_bytes(rng, value) if rng.random() < 0.1 else value, RECORD_TIME_MS)
        except InvalidMessageError as error:
            assert error.reason
    assert len(entries) > 500
    assert_learnable(entries)


def encode_table(rng, records):
    """Return `records` in a random file format, sometimes corrupted."""
    selector = rng.random()
    if selector < 0.2:
        with suppress(Exception, pl.exceptions.PanicException):  # Not all records have a Parquet schema.
            frame = pl.DataFrame(records, strict=False)
            with suppress(pl.exceptions.PolarsError):
                frame = frame.cast({rng.choice(frame.columns): rng.choice(PARQUET_DTYPES)}, strict=False)
            frame.write_parquet(parquet := io.BytesIO())
            return parquet.getvalue()
    if selector < 0.5:
        text = json.dumps(records) if selector < 0.3 else "\n".join(map(json.dumps, records))
    else:
        names = list(dict.fromkeys(name for record in records for name in record))
        writer = csv.writer(output := io.StringIO(), delimiter=rng.choice(",,;\t|"))
        writer.writerows(
            [names, *([record.get(name) for name in names] for record in records)][selector > 0.95 :]
        )
        text = output.getvalue()
    data = text.encode(errors="replace")
    data = gzip.compress(data, mtime=0) if rng.random() < 0.05 else data
    return corrupt_bytes(rng, data) if rng.random() < 0.15 else data


def draw_file(rng, kind):
    records = [draw_record(rng, kind) for _ in range(rng.choice([1, 2, 6]))]
    name, selector = rng.choice(list(records[0])), rng.random()
    if selector < 0.4:  # Readers infer a type from a whole column.
        value = draw_value(rng)
        records = [record | {name: value if selector < 0.3 else draw_value(rng)} for record in records]
    elif selector < 0.5:
        new_name = rng.choice([*TEXTS, "rating", "attributes.price", "tags", "overflow", "date", "0"])
        records = [record | {new_name: record[name]} for record in records]
    for index in rng.choices(range(len(records)), k=rng.randrange(3)):
        records[index] = mutate_record(rng, records[index])
    return encode_table(rng, records)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["events", "items", "users"])
def test_file_is_rejected_or_learnable(kind, seed, tmp_path):
    rng, entries = random.Random(seed), []
    decode_event = build_decoders(Settings())["ripieno.events"]
    (tmp_path / "events").write_text("user,item\nu1,i1\n")
    options = LogOptions() if kind == "events" else LogOptions(**{kind: tmp_path / kind})
    for _ in range(40):
        (tmp_path / kind).write_bytes(draw_file(rng, kind))
        try:
            log = read_log(tmp_path / "events", options)
        except SourceError as error:
            assert str(error).startswith(str(tmp_path / kind))
            continue
        assert log.report(kind)
        entries += iter_metadata_entries(log)
        for key, value in wire.encode_events(log.events).cast(pl.Binary).rows():
            entries += decode_event(key, value, 2**45)
    assert any(isinstance(entry, InputEvent) for entry in entries)
    assert_learnable(entries)


@pytest.mark.parametrize("name", ["*", "^a$"])
@pytest.mark.parametrize(
    "template", ["item,title,%s\n1,Mug,a b\n", '{"item": 1, "%s": "a b"}', '{"item": 1, "%s": {"b": 1}}']
)
def test_column_name_is_not_a_pattern(name, template, tmp_path):
    (path := tmp_path / "items").write_text(template % name)
    assert read_items(path)["attributes"].struct.fields[0].startswith(f"({name})")


@pytest.mark.parametrize("dtype", [pl.Date, pl.Datetime("ms"), pl.Duration("ms")])
def test_out_of_range_time_is_ignored_or_rejected(dtype, tmp_path):
    times = pl.Series([2**31 - 1 if dtype == pl.Date else 2**62]).cast(dtype)
    frame = pl.DataFrame({"user": ["u"], "item": ["i"], "ts": [START_MS], "valid_to": times})
    frame.write_parquet(path := tmp_path / "events")
    try:
        assert len(read_log(path).events) == 1
    except SourceError as error:
        assert "out-of-range" in str(error)
