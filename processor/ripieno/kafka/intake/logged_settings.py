"""The mutable settings that intake applies. The log stores them for an intake that is not given them."""

import logging
from operator import attrgetter
from typing import Any

import msgspec
from pydantic import ValidationError

from ripieno.errors import UserError
from ripieno.kafka.intake.log import IntakeState, get_logged_members
from ripieno.pipeline import formats
from ripieno.settings import Settings

LOGGED_KEYS = (
    "rules",
    "events",
    "placements",
    "inputs",
    "kafka.follows",
    "kafka.registry_url",
    "model.members",
)
MAX_ENCODED_BYTES = 500_000
"""Limit on the MessagePack size of the logged settings, which every block of the log includes."""

logger = logging.getLogger("ripieno")


def get_explicit_settings(settings: Settings) -> dict[str, Any]:
    """Return the `LOGGED_KEYS` that the user or a preset set in `settings`, with their JSON values.

    A section counts as one setting. Raise `UserError` if the result exceeds `MAX_ENCODED_BYTES`.
    """
    dumped = settings.model_dump(mode="json", exclude_unset=True, exclude={"http"})
    explicit = {}
    for key in LOGGED_KEYS:
        section, _, name = key.rpartition(".")
        if name in (section_values := dumped.get(section, {}) if section else dumped):
            explicit[key] = section_values[name]
    if len(msgspec.msgpack.encode(explicit)) > MAX_ENCODED_BYTES:
        raise UserError(
            f"The settings {', '.join(explicit)} exceed {MAX_ENCODED_BYTES:,} bytes in total. Shorten them."
        )
    return explicit


def merge_settings(settings: Settings, state: IntakeState) -> tuple[Settings, dict[str, Any]]:
    """Return the effective settings, and the values to store in the log from now on.

    For each of `LOGGED_KEYS`, an explicit value in `settings` replaces the one logged in `state`.
    """
    explicit, logged = get_explicit_settings(settings), state.settings
    if logged is None:
        logged = formats.infer_logged_settings(
            app=settings.app,
            followed_app=settings.kafka.follows,
            has_inputs_setting="inputs" in explicit,
            consumed_topics=state.input_offsets,
            rules=state.rules,
            members=get_logged_members(state),
        )
    if state.members is not None:  # `logged` has the members only if they were ever given explicitly.
        model = settings.model.with_stored_defaults({"members": state.members})
        settings = settings.model_copy(update={"model": model})
    if inherited_keys := [key for key in logged if key not in explicit]:
        logger.info("intake uses the log's values for the unset %s.", ", ".join(inherited_keys))
        settings = apply_overrides(settings, {key: logged[key] for key in inherited_keys})
    previous_settings = apply_overrides(settings, logged)
    if changed_keys := [
        key for key in logged if attrgetter(key)(previous_settings) != attrgetter(key)(settings)
    ]:
        logger.warning("intake replaces the log's %s with the configured values.", ", ".join(changed_keys))
    return settings, logged | explicit


def get_logged_settings(settings: Settings, state: IntakeState) -> dict[str, Any]:
    """Return the settings stored in `state`, or if it has none, those that intake would log next."""
    return merge_settings(settings, state)[1] if state.settings is None else state.settings


def apply_overrides(settings: Settings, values: dict[str, Any]) -> Settings:
    """Return `settings` with the logged `values`, by dotted key. Raise `UserError` if that is invalid."""
    fields = dict(settings)
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        fields[section or name] = dict(fields[section]) | {name: value} if section else value
    try:
        return Settings.model_validate(fields)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise UserError(f"The settings conflict with the log's {' and '.join(values)}. {cause}.") from None
