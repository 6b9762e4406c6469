"""Discovery of the Java runtime and the Kafka jars for the local broker."""

import logging
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

from ripieno.errors import UserError

KAFKA_VERSION = "4.1.1"
MIN_JAVA_VERSION = 17

_SLF4J_VERSION = "1.7.36"
_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>ripieno</groupId><artifactId>local-broker</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{KAFKA_VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>{_SLF4J_VERSION}</version>
    </dependency>
  </dependencies>
</project>
"""

logger = logging.getLogger(__name__)


class KafkaUnavailableError(UserError):
    """Apache Kafka cannot run on this machine: a dependency is missing, or the broker fails to start."""


def find_java() -> str:
    """Return the path of `java` in JAVA_HOME if that is set, or else on the PATH.

    Raises `KafkaUnavailableError` if it is missing, does not run or is older than `MIN_JAVA_VERSION`.
    """
    java_home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=Path(java_home, "bin") if java_home else None)
    requirement = f"The local Kafka needs Java {MIN_JAVA_VERSION} or later"
    if java is None:
        raise KafkaUnavailableError(
            f"{requirement}, and there is none {'in JAVA_HOME' if java_home else 'on the PATH'}."
        )
    version_output = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(?:1\.)?(\d+)', version_output)
    if version is None:
        raise KafkaUnavailableError(f"{requirement}, and {java} does not run.")
    if int(version[1]) < MIN_JAVA_VERSION:
        raise KafkaUnavailableError(f"{requirement}, and {java} is Java {version[1]}.")
    return java


def find_jars() -> Path:
    """Return the directory of Kafka's jars: `KAFKA_HOME/libs`, or a cache that Maven fills on first use.

    Raises `KafkaUnavailableError` if KAFKA_HOME has no Kafka 4 or later, or if the download fails.
    """
    if kafka_home := os.environ.get("KAFKA_HOME"):
        jar_directory = Path(kafka_home, "libs").absolute()
        if not any(jar_directory.glob("kafka_2.13-[4-9].*.jar")):
            raise KafkaUnavailableError(
                f"KAFKA_HOME is set, but {jar_directory} contains no Apache Kafka 4 or later."
            )
        return jar_directory
    jar_directory = user_cache_path("ripieno") / f"kafka-{KAFKA_VERSION}"
    if not jar_directory.is_dir():
        _download_jars(jar_directory)
    return jar_directory


def _download_jars(jar_directory: Path) -> None:
    maven = shutil.which("mvn")
    if maven is None:
        raise KafkaUnavailableError(
            "The local Kafka needs Maven (mvn) to fetch its jars once, or a Kafka 4 in KAFKA_HOME."
        )
    logger.info("Fetching Apache Kafka %s into %s. This happens once.", KAFKA_VERSION, jar_directory)
    jar_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=jar_directory.parent) as temporary_directory:
        Path(temporary_directory, "pom.xml").write_text(_POM)
        command = [maven, "--batch-mode", "--quiet", "dependency:copy-dependencies"]
        result = subprocess.run(command, cwd=temporary_directory, capture_output=True, text=True)
        if result.returncode:
            cause = re.search(r"\[ERROR\] (.+)", result.stdout)
            raise KafkaUnavailableError(
                f"Maven could not fetch Apache Kafka: {cause[1] if cause else result.stderr.strip()}"
            )
        try:
            # The rename is atomic. It fails if a concurrent process has already created the directory.
            Path(temporary_directory, "target", "dependency").rename(jar_directory)
        except OSError:
            if not jar_directory.is_dir():
                raise
