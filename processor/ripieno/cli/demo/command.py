"""The `demo` command."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ripieno import terminal
from ripieno.cli.commands.monitor import REFRESH_INTERVAL_SECONDS
from ripieno.cli.commands.replay import PacingOptions
from ripieno.cli.options import SOURCE_HELP, AppOption, ConfigOptions, HttpOption, JsonOption, SourceOptions

if TYPE_CHECKING:
    from ripieno.cli.demo.backends import Backend
    from ripieno_producers.logs import Log

SAMPLE_INTERVAL_SECONDS = 3
SAMPLE_ITEM_COUNT = 5


@dataclass(frozen=True, kw_only=True)
class DemoSourceOptions(SourceOptions):
    """Source options in which SOURCE defaults to the synthetic log."""

    files: Annotated[list[str], typer.Argument(metavar="SOURCE", help=SOURCE_HELP)] = ("synthetic",)  # type: ignore[assignment]


def demo(
    source: DemoSourceOptions,
    configuration: ConfigOptions,
    pacing: PacingOptions,
    should_exit: Annotated[
        bool, typer.Option("--exit", help="Exit when the entire log has been scored.")
    ] = False,
    as_json: JsonOption = False,
    app: AppOption = None,
    http: HttpOption = None,
) -> None:
    """Replay a log through a temporary Kafka, with live recall.

    Serves the dashboard, and keeps nothing afterwards.
    Where Kafka cannot run, the same model runs in one process.
    """
    from ripieno.cli.demo import backends
    from ripieno.cli.display import views
    from ripieno.local.distribution import KafkaUnavailableError

    settings = configuration.load_settings({"app": app, "http.address": http})
    log = source.load_log(settings)
    summary = None
    with contextlib.ExitStack() as stack:
        if not should_exit:
            stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        try:
            with terminal.show_spinner("Starting Kafka and the pipeline"):
                backend = stack.enter_context(backends.start_kafka_backend(settings, log, pacing))
        except KafkaUnavailableError as error:
            terminal.print_message(f"{error} Running in one process instead.", "yellow")
            backend = stack.enter_context(backends.start_in_process_backend(settings, log, pacing))
        terminal.print_message(backend.address_text)
        show_status = stack.enter_context(views.open_live_view())
        sample = _RecommendationSample(backend, log)
        while True:
            status = backend.get_status()
            summary = status["summary"]
            processed_count = summary["events"] + summary["skipped"] if summary else 0
            is_finished = processed_count >= len(log.events)
            if is_finished and should_exit:
                break
            progress_text = (
                "The whole log is scored"
                if is_finished
                else f"{processed_count / len(log.events):.0%} of the log"
            )
            show_status(status, [*sample.get_lines(), f"{progress_text}. {backend.address_text}"])
            time.sleep(REFRESH_INTERVAL_SECONDS)
    if summary:
        views.print_summary(summary, as_json)


class _RecommendationSample:
    """A sample user's history and latest list, refreshed every `SAMPLE_INTERVAL_SECONDS`."""

    def __init__(self, backend: "Backend", log: "Log") -> None:
        self._backend, self._log = backend, log
        self._titles = {} if log.items is None else dict(log.items.select("item", "title").iter_rows())
        self._lines: list[str] = []
        self._next_refresh_time = 0.0

    def get_lines(self) -> list[str]:
        """Return the sample's lines, refreshing them if due. Outside a terminal, print the first sample."""
        if (
            time.monotonic() >= self._next_refresh_time
            and (recommendation := self._backend.get_latest_recommendation())
            and recommendation["items"]
        ):
            is_first = not self._lines
            self._lines = self._format_lines(recommendation)
            self._next_refresh_time = time.monotonic() + SAMPLE_INTERVAL_SECONDS
            if is_first and not terminal.stderr_console.is_terminal:
                terminal.print_message("\n".join(map(terminal.escape_unprintable, self._lines)))
        return self._lines

    def _format_lines(self, recommendation: Mapping[str, Any]) -> list[str]:
        import polars as pl

        history = self._log.events.filter(
            pl.col("user") == recommendation["user"], pl.col("ts") <= recommendation["ts"]
        )
        recent_items = history["item"].tail(SAMPLE_ITEM_COUNT).reverse().to_list()
        return [
            f"History of user {recommendation['user']}: {self._format_titles(recent_items)}",
            f"Recommended: {self._format_titles(recommendation['items'][:SAMPLE_ITEM_COUNT])}",
        ]

    def _format_titles(self, items: list[str]) -> str:
        return " · ".join(self._titles.get(item) or item for item in items)
