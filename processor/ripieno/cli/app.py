"""The Typer application and its command registry."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ripieno.cli.commands.admin import accept_gaps, reset, topics
from ripieno.cli.commands.backup import backup, restore
from ripieno.cli.commands.broker import broker
from ripieno.cli.commands.cluster import cluster
from ripieno.cli.commands.evaluate import evaluate
from ripieno.cli.commands.export import export
from ripieno.cli.commands.monitor import monitor
from ripieno.cli.commands.replay import replay
from ripieno.cli.commands.run import run
from ripieno.cli.commands.stack import stack
from ripieno.cli.commands.sweep import sweep
from ripieno.cli.commands.tail import tail
from ripieno.cli.demo.command import demo
from ripieno.cli.options import expand_option_groups

COMMANDS: tuple[Callable[..., None], ...] = (
    demo,
    evaluate,
    broker,
    run,
    replay,
    tail,
    export,
    monitor,
    topics,
    accept_gaps,
    backup,
    restore,
    reset,
    sweep,
    cluster,
    stack,
)
"""In the order that `--help` lists them."""


class _SectionedHelpCommand(TyperCommand):
    """A command whose plain-text help groups options by `rich_help_panel`.

    Typer groups options only in its Rich help, which doubles the run time of `--help`.
    """

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                if parameter.param_type_name == "argument":
                    sections["Arguments"].append((record[0].partition(" ")[0], record[1]))
                else:
                    title = getattr(parameter, "rich_help_panel", None) or "Options"
                    sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records, col_max=22)


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in COMMANDS:
    app.command(cls=_SectionedHelpCommand)(expand_option_groups(command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"ripieno {version('ripieno')}")
        raise typer.Exit


@app.callback()
def ripieno(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """A real-time recommender for Kafka. Start with 'ripieno demo'."""
