"""The `sweep` command: grid search over settings on one log."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ripieno import terminal
from ripieno.cli.display.results import PlotsOption, create_fraction_option, print_table
from ripieno.cli.options import ConfigOptions, JsonOption, SourceOptions
from ripieno.errors import UserError
from ripieno.research.extras import translate_import_errors

THESIS_PRESETS = "isgd,instance-bagging,user-bagging,cluster-bagging"
MIN_DISPLAYED_P_VALUE = 0.001


def sweep(
    source: SourceOptions,
    configuration: ConfigOptions,
    presets: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Presets to compare; 'thesis' selects the thesis's four."),
    ] = None,
    nodes: Annotated[str | None, typer.Option(metavar="A,B", help="Node counts, such as 4,8,16.")] = None,
    overlap: Annotated[str | None, typer.Option(metavar="A,B", help="Overlaps, such as 0.4,0.5.")] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Values of any other setting. May be repeated."),
    ] = None,
    hindsight: Annotated[
        bool, typer.Option("--hindsight", help="Also run clustered models on NMF of the finished log.")
    ] = False,
    seeds: Annotated[int, typer.Option(metavar="N", min=1, max=100, help="Seeds per grid cell.")] = 3,
    baseline: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="Compare each cell with the nearest cell that has this setting.",
            show_default="the first",
        ),
    ] = None,
    choose_on: Annotated[
        float,
        create_fraction_option(
            "Select on this initial fraction of the log; report on the rest.", max_value=0.9
        ),
    ] = 0,
    measure: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="The metric to compare and select by, such as visit_recall or ndcg."
        ),
    ] = "recall",
    jobs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Parallel runs.", show_default="one per core")
    ] = None,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="DIR", help="The directory for results and finished runs."),
    ] = Path("sweep"),
    plots: PlotsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare a grid of settings on a log, over several seeds.

    Finished runs are kept, so repeating the command resumes the sweep.
    """
    with translate_import_errors("`ripieno sweep`"):
        from ripieno.research.outputs import check_output_path
        from ripieno.research.plots import PlotWriter
        from ripieno.research.sweeps import grid, measures, table

    measure = measures.resolve_measure(measure)
    if presets == "thesis":
        presets = THESIS_PRESETS
    shorthand_axes = {grid.PRESET_KEY: presets, grid.NODES_KEY: nodes, "model.overlap": overlap}
    axes = grid.parse_axes(
        [*(f"{key}={text}" for key, text in shorthand_axes.items() if text is not None), *(vary or ())]
    )
    if not axes and not hindsight:
        raise UserError("Say what to vary: --presets, --nodes, --overlap or --vary KEY=A,B.")
    if grid.PRESET_KEY in axes:
        configuration = replace(configuration, preset=None)
    cells = grid.build_cells(axes, configuration.load_settings)
    check_output_path(output / table.RESULTS_FILE_NAME, *source.input_paths)
    plot_writer = PlotWriter(plots) if plots else None
    grid_sweep = table.Sweep(cells, output, seeds, baseline or (), choose_on, hindsight, jobs, measure)
    log = source.load_log()
    with terminal.show_progress("Runs") as update_progress:
        rows = grid_sweep.run(log, lambda done, total: update_progress(done=done, total=total))
    if plot_writer:
        table.plot_results(rows, plot_writer)
    if as_json:
        terminal.print_json({"choose_on": choose_on, "measure": measure, "rows": rows})
    else:
        _print_results(rows, choose_on, measure)
    terminal.print_message(f"Wrote {output / table.RESULTS_FILE_NAME}.")


def _print_results(rows: list[dict[str, Any]], choose_on: float, measure: str) -> None:
    from ripieno.research.sweeps.measures import RECALL, VISIT_RECALL, get_measure_title
    from ripieno.research.sweeps.table import format_row_name

    other_measures = [name for name in (RECALL, VISIT_RECALL) if name != measure]

    def format_row(row: dict[str, Any]) -> list[str]:
        selection_cells = [f"{row['early_' + measure]:.4f}"] if choose_on else []
        comparison_cells = ["baseline", ""]
        if row["baseline"] is not None:
            p_value = (
                f"{row['p_holm']:.3f}"
                if row["p_holm"] >= MIN_DISPLAYED_P_VALUE
                else f"<{MIN_DISPLAYED_P_VALUE}"
            )
            comparison_cells = [
                f"{row['difference']:+.4f} ±{row['difference_high'] - row['difference']:.4f}",
                p_value,
            ]
        other_cells = ["none" if row[name] is None else f"{row[name]:.4f}" for name in other_measures]
        return [
            format_row_name(row),
            *selection_cells,
            f"{row[measure]:.4f} ±{row['high'] - row[measure]:.4f}",
            *comparison_cells,
            *other_cells,
        ]

    log_range = f"the last {1 - choose_on:.0%} of the log" if choose_on else "the whole log"
    print_table(
        f"{get_measure_title(measure)}, on {log_range}",
        [
            "Model",
            *(["Early"] if choose_on else []),
            _format_heading(measure),
            "Difference",
            "p",
            *map(_format_heading, other_measures),
        ],
        map(format_row, rows),
        text_column_count=1,
    )
    terminal.stdout_console.print(
        f"Seeds: {rows[0]['seeds']}. Intervals are 95%, by user; p is paired, with Holm's correction."
    )
    for row in rows:
        if row["chosen"]:
            options = (
                f"--preset {value}" if key == "preset" else f"--set {shlex.quote(f'{key}={value}')}"
                for key, value in row["settings"].items()
            )
            best_line = f"Best on the first {choose_on:.0%}: {' '.join(options) or format_row_name(row)}"
            terminal.stdout_console.print(
                terminal.escape_unprintable(best_line), style="bold", soft_wrap=True
            )


def _format_heading(measure: str) -> str:
    return measure.replace("_", " ").capitalize() if "recall" in measure else measure.upper()
