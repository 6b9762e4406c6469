"""Fault injection suite: inject faults under load, and compare the output with a fault-free reference run.

python -m tests.kafka.faults --faults 200
"""

import argparse
import itertools
import random
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ripieno.kafka.client.topics import get_state_directory
from ripieno.pipeline.warmup import compile_kernels
from tests.kafka.support import reference
from tests.kafka.support.child import CHECKPOINT_STEPS
from tests.kafka.support.cluster import Cluster
from tests.kafka.support.deployment import ROLES, Deployment
from tests.kafka.support.load_balancer import LoadBalancer

SETTINGS = {"kafka.session_seconds": 3, "kafka.checkpoint_events": 500}
EVENTS_PER_SECOND = 50
BURST_INTERVAL_SECONDS = 0.2
RECOVERY_TIMEOUT_SECONDS = 240
BROKER, SERVER = "broker", "server"
SERVER_COUNT = 2
USER_ERROR_EXIT_CODE = 2


class FaultInjector:
    """Injects faults and restarts failed workers. Each fault method returns once its target has recovered."""

    def __init__(self, deployment, brokers):
        self.deployment, self._brokers = deployment, itertools.cycle(brokers)
        self.failover_seconds = []
        self._unsupervised_roles, self._paused_workers = set(), set()
        self._restart_lock = threading.Lock()

    def get_fault_types(self):
        """Return (fault function, roles that it applies to) by fault name."""
        stage_roles = ROLES[1:]
        return {
            "kill -9 of intake": (self.kill_role, ROLES[:1]),
            "kill -9 of a stage": (self.kill_role, stage_roles),
            "intake paused past its session timeout": (self.pause_worker, ROLES[:1]),
            "a stage paused past its session timeout": (self.pause_worker, stage_roles),
            "worker added, worker removed": (self.replace_worker, ROLES),
            "empty state directory": (partial(self.kill_role, modify_state=shutil.rmtree), stage_roles),
            "stale state directory": (
                partial(self.kill_role, modify_state=self._restore_stale_state),
                stage_roles,
            ),
            "corrupt state directory": (partial(self.kill_role, modify_state=_corrupt_state), stage_roles),
            "full disk": (partial(self.inject_crash, command="fill_disk"), stage_roles),
            "kill -9 of a server": (self.kill_server, (SERVER,)),
            "broker killed": (self.kill_broker, (BROKER,)),
        } | {
            f"kill -9 in a checkpoint, before {step.strip('_')}": (
                partial(self.inject_crash, command=step),
                stage_roles,
            )
            for step in CHECKPOINT_STEPS
        }

    def inject_fault(self, fault, role, delay_seconds):
        time.sleep(delay_seconds)
        fault(role)

    def kill_role(self, role, modify_state=None):
        """Kill the workers of `role`, call `modify_state` on each state directory, and time the failover."""
        self._unsupervised_roles.add(role)
        for worker in self.deployment.get_running_workers(role):
            worker.kill()
        kill_time = time.monotonic()
        for directory in self._list_state_directories(role) if modify_state else ():
            modify_state(directory)
        self._unsupervised_roles.discard(role)
        self.wait_for_ready_worker(role)
        self.failover_seconds.append(time.monotonic() - kill_time)

    def inject_crash(self, role, command):
        """Send a worker of `role` the `command` that makes it crash, and wait for its replacement."""
        worker = self.wait_for_ready_worker(role)
        worker.send_command(command)
        self.wait_until(lambda: not worker.is_alive())
        self.wait_for_ready_worker(role)

    def pause_worker(self, role):
        """Pause a worker of `role` until another has taken over, then resume it as a zombie."""
        paused_worker = self.wait_for_ready_worker(role)
        paused_worker.pause()
        self._paused_workers.add(paused_worker)
        self.wait_for_ready_worker(role)
        self.wait_for_progress()
        paused_worker.resume()
        self._paused_workers.discard(paused_worker)
        self.wait_for_progress()
        self._stop_older_workers(role)

    def replace_worker(self, role):
        """Add a worker of `role`, and stop the older ones once it has joined the group."""
        new_worker = self.deployment.add_worker(role)
        self.wait_until(
            lambda: (
                any(log_text in new_worker.read_output() for log_text in ("is on standby", "from block"))
                or not new_worker.is_alive()
            )
        )
        self._stop_older_workers(role)

    def kill_broker(self, _):
        broker = next(self._brokers)
        broker.kill()
        broker.start()

    def kill_server(self, _):
        self.deployment.get_running_workers(SERVER)[0].kill()
        self.wait_for_servers()

    def wait_for_servers(self):
        self.wait_until(
            lambda: (
                sum(server.is_ready() for server in self.deployment.get_running_workers(SERVER))
                == SERVER_COUNT
            )
        )

    def wait_for_ready_worker(self, role):
        return self.wait_until(
            lambda: next((worker for worker in self._get_unpaused_workers(role) if worker.is_ready()), None)
        )

    def wait_for_progress(self):
        """Wait until every stage has processed two blocks beyond the current last block."""

        def get_stage_blocks():
            return [row["block"] for row in self.deployment.monitor.get_status()["stages"]]

        target_block = max(get_stage_blocks()) + 2
        self.wait_until(lambda: min(get_stage_blocks()) >= target_block)

    def back_up_state_directories(self):
        """Copy each stage's state directory, for later use as stale state."""
        for role in ROLES[1:]:
            for worker in self.deployment.get_running_workers(role):
                worker.pause()
                for directory in self._list_state_directories(role):
                    shutil.copytree(directory, self._get_backup_path(directory), dirs_exist_ok=True)
                worker.resume()

    def wait_until(self, condition):
        """Wait until `condition` is true, restarting missing workers meanwhile."""
        return self.deployment.wait_until(
            lambda: self.restart_missing_workers() or condition(), RECOVERY_TIMEOUT_SECONDS
        )

    def restart_missing_workers(self):
        """Start a worker for each role that lacks one, as a supervisor would. Fail on a `UserError` exit."""
        with self._restart_lock:
            failed_workers = [
                worker for worker in self.deployment.workers if worker.process.poll() == USER_ERROR_EXIT_CODE
            ]
            assert not failed_workers, failed_workers[0].read_output()
            for role in ROLES:
                if role not in self._unsupervised_roles and not self._get_unpaused_workers(role):
                    self.deployment.add_worker(role)
            if len(self.deployment.get_running_workers(SERVER)) < SERVER_COUNT:
                self.deployment.add_worker(SERVER)

    def _get_unpaused_workers(self, role):
        return [
            worker
            for worker in self.deployment.get_running_workers(role)
            if worker not in self._paused_workers
        ]

    def _stop_older_workers(self, role):
        for worker in self.deployment.get_running_workers(role)[:-1]:
            worker.stop()
        self.wait_for_ready_worker(role)

    def _list_state_directories(self, role):
        return [
            path
            for path in get_state_directory(self.deployment.settings).glob(f"{role}-*/*")
            if path.is_dir()
        ]

    def _get_backup_path(self, directory):
        return self.deployment.directory / "state-backups" / directory.parent.name.split("-")[0]

    def _restore_stale_state(self, directory):
        shutil.rmtree(directory)
        shutil.copytree(self._get_backup_path(directory), directory)


def _corrupt_state(directory):
    """Flip bytes in all files or, at random, only in the blob files, which RocksDB opens without error."""
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    rng = random.Random(len(files))
    page_files = [path for path in files if path.suffix == ".blob"]
    for path in rng.choice([files, page_files or files]):
        data = bytearray(path.read_bytes())
        for offset in range(rng.randrange(16), len(data), 10_000):
            data[offset] ^= 0xFF
        path.write_bytes(data)


def iter_fault_rounds(fault_types, fault_count, seed, concurrency):
    """Yield rounds of {role: (fault name, delay in seconds)}, with `fault_count` faults in total.

    A round has at most `concurrency` faults. Every fault type occurs once before any is repeated.
    """
    rng, pending_types = random.Random(seed), []
    while fault_count:
        faults_by_role = {}
        while len(faults_by_role) < min(concurrency, fault_count):
            pending_types = pending_types or rng.sample(list(fault_types), len(fault_types))
            _, target_roles = fault_types[pending_types[-1]]
            available_roles = [role for role in target_roles if role not in faults_by_role]
            if not available_roles:
                break
            faults_by_role[rng.choice(available_roles)] = (pending_types.pop(), rng.random())
        fault_count -= len(faults_by_role)
        yield faults_by_role


def run_fault_suite(brokers, app, directory, fault_count, seed=0, concurrency=3, log=print):
    """Inject `fault_count` faults, up to `concurrency` at a time, into a pipeline under load.

    Return the fault counts by type, the failover times in seconds, the numbers of lists and requests checked,
    and the difference counts by category.
    """
    with (
        Deployment(",".join(broker.address for broker in brokers), app, directory, SETTINGS) as deployment,
        ThreadPoolExecutor(concurrency + 1) as pool,
        ExitStack() as exit_stack,
    ):
        compile_kernels(deployment.settings)
        injector, fault_counts, stop_event = FaultInjector(deployment, brokers), Counter(), threading.Event()
        values = itertools.cycle(
            reference.add_impressions(
                reference.load_synthetic_shop(deployment, 3000 + 500 * fault_count, seed)
            )
        )
        deployment.send_messages(itertools.islice(values, 2000))

        def generate_load():
            while not stop_event.wait(BURST_INTERVAL_SECONDS):
                for value in itertools.islice(values, int(EVENTS_PER_SECOND * BURST_INTERVAL_SECONDS)):
                    deployment.producer.produce(deployment.names.events, value)
                deployment.producer.poll(0)  # A message stays queued until its delivery report is polled.

        load_future = pool.submit(generate_load)
        try:
            for role in ROLES:
                injector.wait_for_ready_worker(role)
            injector.wait_for_progress()
            injector.back_up_state_directories()
            injector.wait_for_servers()
            balancer = exit_stack.enter_context(LoadBalancer(deployment, 0.1))
            fault_types = injector.get_fault_types()
            for faults_by_role in iter_fault_rounds(fault_types, fault_count, seed, concurrency):
                log(
                    f"{fault_counts.total():4}",
                    "; ".join(f"{role}: {fault_type}" for role, (fault_type, _) in faults_by_role.items()),
                )
                futures = [
                    pool.submit(injector.inject_fault, fault_types[fault_type][0], role, delay_seconds)
                    for role, (fault_type, delay_seconds) in faults_by_role.items()
                ]
                for future in futures:
                    future.result()
                fault_counts.update(fault_type for fault_type, _ in faults_by_role.values())
                injector.wait_for_progress()
        finally:
            stop_event.set()
            load_future.result()
        deployment.send_messages([])
        injector.restart_missing_workers()
        exit_stack.close()
        list_count, differences = reference.compare_with_reference(deployment)
        totals = {"lists": list_count, "requests": balancer.counts["succeeded"] + balancer.counts["failed"]}
        return (
            fault_counts,
            injector.failover_seconds,
            totals,
            differences | {"requests that failed": balancer.counts["failed"]},
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--width", type=int, default=3, help="maximum number of concurrent faults")
    arguments = parser.parse_args()
    directory = Path(tempfile.mkdtemp(prefix="ripieno-faults-"))
    print(f"Worker logs are in {directory}, and are kept if the run fails.")
    with Cluster(directory / "kafka") as cluster:
        fault_counts, failover_seconds, totals, differences = run_fault_suite(
            cluster.brokers,
            "faults",
            directory,
            arguments.faults,
            arguments.seed,
            arguments.width,
            log=partial(print, flush=True),
        )
    for name, count in (
        *sorted(fault_counts.items()),
        ("faults", fault_counts.total()),
        *totals.items(),
        *differences.items(),
    ):
        print(f"{count:7} {name}")
    if failover_seconds:
        median, maximum = statistics.median(failover_seconds), max(failover_seconds)
        print(f"From kill -9 to ready, excluding imports: median {median:.1f} s, worst {maximum:.1f} s")
    if any(differences.values()):
        sys.exit(1)
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
