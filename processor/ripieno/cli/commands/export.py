"""The `export` command."""

import os
from pathlib import Path
from typing import Annotated

import typer

from ripieno import terminal
from ripieno.cli.options import DeploymentOptions
from ripieno.errors import UserError


def export(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The output file: .parquet, .csv or .jsonl.")],
    deployment: DeploymentOptions,
    placement: Annotated[str | None, typer.Option(metavar="NAME", help="Apply this placement.")] = None,
    n: Annotated[
        int | None, typer.Option("-n", "--n", metavar="N", min=1, max=100, help="Items per list.")
    ] = None,
    model: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use this saved model instead of the app on Kafka.")
    ] = None,
    processes: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Ranking processes. [default: one per core]")
    ] = None,
) -> None:
    """Write a current list for every user, such as for email.

    Ranks with a copy of the model, so it does not slow the workers, and they need not be running.
    """
    from ripieno.kafka.replica.ranker import load_current_ranker
    from ripieno.pipeline import persistence
    from ripieno.pipeline.serving import export as export_module
    from ripieno.pipeline.serving.service import RecommendationService

    settings = deployment.load_settings()
    export_module.check_suffix(file)
    if model and file.exists() and model.exists() and file.samefile(model):
        raise UserError(f"{file} is the model itself. Export to another file.")
    with terminal.show_spinner("Loading the model"):
        ranker = persistence.load_runner(model).ranker if model else load_current_ranker(settings)
    service = RecommendationService(ranker.model, {**ranker.service.placements, **settings.placements})
    with terminal.show_progress("Ranking") as update_progress:
        user_count = export_module.export_lists(
            service, file, placement, n, processes or os.cpu_count() or 1, update_progress
        )
    terminal.print_message(
        f"Wrote the lists of {user_count:,} users to {file}, after {ranker.model.metadata.seq + 1:,} events."
    )
