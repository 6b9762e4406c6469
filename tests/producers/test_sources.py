"""Tests for compressed, multi-file, nested and unsupported sources."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import pandas as pd
import polars as pl
import pytest
from xopen import xopen

from ripieno_common.errors import SourceError
from ripieno_producers.logs import LogOptions, events_of, read_log
from ripieno_producers.reading.formats import source_files
from tests.producers.sample_events import CSV, EVENTS, get_event_tuples, render_lines

HEADER, *ROWS = CSV.splitlines(keepends=True)


def compress_zip(data, *extra_names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export/log.csv", data)
        for name in ("export/", "__MACOSX/._log.csv", *extra_names):
            archive.writestr(name, "")
    return buffer.getvalue()


def compress_zstd(data):
    with xopen(buffer := io.BytesIO(), "wb", format="zst", threads=0) as stream:
        stream.write(data)
    return buffer.getvalue()


COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, compress_zstd, compress_zip]


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_compressed_file_is_read_and_truncated_file_is_rejected(read_content, compress):
    compressed = compress(CSV.encode())
    log = read_content(compressed)
    assert get_event_tuples(log) == EVENTS
    assert log.origin == read_content(CSV).origin
    with pytest.raises(SourceError, match="corrupt"):
        read_content(compressed[:-12])


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_decompression_bomb_is_rejected(read_content, compress, monkeypatch):
    monkeypatch.setattr(source_files, "EXPANSION_CHECK_MIN_BYTES", 1 << 20)
    with pytest.raises(SourceError, match="over 500 times its size"):
        read_content(compress(b"0" * (4 << 20)))


def test_directory_glob_and_file_list_give_same_log(tmp_path):
    reordered_rows = "".join(f"{item},{user},{time_ms}\n" for user, item, time_ms in EVENTS[4:8])
    files = {
        "part-1.csv": HEADER + "".join(ROWS[:4]),
        "part-2.csv.gz": gzip.compress(f"item,user,ts\n{reordered_rows}".encode()),
        "part-3.csv": HEADER,
        "part-4.csv": "",
        "part-10.csv": "".join(ROWS[8:]),
    }
    directory = write_files(tmp_path, files | {"_SUCCESS": "done", ".part-1.csv.crc": b"\xff"})
    paths = [directory / name for name in files]
    for source in (directory, f"{directory}/part-*", paths, [*paths, directory]):
        assert get_event_tuples(read_log(source)) == EVENTS
        untimed_events = get_event_tuples(read_log(source, LogOptions(time_col="none")))
        assert [event[:2] for event in untimed_events] == [event[:2] for event in EVENTS]


def test_size_limit_applies_to_total_of_files(tmp_path, monkeypatch):
    monkeypatch.setattr(source_files, "MAX_BYTES", len(CSV) + 1)
    with pytest.raises(SourceError, match="exceeds the limit of"):
        read_log(write_files(tmp_path, {"a": CSV, "b": CSV}))


def test_hive_partitions_add_columns_without_overriding(tmp_path):
    frame = pl.DataFrame(EVENTS, ["user", "item", "created_at"], orient="row")
    partitioned_frame = frame.with_columns(
        date=pl.lit("2024-01-01"), event=pl.Series(["add to cart", "view"] * 6)
    )
    partitioned_frame.write_parquet(tmp_path, partition_by=["date", "event"])
    for path in tmp_path.rglob("*.parquet"):
        pl.read_parquet(path, hive_partitioning=False).select(frame.columns).write_parquet(path)
    log = read_log(tmp_path)
    assert get_event_tuples(log) == EVENTS
    assert log.events["type"].to_list() == partitioned_frame["event"].to_list()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": CSV, "b.csv": "item,title\n1,One\n"}, r"b\.csv: The columns are 'item', 'title', but"),
        ({"a.csv": CSV, "b.csv": CSV.replace("ts", "time")}, "parts of one table"),
        ({"a.csv": CSV, "b.csv": b"\x1f\x8b cut"}, r"b\.csv: The file is corrupt"),
        ({"_SUCCESS": ""}, "contains no data files"),
    ],
)
def test_inconsistent_directory_is_rejected(tmp_path, files, message):
    with pytest.raises(SourceError, match=message):
        read_log(write_files(tmp_path, files))


def compress_tar(data):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        (member := tarfile.TarInfo("log.csv")).size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0f' * 32}\nsize 99\n", "Git LFS pointer"),
        ("\n<!DOCTYPE html>\n<html lang=en>\n", "web page"),
        (compress_tar(CSV.encode()), "an archive. Extract it"),
        (compress_zip(CSV, "items.csv"), "zip archive of 'export/log.csv', 'items.csv'"),
    ],
    ids=["pointer", "page", "tar", "zip"],
)
def test_unsupported_file_type_is_identified(read_content, content, message):
    with pytest.raises(SourceError, match=message):
        read_content(content)


VISITS = [
    {
        "session": user,
        "ts": 1,
        "events": [
            {"sku": int(item), "ts": time_ms} for event_user, item, time_ms in EVENTS if event_user == user
        ],
    }
    for user in ("700", "701", "702", "703", "704")
]


def test_array_path_yields_one_event_per_element(read_content):
    pl.DataFrame(VISITS).write_parquet(parquet := io.BytesIO())
    csv_with_json_cells = pl.DataFrame(
        [visit | {"events": json.dumps(visit["events"])} for visit in VISITS]
    ).write_csv()
    contents = (
        "\n".join(map(json.dumps, VISITS)),
        json.dumps(VISITS),
        parquet.getvalue(),
        csv_with_json_cells,
    )
    logs = [read_content(content, item_col="events[].sku") for content in contents]
    logs.append(events_of(pd.DataFrame(VISITS), LogOptions(item_col="events[].sku")))
    assert [(get_event_tuples(log), log.left_out) for log in logs] == [(EVENTS, {"no item": 1})] * 5
    with pytest.raises(SourceError, match=r"'events\[\]\.sku'.*--item-col"):
        read_content(contents[0])


def test_field_paths_match_mapped_topic_syntax(read_content):
    large_id = 2**63 - 1
    orders = [
        {"to": [7], "id": "m", "lines": [{"sku": large_id}, {"sku": 2.0}], "also": ["a", "b"]},
        {"to": [8], "id": "n", "more": '{"sku": "c"}'},
    ]
    text = "\n".join(map(json.dumps, orders))
    log = read_content(text, user_col="to.0", item_col="lines[].sku,more.sku")
    assert log.events.select("user", "item", "id").rows() == [
        ("7", str(large_id), "m"),
        ("7", "2", "m#1"),
        ("8", "c", "n"),
    ]
    assert read_content(text, user_col="id", item_col="also[]").events["item"].to_list() == ["a", "b"]
    with pytest.raises(SourceError, match="Only one array"):
        read_content(text, user_col="to[]", item_col="also[]")


def test_json_nan_is_parsed_as_null(read_content):
    template = '{{"user": {user}, "item": {item}, "ts": {ts}, "type": "\\"NaN\\": NaN", "rating": {stars}}}'
    log = read_content(render_lines(template, stars=["4", "NaN", "-Infinity"]))
    assert get_event_tuples(log) == EVENTS
    assert log.events.select("type", "rating").rows()[:3] == [
        ('"NaN": NaN', stars) for stars in (4, None, None)
    ]


@pytest.mark.parametrize("index", ["when", ["user", "when"], "unnamed"])
def test_pandas_index_is_read_as_columns(index):
    frame = pd.DataFrame(EVENTS, columns=["user", "item", "when"]).astype({"when": "datetime64[ms]"})
    frame = frame.set_index("when").rename_axis(None) if index == "unnamed" else frame.set_index(index)
    assert get_event_tuples(events_of(frame)) == EVENTS
