"""Options shared by several commands.

A command declares an option group as one dataclass parameter, such as `source: SourceOptions`, and
`expand_option_groups` exposes its fields to Typer.
"""

import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ripieno import terminal
from ripieno.errors import UserError

if TYPE_CHECKING:
    from ripieno.settings import Settings
    from ripieno_common.options import LogOptions
    from ripieno_producers.logs import Log

SOURCE_HELP = "Event files, a directory, - for stdin, or a dataset: synthetic, ml-100k, ml-1m."

_SECRET_KEY_PATTERN = re.compile(r"^(kafka|http)\..*(password|secret|token)$")


def _create_option_factory(title: str) -> Callable[..., Any]:
    """Return a factory for options that `--help` lists in the section `title`."""

    def create_option(metavar: str | None, help: str, *names: str, **limits: Any) -> Any:
        return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=title, **limits)

    return create_option


_create_settings_option = _create_option_factory("Settings")
_create_source_option = _create_option_factory("Reading SOURCE")

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
AppOption = Annotated[
    str | None, _create_settings_option("NAME", "The prefix of topics and groups. [default: ripieno]")
]
MembershipsOption = Annotated[
    Path | None,
    _create_settings_option(
        "FILE", "Fixed memberships from 'ripieno cluster'. Results are then labelled hindsight."
    ),
]
StateDirOption = Annotated[
    Path | None, _create_settings_option("DIR", "The directory for the workers' local state.")
]
HttpOption = Annotated[
    str | None,
    _create_settings_option(
        "HOST:PORT", "The address of the API and the dashboard. [default: 127.0.0.1:8080]"
    ),
]


@dataclass(frozen=True, kw_only=True)
class ConfigOptions:
    """Settings options for commands that need no broker."""

    preset: Annotated[
        str | None,
        _create_settings_option(
            "NAME", "The model: default, isgd, instance-bagging, user-bagging or cluster-bagging."
        ),
    ] = None
    config: Annotated[Path | None, _create_settings_option("FILE.toml", "A settings file.")] = None
    assignments: Annotated[
        list[str] | None,
        _create_settings_option("KEY=VALUE", "One setting, such as model.nodes=8. May be repeated.", "--set"),
    ] = None

    def parse_overrides(self) -> dict[str, Any]:
        """Return the overrides by dotted key. Raise `UserError` for a malformed `--set` or a secret."""
        from ripieno.settings import loading

        pairs = [assignment.partition("=") for assignment in self.assignments or ()]
        if not all(separator for _, separator, _ in pairs):
            raise UserError("--set takes KEY=VALUE, such as --set model.nodes=8.")
        overrides = {key: value for key, _, value in pairs}
        if key := next(filter(_SECRET_KEY_PATTERN.search, map(loading.normalize_key, overrides)), None):
            is_setting = key in loading.collect_fields()
            variable_name = loading.get_env_var_name(key) if is_setting else "an environment variable"
            raise UserError(
                "Command-line arguments are visible to other users of this machine. "
                f"Set {key} in {variable_name} or in the config file."
            )
        return overrides

    def load_settings(self, overrides: Mapping[str, Any] = {}) -> "Settings":
        """Load the settings, applying the command's `overrides` by dotted key. None values are ignored."""
        from ripieno.settings.loading import load_settings

        return load_settings(self.preset, self.config, self.parse_overrides() | _drop_none_values(overrides))


@dataclass(frozen=True, kw_only=True)
class DeploymentOptions(ConfigOptions):
    """Settings options for commands that connect to Kafka."""

    brokers: Annotated[
        str | None,
        _create_settings_option("HOST:PORT", "Kafka brokers, comma-separated. [default: 127.0.0.1:9092]"),
    ] = None
    app: AppOption = None

    def parse_overrides(self) -> dict[str, Any]:
        return super().parse_overrides() | _drop_none_values({"brokers": self.brokers, "app": self.app})


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Options that select an event log and control how it is parsed."""

    files: Annotated[list[str], typer.Argument(metavar="SOURCE", help=SOURCE_HELP)]
    user_col: Annotated[
        str | None,
        _create_source_option(
            "NAME",
            "The user column: a name, a 1-based index or a path. With A,B, B is used where A is empty.",
        ),
    ] = None
    item_col: Annotated[
        str | None, _create_source_option("NAME", "The item column, such as sku or 'events[].item'.")
    ] = None
    time_col: Annotated[str | None, _create_source_option("NAME", "The timestamp column.")] = None
    type_col: Annotated[str | None, _create_source_option("NAME", "The event type column.")] = None
    rating_col: Annotated[str | None, _create_source_option("NAME", "The rating column.")] = None
    id_col: Annotated[str | None, _create_source_option("NAME", "The event id column.")] = None
    quantity_col: Annotated[
        str | None,
        _create_source_option("NAME", "The quantity column. Rows with a negative quantity are dropped."),
    ] = None
    guest_id: Annotated[
        str | None, _create_source_option("ID", "The user id that all guests share, such as 0, or none.")
    ] = None
    min_rating: Annotated[float | None, _create_source_option("X", "Drop rows rated below X.")] = None
    where: Annotated[
        list[str] | None,
        _create_source_option("TEST", "Keep rows that match, such as 'quantity>0'. May be repeated."),
    ] = None
    limit: Annotated[int | None, _create_source_option("N", "Read only the N earliest events.", min=1)] = None
    items: Annotated[Path | None, _create_source_option("FILE", "Titles and categories of items.")] = None
    users: Annotated[Path | None, _create_source_option("FILE", "Attributes of users.")] = None
    time_format: Annotated[
        str | None, _create_source_option("FORMAT", "The timestamp format, such as '%d.%m.%Y %H:%M'.")
    ] = None
    day_first: Annotated[
        bool | None,
        _create_source_option(None, "Whether 03/04 is in April or in March.", "--day-first/--month-first"),
    ] = None
    timezone: Annotated[
        str | None,
        _create_source_option("ZONE", "The zone of timestamps without one, such as Europe/Lisbon."),
    ] = None
    encoding: Annotated[
        str | None, _create_source_option("NAME", "The encoding of a file that is not UTF-8.")
    ] = None
    header: Annotated[
        bool | None,
        _create_source_option(None, "Whether the first row names the columns.", "--header/--no-header"),
    ] = None
    sheet: Annotated[str | None, _create_source_option("NAME", "The sheet of a workbook.")] = None
    row_order: Annotated[
        str | None,
        _create_source_option("keep|shuffle", "The order of rows that have equal times, or none."),
    ] = None

    drop_single_pairs: Annotated[
        bool,
        _create_source_option(None, "Drop (user, item) pairs that occur only once.", "--drop-single-pairs"),
    ] = False

    def build_log_options(self) -> "LogOptions":
        """Return the options for `read_log`. Those that were not given keep their defaults."""
        from ripieno_common.options import LogOptions

        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(LogOptions)}
        return LogOptions(**_drop_none_values(values | {"where": tuple(self.where or ())}))

    @property
    def name(self) -> str:
        from ripieno_producers.logs import format_source_name

        return format_source_name(self.files)

    @property
    def input_paths(self) -> list[Path]:
        """The paths of all event, item and user files that `load_log` opens."""
        from ripieno_producers.reading.formats.source_files import resolve_source_files
        from ripieno_producers.reading.formats.tables import translate_source_errors

        with translate_source_errors(self.files):
            return [
                source_file.path
                for source_file in resolve_source_files(
                    [*self.files, *filter(None, (self.items, self.users))]
                )
            ]

    def load_log(self, settings: "Settings | None" = None) -> "Log":
        """Read the log, and print a report of its contents and of the events that `settings` would skip."""
        from ripieno.pipeline.input.report import InputReport
        from ripieno_producers.logs import read_log

        with terminal.show_spinner(f"Reading {self.name}"):
            log = read_log(self.files, self.build_log_options())
        if self.drop_single_pairs:
            log = _drop_single_pairs(log)
        terminal.print_message(InputReport(log, self.name, settings.events if settings else None).text)
        return log


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that its signature has the fields of each dataclass parameter in its place."""
    parameters = inspect.signature(command, eval_str=True).parameters
    groups = {
        name: inspect.signature(parameter.annotation).parameters
        for name, parameter in parameters.items()
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation)
    }
    flattened = [
        field
        for name in parameters
        for field in (groups[name].values() if name in groups else [parameters[name]])
    ]

    @functools.wraps(command)
    def run_command(**values: Any) -> None:
        group_values = {
            name: parameters[name].annotation(**{field: values.pop(field) for field in group})
            for name, group in groups.items()
        }
        command(**values, **group_values)
        # Typer handles a broken pipe silently, but only if the error is raised before interpreter shutdown.
        sys.stdout.flush()

    run_command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in flattened]
    )
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in flattened}
    return run_command


def _drop_single_pairs(log: "Log") -> "Log":
    import polars as pl

    repeated_events = log.events.filter(pl.len().over("user", "item") > 1)
    if repeated_events.is_empty():
        raise UserError("Every (user, item) pair occurs once, so --drop-single-pairs leaves no events.")
    dropped_counts = log.left_out | {"their pair occurs once": len(log.events) - len(repeated_events)}
    return dataclasses.replace(log, events=repeated_events, left_out=dropped_counts, unlimited=None)


def _drop_none_values(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}
