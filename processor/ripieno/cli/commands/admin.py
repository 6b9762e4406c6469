"""The `topics`, `accept-gaps` and `reset` commands."""

from typing import Annotated

import typer

from ripieno import terminal
from ripieno.cli.options import DeploymentOptions, MembershipsOption, StateDirOption
from ripieno.errors import UserError

YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Skip the confirmation prompt.")]


def topics(deployment: DeploymentOptions, memberships: MembershipsOption = None) -> None:
    """Print the commands that create the app's topics.

    For clusters where Ripieno may not create them itself. Contacts no broker.
    """
    from ripieno.kafka.client.topics import build_create_commands

    print(*build_create_commands(deployment.load_settings({"model.memberships": memberships})), sep="\n")


def accept_gaps(deployment: DeploymentOptions, yes: YesOption = False) -> None:
    """Resume after input that Kafka lost before it was consumed.

    The model is kept. Intake must be running.
    """
    from ripieno.kafka.admin import gap_acceptance
    from ripieno.kafka.client import clients
    from ripieno.kafka.health.status_monitor import StatusMonitor
    from ripieno.pipeline.serving.status import format_gap_message

    settings = deployment.load_settings()
    clients.check_reachable(settings)
    with StatusMonitor(settings) as monitor:
        unresolved_gaps = gap_acceptance.get_open_gaps(monitor)
        missing_topic_errors = [
            format_gap_message(gap.topic, gap.cause) for gap in unresolved_gaps if gap.cause == "missing"
        ]
        if gaps := [gap for gap in unresolved_gaps if gap.cause != "missing"]:
            if not yes:
                terminal.print_message(
                    f"The records lost from {', '.join(gap.topic for gap in gaps)} will never be learned.\n"
                    "If they may have included a forget event or an item withdrawal, send it again."
                )
                _confirm_or_exit("Nothing was accepted")
            gap_acceptance.accept_gaps(settings, monitor, gaps)
            print("\n".join(f"Resumed {gap.topic}" for gap in gaps))
    if missing_topic_errors:
        raise UserError(" ".join(missing_topic_errors))
    if not unresolved_gaps:
        print(f"{settings.app} has no gaps in its input.")


def reset(deployment: DeploymentOptions, yes: YesOption = False, state_dir: StateDirOption = None) -> None:
    """Delete the app's model and output topics. Input topics are kept.

    Stop its workers first. The next run consumes the input again from the start.
    """
    from ripieno.kafka.admin.reset import reset_app
    from ripieno.kafka.client import clients, topics

    settings = deployment.load_settings({"state_dir": state_dir})
    clients.check_reachable(settings)
    if not yes:
        terminal.print_message(
            f"This deletes the model, lists, metrics and dead letters of {settings.app} at "
            f"{settings.brokers}, and {topics.get_state_directory(settings)}.\n"
            "The input topics are kept, but records that have expired from them cannot be learned again."
        )
        _confirm_or_exit("Nothing was deleted")
    deleted_topics, skipped_topics = reset_app(settings)
    for topic, reason in skipped_topics.items():
        terminal.print_message(f"Skipped {topic}: {reason}.")
    print(
        "\n".join(f"Deleted {topic}" for topic in deleted_topics)
        or f"{settings.app} has no topics to delete."
    )


def _confirm_or_exit(abort_message: str) -> None:
    """Prompt for confirmation, and exit with `abort_message` unless the answer is yes."""
    try:
        answer = terminal.stderr_console.input("Continue? [y/N] ", markup=False)
    except EOFError:
        terminal.print_message("")
        raise UserError(f"{abort_message}: no answer on stdin. Use --yes to skip the prompt.") from None
    if answer.strip().lower() not in ("y", "yes"):
        terminal.print_message(f"{abort_message}.")
        raise typer.Exit(1)
