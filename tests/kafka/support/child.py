"""Entry point of the worker processes that `Deployment` starts, with fault injection hooks."""

import asyncio
import json
import logging
import multiprocessing
import os
import resource
import signal
import sys
from functools import partial
from pathlib import Path

from ripieno.errors import UserError
from ripieno.kafka.client.clients import KafkaUnreachableError
from ripieno.kafka.worker import run_role
from ripieno.settings.loading import load_settings
from ripieno.web.server import serve_http
from tests.kafka.support.relay import build_relay_roles

CHECKPOINT_STEPS = (
    "save_snapshot",
    "_send_pages",
    "_send_manifest",
    "_store_manifest",
    "_delete_obsolete_records",
)
FULL_DISK_BYTES = 1000


def create_command_service(command_path: Path):
    """Return a service that executes the fault commands written to `command_path`.

    A sibling `.ready` file exists while the worker is ready. A forked worker exits when its parent does.
    """

    async def poll_commands(host):
        ready_path = command_path.with_suffix(".ready")
        parent = multiprocessing.parent_process()
        while not parent or parent.is_alive():
            if host.is_ready() != ready_path.exists():
                ready_path.touch() if host.is_ready() else ready_path.unlink()
            if command_path.exists() and (command := command_path.read_text()):
                command_path.unlink()
                simulate_full_disk() if command == "fill_disk" else crash_before_step(command)
            await asyncio.sleep(0.1)
        os._exit(1)

    return poll_commands


def simulate_full_disk():
    """Make writes beyond `FULL_DISK_BYTES` of any file fail."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (FULL_DISK_BYTES, FULL_DISK_BYTES))


def crash_before_step(step):
    """Replace the `Checkpointer` method named `step` with one that kills this process."""
    from ripieno.kafka.checkpoints.checkpointer import Checkpointer

    assert step in CHECKPOINT_STEPS
    setattr(Checkpointer, step, lambda *_: os.kill(os.getpid(), signal.SIGKILL))


def main(role, path_prefix, worker_config):
    """Run a worker of `role`, appending its stderr to `<path_prefix>.log`."""
    log_fd = os.open(f"{path_prefix}.log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log_fd, sys.stderr.fileno())
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(message)s")
    settings = load_settings(
        worker_config["preset"], overrides=worker_config["overrides"], use_environment=False
    )
    services = [create_command_service(Path(f"{path_prefix}.command"))]
    if "http.address" in worker_config["overrides"]:
        services.append(partial(serve_http, settings=settings))
    try:
        run_role(role, settings, services, build_relay_roles(settings) if worker_config["relay"] else None)
    except UserError as error:
        print(error, file=sys.stderr)
        sys.exit(1 if isinstance(error, KafkaUnreachableError) else 2)


if __name__ == "__main__":
    main(*sys.argv[1:], json.loads(os.environ["WORKER_CONFIG"]))
