"""The `cluster` command: batch clustering of a log's users."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ripieno import terminal
from ripieno.cli.display.results import PlotsOption, SeedOption, print_table
from ripieno.cli.options import JsonOption, SourceOptions
from ripieno.errors import UserError
from ripieno.research.clustering.parameters import (
    DEFAULT_CLUSTER_COUNT,
    MAX_CLUSTERS,
    ClusteringMethod,
    ClusteringParameters,
    Linkage,
)
from ripieno.research.extras import translate_import_errors

PLOTTED_OVERLAP = ("top", 0.5)
"""The (`model.overlap_rule`, `model.overlap`) pair whose cluster sizes are plotted."""


def cluster(
    source: SourceOptions,
    method: Annotated[
        ClusteringMethod,
        typer.Option(
            metavar="NAME",
            help="nmf or hdbscan; for comparison, fuzzy-c-means, constrained-k-means, birch, agglomerative, "
            "dbscan, clustream, odac or fishdbc.",
        ),
    ] = "nmf",
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="The output file.", show_default="memberships-METHOD.jsonl"
        ),
    ] = None,
    clusters: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=2,
            max=MAX_CLUSTERS,
            help="The number of clusters. hdbscan, dbscan and fishdbc determine it themselves.",
            show_default=str(DEFAULT_CLUSTER_COUNT),
        ),
    ] = None,
    min_size: Annotated[
        int | None, typer.Option(metavar="N", min=2, help="Minimum users per cluster or neighbourhood.")
    ] = None,
    max_size: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="constrained-k-means: maximum users per cluster.")
    ] = None,
    radius: Annotated[
        float | None,
        typer.Option(metavar="X", help="dbscan's cosine radius (0.5), or birch's threshold (1.6)."),
    ] = None,
    linkage: Annotated[
        Linkage | None, typer.Option(help="agglomerative: the distance between clusters.")
    ] = None,
    keep_outliers: Annotated[
        bool, typer.Option("--keep-outliers", help="hdbscan: give outliers their soft memberships too.")
    ] = False,
    plots: PlotsOption = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Cluster a log's users in batch, and write their memberships."""
    with translate_import_errors("`ripieno cluster`"):
        from ripieno.research.clustering.memberships import cluster_users
        from ripieno.research.outputs import check_output_path
        from ripieno.research.plots import PlotWriter

    if radius is not None and not 0 < radius < float("inf"):
        raise UserError("--radius must be a number above 0.")
    output = output or Path(f"memberships-{method}.jsonl")
    check_output_path(output, *source.input_paths)
    plot_writer = PlotWriter(plots) if plots else None
    events = replace(source, row_order="keep").load_log().events  # Clustering does not use the row order.
    parameters = ClusteringParameters(clusters, min_size, max_size, radius, linkage, keep_outliers or None)
    with terminal.show_spinner(f"Clustering with {method}"):
        clustering = cluster_users(events, method, parameters, seed)
    summary = {"method": method, **clustering.build_summary(), "output": None}
    if len(clustering.inlier_memberships):
        clustering.write_memberships(output)
        summary["output"] = str(output)
        if plot_writer:
            (plotted_row,) = (
                row for row in summary["overlaps"] if (row["rule"], row["share"]) == PLOTTED_OVERLAP
            )
            plot_writer.plot_cluster_sizes(summary["sizes"], plotted_row["sizes"] if summary["soft"] else [])
            plot_writer.plot_memberships(clustering.inlier_memberships)
    if as_json:
        terminal.print_json(summary)
    else:
        _print_summary(summary)
    for reason in summary["degenerate"]:
        terminal.print_message(f"This result is degenerate; {reason}.", "yellow")
    terminal.print_message(_format_next_step(summary))


def _print_summary(summary: dict[str, Any]) -> None:
    terminal.stdout_console.print(
        f"{summary['users']:,} users, {summary['clusters']:,} clusters, {summary['outliers']:,} outliers",
        style="bold",
    )
    if summary["sizes"]:
        terminal.stdout_console.print(
            "Users by strongest membership:", "  ".join(f"{size:,}" for size in summary["sizes"])
        )
    if summary["soft"]:
        print_table(
            "Overlap: the share of the clusters that a user is in",
            ["model.overlap_rule", "model.overlap", "Overlap", "Smallest", "Largest"],
            [
                [
                    row["rule"],
                    row["share"],
                    f"{row['overlap']:.1%}",
                    f"{min(row['sizes']):,}",
                    f"{max(row['sizes']):,}",
                ]
                for row in summary["overlaps"]
            ],
            text_column_count=1,
        )


def _format_next_step(summary: dict[str, Any]) -> str:
    from ripieno.settings.model import MAX_NODES

    if summary["output"] is None:
        return "Nothing was written. Try a smaller --min-size, or another --method."
    prefix = f"Wrote {summary['output']}."
    if summary["clusters"] > MAX_NODES:
        return f"{prefix} A model has at most {MAX_NODES} nodes, so it needs fewer clusters than this."
    rule_hint = (
        "" if summary["soft"] else ", and --set model.overlap_rule=uniform since each user has one cluster"
    )
    return f"{prefix} Pass it to 'evaluate' or 'run' with --memberships{rule_hint}."
