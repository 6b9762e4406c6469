"""Assignment of HTTP addresses to roles, so that several `ripieno run` processes can share a machine."""

import errno
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from ripieno.errors import UserError
from ripieno.settings import Settings

PIPELINE_ROLES = ("intake", "clusterer", "nodes", "ranker", "evaluator")
"""The roles that run by default. The server role runs only when requested."""

_PORT_OFFSETS = {"ranker": 0, "intake": 100, "clusterer": 200, "nodes": 300, "evaluator": 400, "server": 500}
"""Offsets from the base port, spaced so that further `ripieno run` processes can use the next ports."""
_MAX_PORT_ATTEMPTS = 100
_PORT_COUNT = 2**16


@contextmanager
def assign_addresses(settings: Settings, roles: Sequence[str]) -> Iterator[dict[str, Settings]]:
    """Yield a copy of `settings` for each of `roles`, with an HTTP port that stays reserved until exit.

    An explicit `http.address` goes to the ranker, or to a role that runs alone, and raises `UserError` if it
    is in use. Every other role gets the first free port from the base port plus its offset.
    """
    host, base_port = settings.http.address.rpartition(":")[0], settings.http.port
    is_explicit = "address" in settings.http.model_fields_set
    with ExitStack() as reservations:
        settings_by_role = {}
        for role in sorted(roles, key=_PORT_OFFSETS.__getitem__):
            offset = 0 if is_explicit and len(roles) == 1 else _PORT_OFFSETS[role]
            preferred_port = base_port + offset if base_port else 0
            ports = (
                [preferred_port]
                if is_explicit and not offset
                else [*range(preferred_port, min(preferred_port + _MAX_PORT_ATTEMPTS, _PORT_COUNT)), 0]
            )
            port = _reserve_port(host, ports, reservations)
            http = settings.http.model_copy(update={"address": f"{host}:{port}"})
            settings_by_role[role] = settings.model_copy(update={"http": http})
        yield {role: settings_by_role[role] for role in roles}


def _reserve_port(host: str, ports: Sequence[int], reservations: ExitStack) -> int:
    """Return the first free port of `ports` on `host`, and hold it until `reservations` is closed."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # A role binds its TCP port seconds later, and releases it during a restart. The UDP port of the same
    # number acts as a lock against other `ripieno run` processes, and is released when this process exits.
    reservation_socket = reservations.enter_context(socket.socket(family, socket.SOCK_DGRAM))
    for port in ports:
        try:
            with socket.socket(family) as probe_socket:
                probe_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe_socket.bind((host.strip("[]"), port))
                reservation_socket.bind(probe_socket.getsockname())
                return reservation_socket.getsockname()[1]
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise UserError(f"Cannot serve HTTP at {host}:{port}: {error.strerror}.") from None
    raise UserError(f"{host}:{ports[0]} is in use. Choose another address with --http.")
