"""The `tail` command."""

import contextlib
import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ripieno import terminal
from ripieno.cli.options import DeploymentOptions, JsonOption

if TYPE_CHECKING:
    from confluent_kafka import Message


def tail(
    deployment: DeploymentOptions,
    user: Annotated[str | None, typer.Option(metavar="ID", help="Only this user's lists.")] = None,
    from_start: Annotated[
        bool, typer.Option("--from-start", help="Start at the oldest retained list, not at the next one.")
    ] = False,
    should_exit: Annotated[bool, typer.Option("--exit", help="Exit at the end of the topic.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Print recommendations as they are published.

    Each line has the event's position in the log, the user, and the items, best first.
    """
    from ripieno.cli.recommendation_consumer import RecommendationConsumer
    from ripieno.kafka.client.clients import check_reachable

    settings = deployment.load_settings()
    check_reachable(settings)
    key = None if user is None else user.encode(errors="surrogateescape")
    with contextlib.suppress(KeyboardInterrupt), RecommendationConsumer(settings, from_start) as consumer:
        if not from_start:
            terminal.print_message("Waiting for new lists. Use --from-start to print earlier ones too.")
        while not (should_exit and consumer.is_caught_up):
            for message in consumer.poll_messages():
                if key in (None, message.key()):
                    recommendation = _decode_message(message)
                    print(json.dumps(recommendation) if as_json else _format_recommendation(recommendation))
            sys.stdout.flush()


def _decode_message(message: "Message") -> dict[str, Any]:
    """Decode a message of the recommendations topic. A tombstone becomes a `forgotten` record."""
    if (value := message.value()) is None:
        return {"user": (message.key() or b"").decode(errors="replace"), "forgotten": True}
    return json.loads(value)


def _format_recommendation(recommendation: dict[str, Any]) -> str:
    items = "forgotten" if recommendation.get("forgotten") else ", ".join(recommendation["items"])
    return terminal.escape_unprintable(
        f"{recommendation.get('seq', ''):>9}  {recommendation['user']}: {items}"
    )
