"""The `backup` and `restore` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ripieno import terminal
from ripieno.cli.options import DeploymentOptions, MembershipsOption
from ripieno.errors import UserError

if TYPE_CHECKING:
    from ripieno.kafka.backup.positions import StartPosition


def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The backup file to write.")],
    deployment: DeploymentOptions,
    memberships: MembershipsOption = None,
) -> None:
    """Save an app's complete state to a file, running or not.

    `ripieno restore` and `Recommender.load` open the file.
    """
    from ripieno.kafka.backup.backup import create_backup
    from ripieno.kafka.worker import run_preflight_checks

    settings = deployment.load_settings({"model.memberships": memberships})
    run_preflight_checks(settings, is_writer=False)
    with terminal.show_spinner(f"Copying {settings.app}"):
        event_count = create_backup(settings, file)
    print(f"Saved {settings.app} to {file}, after {event_count:,} events.")


def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A backup, or a model saved from Python.")],
    deployment: DeploymentOptions,
    start: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="WHERE",
            help="Start position in event topics for which FILE has no offsets: start, end or a time.",
        ),
    ] = None,
    memberships: MembershipsOption = None,
) -> None:
    """Create an app from a backup or a saved model.

    Use the same settings as for `ripieno run`, and start that afterwards.
    """
    from ripieno.kafka.backup.restore import restore_backup
    from ripieno.kafka.worker import run_preflight_checks

    settings = deployment.load_settings({"model.memberships": memberships})
    start_position = _parse_start_position(start)
    run_preflight_checks(settings, is_writer=False)
    with terminal.show_spinner(f"Restoring {settings.app}"):
        result = restore_backup(settings, file, start_position)
    print(f"Restored {settings.app} from {file}, after {result.event_count:,} events.")
    if result.deleted_user_count:
        print(f"Users forgotten since the backup, and not restored: {result.deleted_user_count:,}.")
    for topic, offsets in sorted(result.input_offsets.items()):
        positions = ", ".join(f"{partition}:{offset}" for partition, offset in sorted(offsets.items()))
        print(f"{topic} resumes at {positions}.")
    print(f"{'Other input' if result.input_offsets else 'Input'} is read from its start.")


def _parse_start_position(text: str | None) -> "StartPosition | None":
    """Parse the value of `--from` into None, "start", "end" or a Unix timestamp in milliseconds."""
    from ripieno.pipeline.input import fields

    match text:
        case None | "start" | "end":
            return text
    try:
        return max(0, fields.parse_timestamp_ms(text, "--from"))
    except fields.InvalidMessageError:
        raise UserError("--from takes start, end, or a time such as 2026-03-01T12:00:00Z.") from None
