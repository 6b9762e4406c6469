"""Loads the settings. In increasing precedence: a preset, a TOML file, the environment, and overrides."""

import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from ripieno.errors import UserError
from ripieno.settings import Settings
from ripieno.settings.memberships import read_memberships
from ripieno.settings.model import PRESETS

ENV_PREFIX = "RIPIENO_"

_TYPO_SIMILARITY_CUTOFF = 0.85
"""Minimum `difflib` similarity at which an unknown environment variable is rejected as a misspelling."""
# Kubernetes injects these variables into every pod for a service with a name such as ripieno-kafka.
_SERVICE_LINK_PATTERN = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT.*|PORT|PORT_\d+_.*)")

FlatSettings = dict[str, Any]
"""Setting values by dotted key."""


def load_settings(
    preset: str | None = None,
    config: Path | None = None,
    overrides: Mapping[str, Any] = {},
    use_environment: bool = True,
) -> Settings:
    """Merge and validate the settings. Raise `UserError` for an unknown key or an invalid value.

    Args:
        preset: A key of `PRESETS`. Overrides the `preset` setting of every source.
        config: A TOML file. Defaults to `RIPIENO_CONFIG`, if `use_environment`.
        overrides: Values by dotted key. Strings are parsed as the setting's type, as on a command line.
        use_environment: Whether to read the `RIPIENO_*` environment variables.
    """
    if use_environment and config is None and os.environ.get(ENV_PREFIX + "CONFIG"):
        config = Path(os.environ[ENV_PREFIX + "CONFIG"])
    explicit_values: FlatSettings = {}
    origins: dict[str, str] = {}
    for origin, pairs in (
        (f" in {config}", _read_config(config) if config else {}),
        (f" in a {ENV_PREFIX}* variable", _read_environment() if use_environment else {}),
        ("", {**overrides, **({"preset": preset} if preset else {})}),
    ):
        for key, value in pairs.items():
            origins[_assign_value(explicit_values, key, value, origin)] = origin

    preset_name = explicit_values.get("preset", "default")
    if not isinstance(preset_name, str) or preset_name not in PRESETS:
        raise UserError(f"There is no preset {preset_name!r}. Choose from {', '.join(PRESETS)}.")
    values = dict(_flatten_table({"model": PRESETS[preset_name]})) | explicit_values
    settings = _validate_settings(values, origins)
    if settings.model.memberships and "model.nodes" not in explicit_values:
        row = next(iter(read_memberships(settings.model.memberships).values()))
        return _validate_settings(values | {"model.nodes": len(row)}, origins)
    return settings


def collect_fields(section: type[BaseModel] = Settings, prefix: str = "") -> dict[str, FieldInfo]:
    """Return the leaf fields of `section` by dotted key, with `prefix` prepended to each key."""
    fields_by_key: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            fields_by_key |= collect_fields(field.annotation, f"{prefix}{name}.")
        else:
            fields_by_key[prefix + name] = field
    return fields_by_key


def get_env_var_name(key: str) -> str:
    """Return the environment variable for the dotted `key`, such as `RIPIENO_MODEL_NODES`."""
    return ENV_PREFIX + key.upper().replace(".", "_")


def get_allowed_types(annotation: Any) -> set[Any]:
    """Return the types that `annotation` allows, without their type parameters."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return get_allowed_types(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return set().union(*map(get_allowed_types, get_args(annotation)))
    return {origin or annotation}


def normalize_key(key: str) -> str:
    """Return `key` stripped, in lower case, and with `-` replaced by `_`."""
    return key.strip().lower().replace("-", "_")


_FIELDS = collect_fields()
_TABLE_KEYS = [key for key, field in _FIELDS.items() if dict in get_allowed_types(field.annotation)]
_SECTIONS = {key.rpartition(".")[0] for key in _FIELDS} - {""}


def _read_config(path: Path) -> FlatSettings:
    try:
        return dict(_flatten_table(tomllib.loads(path.read_text(encoding="utf-8-sig"))))
    except OSError as error:
        raise UserError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid TOML: {error}. Strings require straight quotes, as in app = 'shop'."
        ) from None


def _read_environment() -> FlatSettings:
    """Return the settings in non-empty `RIPIENO_*` variables. Raise `UserError` for a misspelt name."""
    keys = {get_env_var_name(key): key for key in _FIELDS}
    values = {}
    for name, value in sorted(os.environ.items()):
        if not name.startswith(ENV_PREFIX) or not value:
            continue
        normalized_name = name.upper().replace("__", "_")
        table = next(
            (key for key in _TABLE_KEYS if normalized_name.startswith(get_env_var_name(key) + "_")), None
        )
        if normalized_name in keys:
            values[keys[normalized_name]] = value
        elif table:
            raise UserError(f"{name}: set the entire table as JSON in {get_env_var_name(table)}.")
        elif not _SERVICE_LINK_PATTERN.fullmatch(name):
            # Other programs may use the prefix too, so reject only likely misspellings.
            suffix = normalized_name.removeprefix(ENV_PREFIX)
            known_suffixes = [key.removeprefix(ENV_PREFIX) for key in keys]
            has_known_section = suffix.partition("_")[0].lower() in _SECTIONS
            cutoff = 0 if has_known_section else _TYPO_SIMILARITY_CUTOFF
            matches = get_close_matches(suffix, known_suffixes, 1, cutoff)
            if suffix.lower() in _SECTIONS:
                matches = [known for known in known_suffixes if known.startswith(suffix + "_")]
            if matches:
                raise UserError(f"There is no setting {name}. Did you mean {ENV_PREFIX}{matches[0]}?")
    return values


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted keys and values of `table`. An empty table is a value, unless it is a section."""
    for name, value in table.items():
        if isinstance(value, Mapping) and (value or normalize_key(prefix + name) in _SECTIONS):
            yield from _flatten_table(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _assign_value(values: FlatSettings, raw_key: str, value: Any, origin: str) -> str:
    """Set the setting or table entry `raw_key` in `values`, and return the setting's normalized key.

    `origin` describes the source, for the error about an unknown key.
    """
    raw_key, key = raw_key.strip(), normalize_key(raw_key)
    if key in _FIELDS:
        values[key] = _parse_value(key, value) if isinstance(value, str) else value
        return key
    for table in _TABLE_KEYS:
        if key.startswith(table + "."):
            # Entry names are user-defined, so their case and dots are preserved.
            entries = values.get(table)
            values[table] = {
                **(entries if isinstance(entries, dict) else {}),
                raw_key[len(table) + 1 :]: value,
            }
            return table
    raise UserError(f"There is no setting {raw_key!r}{origin}.{_suggest_key(key, _FIELDS)}")


def _parse_value(key: str, text: str) -> Any:
    """Parse `text` as None, a list or a table, if the setting `key` allows it. Pydantic parses scalars."""
    allowed_types = get_allowed_types(_FIELDS[key].annotation)
    if NoneType in allowed_types and text.strip().lower() in ("", "none", "null"):
        return None
    if allowed_types.isdisjoint((dict, list, tuple, set, frozenset)):
        return text
    if dict not in allowed_types and not text.lstrip().startswith("["):
        return [word.strip() for word in text.split(",") if word.strip()]
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        try:
            value = _parse_toml_value(text)
            return dict(_flatten_table(value)) if isinstance(value, dict) else value
        except (ValueError, RecursionError):
            raise UserError(f"{key} must be written as JSON or as a TOML value.") from None


def _parse_toml_value(text: str) -> Any:
    return tomllib.loads(f"value = {text}")["value"]


def _suggest_key(key: str, keys: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest of `keys` to `key`, or "" if none is close."""
    keys = list(keys)
    same_name_keys = [
        known_key for known_key in keys if known_key.rpartition(".")[2] == key.rpartition(".")[2]
    ]
    child_keys = [known_key for known_key in keys if known_key.startswith(key + ".")]
    matches = same_name_keys or child_keys or get_close_matches(key, keys, 1)
    return f" Did you mean {matches[0]}?" if matches else ""


def _validate_settings(values: FlatSettings, origins: Mapping[str, str]) -> Settings:
    """Build `Settings` from `values`. `origins` describes each key's source, for error messages."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        subtree = tree
        for section in sections:
            subtree = subtree.setdefault(section, {})
        subtree[name] = value
    try:
        return Settings.model_validate(tree)
    except ValidationError as validation_error:
        # A misspelt key can also cause a missing-field error. Report the unknown key first.
        first_error = min(validation_error.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise UserError(_format_validation_error(first_error, origins)) from None


def _format_validation_error(error: ErrorDetails, origins: Mapping[str, str]) -> str:
    """Return a message with the key, its source and the cause, but not the value, which may be a secret."""
    key = ".".join(map(str, error["loc"]))
    setting = next((known_key for known_key in _FIELDS if f"{key}.".startswith(known_key + ".")), "")
    location = key + origins.get(setting, "")
    if error["type"] == "extra_forbidden":
        entry_classes = (cls for cls in get_args(_FIELDS[setting].annotation) if hasattr(cls, "model_fields"))
        names = (name for cls in entry_classes for name in cls.model_fields)
        return f"There is no setting {location}.{_suggest_key(str(error['loc'][-1]), names)}"
    message = error["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{location}: {message}." if location else f"{message}."
