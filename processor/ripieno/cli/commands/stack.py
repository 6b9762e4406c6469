"""The `stack` command: rating prediction with multi-level stacking."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ripieno import terminal
from ripieno.cli.display.results import PlotsOption, SeedOption, create_fraction_option, print_table
from ripieno.cli.options import JsonOption, SourceOptions
from ripieno.errors import UserError
from ripieno.research.extras import translate_import_errors
from ripieno.research.ratings.config import MAX_LEVELS, MEMBERS, STACKERS, StackConfig

if TYPE_CHECKING:
    import polars as pl

    from ripieno.research.plots import PlotWriter
    from ripieno_producers.logs import Log

AS_PUBLISHED_WARNING = (
    "As published: stackers are trained and chosen on slices of the test set, and each level is scored on "
    "other ratings. Compare levels by the last column."
)


def stack(
    source: SourceOptions,
    test: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Test on these ratings, and train on all of SOURCE.")
    ] = None,
    test_share: Annotated[
        float,
        create_fraction_option("Without --test: the fraction of SOURCE to test on.", max_value=0.9),
    ] = 0.2,
    members: Annotated[
        str, typer.Option(metavar="A,B", help=f"Any of {', '.join(MEMBERS)}.", show_default="all with data")
    ] = "",
    stackers: Annotated[
        str, typer.Option(metavar="A,B", help=f"Any of {', '.join(STACKERS)}.", show_default="all")
    ] = "",
    levels: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=MAX_LEVELS, help="A fixed number of levels.")
    ] = None,
    threshold: Annotated[
        float,
        create_fraction_option("Add levels until every correlation is above this."),
    ] = StackConfig.threshold,
    folds: Annotated[
        int, typer.Option(metavar="N", min=2, max=50, help="Cross-validation folds for the members.")
    ] = StackConfig.folds,
    timestamps: Annotated[bool, typer.Option(help="Use rating timestamps, if present.")] = True,
    plain: Annotated[
        bool, typer.Option("--plain", help="Textbook members, with no item biases and no shrinkage.")
    ] = False,
    as_published: Annotated[
        bool, typer.Option("--as-published", help="Follow the paper, whose stackers learn from the test set.")
    ] = False,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the fitted stack.")] = None,
    load: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Print a saved stack's predictions for the pairs in SOURCE."),
    ] = None,
    plots: PlotsOption = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Predict ratings with levels of stacked models."""
    with translate_import_errors("`ripieno stack`"):
        from ripieno.research.outputs import check_output_path
        from ripieno.research.plots import PlotWriter
        from ripieno.research.ratings import published, report, storage, training

    stack_config = StackConfig(
        _parse_names(members),
        _parse_names(stackers) or STACKERS,
        levels,
        threshold,
        folds,
        timestamps,
        plain,
        seed,
    )
    source = replace(source, row_order=source.row_order or "keep")  # Batch fitting cannot learn a row order.
    if load:
        if test or save or plots or as_published or stack_config != StackConfig():
            raise UserError("--load only predicts the pairs in SOURCE. Omit the fitting and testing options.")
        return _print_predictions(load, source, as_json)
    if as_published and (save or members or stackers or levels):
        raise UserError("--as-published fixes the members, stackers and levels, and has no stack to save.")
    if save:
        check_output_path(save, test, *source.input_paths)
    plot_writer = PlotWriter(plots) if plots else None

    log = source.load_log()
    train_ratings = _extract_ratings(log, source.name)
    if test:
        test_log = replace(source, files=[str(test)], limit=None, items=None, users=None).load_log()
        test_ratings = _extract_ratings(test_log, str(test))
        stack_config = replace(stack_config, timestamps=timestamps and test_log.timed)
        if overlap_count := len(test_ratings.join(train_ratings, on=report.PAIR_COLUMNS, how="semi")):
            terminal.print_message(
                f"{overlap_count:,} of the test set's pairs are also in the training set.", "yellow"
            )
    else:
        train_ratings, test_ratings = report.split_train_test(train_ratings, test_share, seed)
    with terminal.show_progress("Fitting models") as update_progress:
        if as_published:
            training_data = training.prepare_training_data(
                train_ratings, log.items, log.users, published.make_published_config(stack_config)
            )
            result = published.run_published_protocol(training_data, test_ratings)
        else:
            fitted_stack, result = report.run_out_of_fold_protocol(
                training.prepare_training_data(train_ratings, log.items, log.users, stack_config),
                test_ratings,
                update_progress,
            )
            if save:
                storage.save_stack(fitted_stack, save)
    if plot_writer:
        _plot_result(result, plot_writer)
    return terminal.print_json(result) if as_json else _print_result(result)


def _parse_names(text: str) -> tuple[str, ...]:
    """Split `text` at commas and spaces into distinct lower-case names, in order."""
    return tuple(dict.fromkeys(text.lower().replace(",", " ").split()))


def _extract_ratings(log: "Log", name: str) -> "pl.DataFrame":
    from ripieno.research.ratings.report import extract_ratings

    ratings, dropped_counts = extract_ratings(log, name)
    for reason, row_count in dropped_counts.items():
        terminal.print_message(f"Left out {row_count:,} of its rows: {reason}.")
    return ratings


def _print_predictions(model_path: Path, source: SourceOptions, as_json: bool) -> None:
    from ripieno.research.outputs import format_csv
    from ripieno.research.ratings import report, storage

    fitted_stack, pairs = storage.load_stack(model_path), report.extract_pairs(source.load_log())
    rows = pairs.select(report.PAIR_COLUMNS).with_columns(prediction=fitted_stack.predict(pairs).round(4))
    if as_json:
        for row in rows.iter_rows(named=True):
            terminal.print_json(row)
    elif terminal.stdout_console.is_terminal:
        print(*map(terminal.escape_unprintable, format_csv(rows).rstrip("\n").split("\n")), sep="\n")
    else:
        print(format_csv(rows), end="")


def _plot_result(result: dict[str, Any], plot_writer: "PlotWriter") -> None:
    for depth, level in enumerate(result["levels"]):
        plot_writer.plot_correlations(
            f"correlations-{depth}", f"Correlations: {_format_level_title(depth)}", **level["correlations"]
        )
    if result["silhouettes"]:
        plot_writer.plot_silhouettes(result["silhouettes"])


def _format_level_title(depth: int) -> str:
    return f"Level {depth}" if depth else "Members"


def _print_result(result: dict[str, Any]) -> None:
    is_as_published = result["protocol"] == "as-published"
    extra_metric, extra_heading = (
        ("last_slice_rmse", "Last slice") if is_as_published else ("out_of_fold_rmse", "Out of fold")
    )
    for depth, level in enumerate(result["levels"]):
        min_correlation = min(map(min, level["correlations"]["matrix"]))
        print_table(
            f"{_format_level_title(depth)}: {level['scored']:,} ratings, "
            f"least correlation {min_correlation:.3f}",
            ["Model", "Inputs", "MAE", "MSE", "RMSE", extra_heading],
            [
                [f"{model['name']} {model['kind']}" if depth else model["name"], " ".join(model["inputs"])]
                + [f"{model[metric]:.4f}" for metric in ("mae", "mse", "rmse", extra_metric)]
                for model in level["models"]
            ],
            text_column_count=2,
        )
    if result["groups"]:
        terminal.stdout_console.print(f"PAM's silhouette is highest with {result['groups']} groups.")
    if is_as_published:
        terminal.stdout_console.print(AS_PUBLISHED_WARNING, style="yellow")
    terminal.stdout_console.print(
        f"RMSE {result['rmse']:.4f} {'on the test set' if result['test'] else 'out of fold'} "
        f"(stacker {result['final']}, {'with' if result['timestamps'] else 'without'} timestamps)",
        style="bold",
    )
