"""Named datasets. The MovieLens license forbids redistribution, so it is downloaded from GroupLens."""

import hashlib
import io
import logging
import urllib.request
import zipfile
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

from ripieno_common.errors import SourceError
from ripieno_common.files import atomic_write

GROUPLENS_URL = "https://files.grouplens.org/datasets/movielens"
DOWNLOAD_TIMEOUT_SECONDS = 15
MAX_ARCHIVE_BYTES = 32 << 20


class Archive(NamedTuple):
    """The checksum and the data files of a MovieLens zip archive."""

    md5: str
    """The checksum that GroupLens publishes for the archive."""
    files: tuple[str, str, str]
    """File names of the events, the items and the users."""


SYNTHETIC_NAME = "synthetic"
MOVIELENS_ARCHIVES = {
    "ml-100k": Archive("0e33842e24a9c977be4e0107933c0723", ("u.data", "u.item", "u.user")),
    "ml-1m": Archive("c4d9eecfca2ab87c1945afe126590906", ("ratings.dat", "movies.dat", "users.dat")),
}


def fetch_dataset(name: str) -> list[Path]:
    """Return the cached paths of the events, items and users of the dataset `name`, downloading if needed.

    Raises `SourceError` if the download, the checksum verification or the cache write fails.
    """
    directory = user_cache_path("ripieno") / "datasets" / name
    paths = [directory / file for file in MOVIELENS_ARCHIVES[name].files]
    if all(path.is_file() for path in paths):
        return paths
    archive = zipfile.ZipFile(io.BytesIO(_load_archive(name, directory.with_name(f"{name}.zip"))))
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for file in ("README", *MOVIELENS_ARCHIVES[name].files):  # The README holds the terms of use.
            with atomic_write(directory / file) as temporary_path:
                temporary_path.write_bytes(archive.read(f"{name}/{file}"))
    except OSError as error:
        raise SourceError(f"{name} could not be stored in {directory}: {error.strerror}.") from None
    return paths


def _load_archive(name: str, local_path: Path) -> bytes:
    """Return the verified archive of the dataset `name`, from `local_path` if it exists or by download."""
    url = f"{GROUPLENS_URL}/{name}.zip"
    hint = f"Download {url} manually, save it as {local_path}, and try again."
    if has_local_copy := local_path.is_file():
        with local_path.open("rb") as file:
            data = file.read(MAX_ARCHIVE_BYTES)
    else:
        logging.getLogger("ripieno").info("Downloading %s, once. GroupLens's terms of use apply.", url)
        with suppress(OSError):
            local_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response:
                data = response.read(MAX_ARCHIVE_BYTES)
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise SourceError(f"{name} could not be downloaded: {cause}. {hint}") from None
    if hashlib.md5(data, usedforsecurity=False).hexdigest() != MOVIELENS_ARCHIVES[name].md5:
        raise SourceError(
            f"{local_path if has_local_copy else 'The download'} does not match GroupLens's checksum. {hint}"
        )
    return data
