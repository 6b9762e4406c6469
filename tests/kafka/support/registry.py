"""A local Apicurio Registry, which implements Confluent's API. Maven downloads it on first use."""

import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from confluent_kafka.schema_registry import SchemaRegistryClient
from platformdirs import user_cache_path

from ripieno.local.distribution import find_java
from ripieno.local.processes import find_free_port, spawn_process, terminate_processes
from tests.kafka.support.deployment import wait_until

APICURIO_VERSION = "2.3.1.Final"


def _fetch_jar():
    directory = user_cache_path("ripieno", ensure_exists=True) / f"apicurio-{APICURIO_VERSION}"
    if not directory.exists():
        with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
            artifact = f"-Dartifact=io.apicurio:apicurio-registry-app:{APICURIO_VERSION}:tar.gz:all"
            command = [
                "mvn",
                "--batch-mode",
                "--quiet",
                "dependency:copy",
                artifact,
                f"-DoutputDirectory={temporary_directory}",
            ]
            subprocess.run(command, cwd=temporary_directory, check=True)
            shutil.unpack_archive(
                next(Path(temporary_directory).glob("*.tar.gz")),
                Path(temporary_directory, "app"),
                filter="data",
            )
            Path(temporary_directory, "app").rename(directory)
    return next(directory.glob("*-runner.jar"))


@contextmanager
def run_registry(directory):
    """Start a registry in `directory`, and yield its URL and process."""
    port = find_free_port()
    options = ["-XX:TieredStopAtLevel=1", "-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={port}"]
    with (directory / "registry.log").open("wb") as log_file:
        process = spawn_process(
            [find_java(), *options, "-jar", _fetch_jar()], cwd=directory, stdout=log_file, stderr=log_file
        )
    url = f"http://127.0.0.1:{port}/apis/ccompat/v6"

    def is_responding():
        with suppress(Exception):
            return SchemaRegistryClient({"url": url, "max.retries": 0}).get_subjects() == []

    try:
        wait_until(is_responding, 180)
        yield url, process
    finally:
        terminate_processes([process], 0)
