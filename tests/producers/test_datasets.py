"""Tests for downloading, verifying and caching named datasets."""

import hashlib
import re
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from ripieno_common.errors import SourceError
from ripieno_producers.logs import LogOptions, read_log
from ripieno_producers.reading import datasets

ARCHIVE_FILES = {
    "README": "Terms",
    "ratings.dat": "1::2::5::978300760\n1::3::1::978300761\n",
    "movies.dat": "2::Two (1999)::Drama\n",
    "users.dat": "1::F::25::10::02139\n",
}


@pytest.fixture
def served_archive(tmp_path, monkeypatch):
    """Serve an archive with ml-1m's layout from a local mock of GroupLens, and yield its path."""
    with zipfile.ZipFile(path := tmp_path / "ml-1m.zip", "w") as zip_file:
        for name, text in ARCHIVE_FILES.items():
            zip_file.writestr(f"ml-1m/{name}", text)
    md5 = hashlib.md5(path.read_bytes()).hexdigest()
    monkeypatch.setitem(
        datasets.MOVIELENS_ARCHIVES, "ml-1m", datasets.MOVIELENS_ARCHIVES["ml-1m"]._replace(md5=md5)
    )
    monkeypatch.setattr(datasets, "user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        monkeypatch.setattr(datasets, "GROUPLENS_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield path
        server.shutdown()


def test_dataset_is_cached_with_side_data(served_archive):
    log = read_log("ml-1m", LogOptions(min_rating=5))
    assert log.events["item"].item() == "2"
    assert log.items["title"].item() == "Two (1999)"
    assert log.users["age"].item() == 25
    served_archive.unlink()
    assert len(read_log("ml-1m").events) == 2


def test_checksum_mismatch_is_rejected_and_not_cached(served_archive):
    served_archive.write_bytes(served_archive.read_bytes()[:-1])
    with pytest.raises(SourceError, match="checksum"):
        read_log("ml-1m")
    served_archive.unlink()
    with pytest.raises(SourceError, match=r"could not be downloaded"):
        read_log("ml-1m")


def test_manual_download_is_read_from_reported_path(served_archive):
    moved_archive = served_archive.rename(served_archive.with_name("fetched"))
    with pytest.raises(SourceError, match="manually") as exc_info:
        read_log("ml-1m")
    local_path = Path(re.search("save it as (.*), and", str(exc_info.value))[1])
    local_path.write_bytes(moved_archive.read_bytes()[:-1])
    with pytest.raises(SourceError, match=r"ml-1m\.zip does not match GroupLens's checksum"):
        read_log("ml-1m")
    moved_archive.replace(local_path)
    assert len(read_log("ml-1m").events) == 2
