"""The `evaluate` command."""

from typing import Annotated, Literal

import typer

from ripieno import terminal
from ripieno.cli.options import ConfigOptions, JsonOption, MembershipsOption, SourceOptions


def evaluate(
    source: SourceOptions,
    configuration: ConfigOptions,
    as_json: JsonOption = False,
    served: Annotated[
        bool,
        typer.Option("--served", help="Also build the lists that would be published, for served recall."),
    ] = False,
    join: Annotated[
        Literal["top", "mean"],
        typer.Option(help="Merge the nodes' top items, or average their scores over all items."),
    ] = "top",
    memberships: MembershipsOption = None,
) -> None:
    """Measure recall on a log, in one process and with no broker.

    Each event is first scored, then learned, with the same results as on Kafka.
    """
    settings = configuration.load_settings(
        {"model.memberships": memberships, "model.votes": 0 if join == "mean" else None}
    )
    log = source.load_log(settings)

    from ripieno.cli.display import views
    from ripieno.pipeline.runner import Runner
    from ripieno.pipeline.stages.stage import StageMode
    from ripieno.pipeline.warmup import compile_kernels

    with terminal.show_spinner("Loading the model"):
        compile_kernels(settings)
    runner = Runner(settings, StageMode.PUBLISH if served else StageMode.EVALUATE)
    with terminal.show_progress("Evaluating", len(log.events)) as update_progress:
        runner.feed_log(log, update_progress)
    views.print_summary(runner.get_summary(), as_json)
