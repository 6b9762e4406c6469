"""The `run` command."""

import contextlib
import time
from typing import Annotated

import typer

from ripieno import terminal
from ripieno.cli.options import DeploymentOptions, HttpOption, MembershipsOption, StateDirOption
from ripieno.errors import UserError


def run(
    deployment: DeploymentOptions,
    roles: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="ROLE",
            help="intake, clusterer, nodes, ranker or evaluator; by default, all five. Or server.",
        ),
    ] = None,
    state_dir: StateDirOption = None,
    http: HttpOption = None,
    memberships: MembershipsOption = None,
) -> None:
    """Run the pipeline, or some of its roles, until stopped.

    Creates missing topics, and restarts a role that fails. A second copy, on any machine, shares the work.
    The server role serves HTTP from a read-only replica of the model; start any number of them.
    """
    from ripieno.kafka.worker import run_preflight_checks
    from ripieno.local import addresses
    from ripieno.local.supervisor import Supervisor
    from ripieno.pipeline.topology import SERVER, SERVING_ROLES

    known_roles = (*addresses.PIPELINE_ROLES, SERVER)
    if unknown_roles := [role for role in roles or () if role not in known_roles]:
        raise UserError(f"There is no role {unknown_roles[0]!r}. Choose from {', '.join(known_roles)}.")
    selected_roles = [role for role in known_roles if role in (roles or addresses.PIPELINE_ROLES)]
    settings = deployment.load_settings(
        {"state_dir": state_dir, "http.address": http, "model.memberships": memberships}
    )

    with (
        contextlib.suppress(KeyboardInterrupt),
        addresses.assign_addresses(settings, selected_roles) as settings_by_role,
    ):
        run_preflight_checks(settings, is_writer=selected_roles != [SERVER])
        terminal.print_message(f"Running {settings.app}. Ctrl-C stops it.")
        for role, role_settings in settings_by_role.items():
            endpoints = (
                "dashboard, API, probes and metrics" if role in SERVING_ROLES else "probes and metrics"
            )
            terminal.print_message(f"  {role:<10} http://{role_settings.http.address}  {endpoints}")
        with Supervisor(settings_by_role) as supervisor:
            while True:
                supervisor.poll()
                time.sleep(0.1)
