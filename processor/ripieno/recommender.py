"""The Python API: the entire pipeline in the calling process, with no broker."""

import time
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np

from ripieno.errors import UserError
from ripieno.pipeline import persistence
from ripieno.pipeline.blocks.codec import MAX_ENTRIES
from ripieno.pipeline.blocks.entries import Entry
from ripieno.pipeline.input import fields, messages
from ripieno.pipeline.input.report import InputReport
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.serving.export import export_lists
from ripieno.pipeline.serving.parameters import Parameter, get_parameters
from ripieno.pipeline.serving.request import Request
from ripieno.pipeline.serving.responses import RecommendationResponse
from ripieno.pipeline.stages.stage import StageMode
from ripieno.pipeline.warmup import compile_kernels
from ripieno.settings import loading
from ripieno_common.errors import SourceError
from ripieno_common.protocol.user_kinds import USER_KINDS_BY_NAME
from ripieno_producers.logs import LogOptions, Source, events_of, format_source_name, read_log

Id = str | int
"""A user, item or event id. `42`, `42.0` and `"42"` are the same id, and are returned as a string."""
Time = float | str | datetime
"""Unix seconds or milliseconds, an ISO 8601 string or a `datetime`. UTC unless it has a time zone."""

_REQUEST_PARAMETERS = {parameter.keyword: parameter for parameter in get_parameters(Request)}
_DEFAULT_REQUEST = Request()


class Recommender:
    """An online recommender that learns from each event and can rank for any user at any time.

    It is not thread-safe. Invalid input raises `UserError` and leaves the model unchanged.

    >>> recommender = Recommender()
    >>> for user, item in [("ann", "tea"), ("ann", "milk"), ("bob", "tea")]:
    ...     recommender.learn(user, item)
    >>> recommender.recommend("bob")["items"]
    ['milk']
    """

    def __init__(
        self, preset: str | None = None, settings: Mapping[str, Any] = {}, config: str | Path | None = None
    ) -> None:
        """Create an empty model. `RIPIENO_*` environment variables are not read.

        Args:
            preset: The name of a set of model settings, such as `cluster-bagging`.
            settings: Values by dotted key, such as `{"model.nodes": 8}`. They override `config`.
            config: The path of a TOML settings file, which overrides the preset's values.
        """
        loaded_settings = loading.load_settings(
            preset, Path(config) if config else None, settings, use_environment=False
        )
        self._init_runner(Runner(loaded_settings, StageMode.READ))

    @classmethod
    def load(
        cls,
        path: str | Path,
        members: Iterable[str] | None = None,
        placements: Mapping[str, Any] | None = None,
    ) -> "Recommender":
        """Load a model, with its settings, from a file written by `save` or `ripieno backup`.

        Args:
            path: The file, from this or an earlier release.
            members: If given, replaces the saved `model.members`. Retained members keep their state.
            placements: If given, replaces the saved placements. Maps each name to its options.

        Raises:
            UserError: The file is unreadable, corrupt or in a newer format.
        """
        if placements is not None:
            placements = loading.load_settings(
                overrides={"placements": placements}, use_environment=False
            ).placements
        recommender = cls.__new__(cls)
        recommender._init_runner(
            persistence.load_runner(Path(path), None if members is None else list(members), placements)
        )
        return recommender

    def save(self, path: str | Path) -> None:
        """Write the settings and the entire state, including user ids and histories, to `path` atomically."""
        persistence.save_runner(self._flush_pending(), Path(path))

    def __getstate__(self) -> dict[str, np.ndarray]:
        return persistence.snapshot_runner(self._flush_pending())

    def __setstate__(self, arrays: dict[str, np.ndarray]) -> None:
        self._init_runner(persistence.restore_runner(arrays))

    def learn(
        self,
        user: Id,
        item: Id,
        ts: Time | None = None,
        type: str | None = None,
        id: Id | None = None,
        value: float | None = None,
        *,
        user_kind: str | None = None,
    ) -> None:
        """Learn from one interaction. The parameters are the fields of the events topic.

        Args:
            user: The user's id.
            item: The item's id.
            ts: The event time. Defaults to now.
            type: The event type, such as `purchase`, which selects the weight in `events.weights`.
            id: An event id. An event with the id and content of a recent one, at any `ts`, is dropped.
            value: The event's value, such as revenue, for attribution to the lists passed to `shown`.
            user_kind: `account`, `imported` or `visitor`, which decides whether `alias` may merge `user`.
        """
        event = {
            "user": user,
            "item": item,
            "ts": _get_current_time_ms() if ts is None else ts,
            "type": type,
            "id": id,
        }
        if user_kind is not None:
            if user_kind not in USER_KINDS_BY_NAME:
                raise UserError(
                    f"user_kind must be one of {', '.join(USER_KINDS_BY_NAME)}, got {user_kind!r}"
                )
            event["user_kind"] = user_kind
        self._enqueue_message(
            messages.decode_event, None, event if value is None else event | {"value": value}
        )

    def shown(
        self,
        user: Id,
        items: Iterable[Id],
        ts: Time | None = None,
        placement: str | None = None,
        variant: str | None = None,
    ) -> None:
        """Record an impression, so that later events on its items are attributed to it.

        Args:
            user: The id of the user who saw the list.
            items: The list's item ids, in order. It may come from any recommender.
            ts: The time of the impression. Defaults to now.
            placement: The placement under which the summary reports the list.
            variant: The placement's A/B test variant.
        """
        event = {"user": user, "type": "shown", "items": _normalize_ids(items), "ts": ts}
        self._enqueue_message(
            messages.decode_event, None, event | {"placement": placement, "variant": variant}
        )

    def learn_frame(self, frame: Any, **options: Any) -> InputReport:
        """Learn from the rows of a Polars or pandas `frame`, in time order.

        `options` are the fields of `LogOptions`, such as `user_col` and `min_rating`. Return a report of the
        columns used and of the skipped rows by reason.
        """
        return self._learn_log(events_of, frame, "the frame", options)

    def learn_file(self, source: Source, **options: Any) -> InputReport:
        """Learn from the events in `source`, a file, a directory or a list of files, in time order.

        `options` and the returned report are as for `learn_frame`.
        """
        return self._learn_log(read_log, source, format_source_name(source), options)

    def set_item(
        self,
        item: Id,
        title: str | None = None,
        categories: Iterable[str] = (),
        available: bool = True,
        expires: Time | None = None,
        *,
        parent: Id | None = None,
        attributes: Mapping[str, Any] | None = None,
        embedding: Iterable[float] | None = None,
    ) -> None:
        """Create or replace an item's catalogue entry. An omitted field is reset to its default.

        Args:
            item: The item's id.
            title: The title, used for text similarity and display.
            categories: One category name or several.
            available: False withdraws the item from all lists, even if another argument is invalid.
            expires: The time from which the item is no longer listed.
            parent: The id of the product of which the item is a variant. By default, a list contains
                one item per parent.
            attributes: Strings, numbers or booleans by name, for `where` conditions and placements.
            embedding: A content vector, used by the `embeddings` member.
        """
        key = _normalize_id(item).encode()
        try:
            value = {
                "title": title,
                "categories": _normalize_ids(categories),
                "available": available,
                "expires": expires,
                "parent": parent,
                "attributes": attributes,
                "embedding": list(embedding) if isinstance(embedding, Iterable) else embedding,
            }
            self._enqueue_message(messages.decode_item, key, value)
        except UserError:
            if _round_trip_json(available) != 0:
                raise
            self._enqueue_message(messages.decode_item, key, {"available": False})

    def set_user(self, user: Id, attributes: Mapping[str, Any]) -> None:
        """Replace the `attributes` of `user`: strings, numbers or booleans by name."""
        self._enqueue_message(messages.decode_user, _normalize_id(user).encode(), dict(attributes))

    def forget(self, user: Id, ts: Time | None = None) -> None:
        """Erase `user` and their aliases, and from now on skip their events before `ts` (default: now)."""
        self._enqueue_message(messages.decode_event, None, {"user": user, "type": "forget", "ts": ts})

    def alias(self, user: Id, previous: Id) -> None:
        """Merge the history of the anonymous id `previous` into `user`, as at a login.

        It is skipped if `previous` is an account, or is known only from imported history.
        """
        self._enqueue_message(
            messages.decode_event, None, {"user": user, "type": "alias", "previous": previous}
        )

    def recommend(self, user: Id, n: int | None = None, **options: Any) -> RecommendationResponse:
        """Return recommendations for a user, as a dictionary with `items` and `scores`, best first.

        Args:
            user: The user's id. An unknown user gets trending items.
            n: The list length, 1 to 100. Defaults to the placement's, or to `rules.list_length`.
            **options: Fields of `Request`, listed below. An unknown keyword raises `TypeError`.

        Keyword Args:
            categories: List only items in at least one of these categories.
            exclude: Item ids to exclude.
            where: Conditions on attributes or categories, such as `price<50`.
            candidates: Rank only these item ids. Unknown ids come last.
            repeats: Whether to list items that the user has seen: True, False or `"only"`.
            placement: The name of a configured placement, which the other options restrict further.
            variant: A variant of the placement to use instead of the user's assigned one.
            explain: Whether to add `explanations`: the members and history items behind each item.
        """
        return self._flush_pending().ranker.service.recommend(
            _normalize_id(user), _build_request(n=n, **options)
        )

    def for_history(
        self, items: Iterable[Id], n: int | None = None, **options: Any
    ) -> RecommendationResponse:
        """Return recommendations for an anonymous visit to the ids `items`, oldest first.

        `n` and `options` are as for `recommend`. The option `user` also personalizes the list for that id.
        """
        return self._flush_pending().ranker.service.recommend_for_history(
            _normalize_ids(items), _build_request(n=n, **options)
        )

    def for_cart(self, items: Iterable[Id], n: int | None = None, **options: Any) -> RecommendationResponse:
        """Return items that complement the ids `items` in a cart, given in any order.

        `n` and `options` are as for `recommend`. The option `user` also personalizes the list for that id.
        """
        return self._flush_pending().ranker.service.recommend_for_cart(
            _normalize_ids(items), _build_request(n=n, **options)
        )

    def similar(self, item: Id, n: int | None = None, **options: Any) -> RecommendationResponse | None:
        """Return items related to the id `item`, or None if it is unknown.

        `n` and `options` are as for `recommend`. The option `user` also personalizes the list for that id.
        """
        return self._flush_pending().ranker.service.find_similar(
            _normalize_id(item), _build_request(n=n, **options)
        )

    def history(self, user: Id) -> list[str]:
        """Return the ids of the latest 20 items of `user`, newest first."""
        return self._flush_pending().ranker.service.get_history(_normalize_id(user))

    def export(self, path: str | Path, placement: str | None = None, n: int | None = None) -> int:
        """Write a current list for every user, and return the number of users.

        Args:
            path: The output file. Its extension selects Parquet, CSV or JSON Lines.
            placement: The name of the placement to apply.
            n: The list length, 1 to 100. Defaults to the placement's, or to `rules.list_length`.
        """
        request = _build_request(placement=placement, n=n)
        return export_lists(self._flush_pending().ranker.service, Path(path), request.placement, request.n)

    def summary(self) -> dict[str, Any]:
        """Return the prequential metrics so far, such as recall, as `ripieno evaluate --json` prints them."""
        return self._flush_pending().get_summary()

    def _init_runner(self, runner: Runner) -> None:
        compile_kernels(runner.settings)
        self._runner = runner
        self._pending_entries: list[Entry] = []

    def _flush_pending(self) -> Runner:
        """Process the buffered entries and return the runner. Batching is faster, with the same results."""
        if self._pending_entries:
            entries, self._pending_entries = self._pending_entries, []
            self._runner.feed_entries(entries)
        return self._runner

    def _enqueue_message(self, decode: messages.Decoder, key: bytes | None, value: dict[str, Any]) -> None:
        """Validate `key` and `value` with a topic's `decode` function, and buffer the resulting entries."""
        try:
            self._pending_entries += decode(key, _encode_json(value), _get_current_time_ms())
        except fields.InvalidMessageError as error:
            raise UserError(error.reason) from None
        if len(self._pending_entries) >= MAX_ENTRIES:
            self._flush_pending()

    def _learn_log(
        self, read_source: Any, source: Any, source_name: str, options: dict[str, Any]
    ) -> InputReport:
        try:
            log = read_source(source, LogOptions(**options))
        except SourceError as error:
            raise UserError(str(error)) from None
        report = InputReport(log, source_name, self._runner.settings.events)
        report.log_summary()
        self._flush_pending().feed_log(log)
        return report


def _get_current_time_ms() -> int:
    return time.time_ns() // 1_000_000


def _convert_to_builtin(value: Any) -> Any:
    """Convert `value`, such as a NumPy or pandas scalar, to a JSON type. A missing value becomes None."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else str(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str | int | float):
        return next(
            builtin_type(value) for builtin_type in (str, int, float) if isinstance(value, builtin_type)
        )
    raise UserError(f"expected a string, a number or a time, got {type(value).__name__}")


_encoder = msgspec.json.Encoder(enc_hook=_convert_to_builtin)


def _encode_json(values: dict[str, Any]) -> bytes:
    for name, value in values.items():
        if isinstance(value, bytes | bytearray):  # The encoder would encode it as Base64.
            raise UserError(f"{name} is bytes: decode it first")
    try:
        return _encoder.encode(values)
    except UnicodeError:
        raise UserError("a string is not valid Unicode") from None
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise UserError(f"a value cannot be encoded as JSON: {error}") from None


def _round_trip_json(value: Any) -> Any:
    """Return `value` as a consumer would decode it from a JSON message."""
    if type(value) in (str, int):
        return value
    return msgspec.json.decode(_encode_json({"an id": value}))["an id"]


def _normalize_id(value: Id) -> str:
    """Return the id `value` as a string. Raise `UserError` if it is missing or invalid."""
    try:
        return fields.parse_required_name(_round_trip_json(value), "an id")
    except fields.InvalidMessageError as error:
        raise UserError(error.reason) from None


def _normalize_ids(values: Iterable[Id]) -> list[str]:
    """Return `values` as a list of string ids. A scalar gives one id, and a missing value gives none."""
    if isinstance(values, Iterable) and not isinstance(values, str | bytes):
        return list(map(_normalize_id, values))
    return [] if _round_trip_json(values) is None else [_normalize_id(cast(Id, values))]


def _build_request(**options: Any) -> Request:
    """Validate `options`, which must include `n`, and return a `Request`. None selects the default."""
    if len(options) == 1 and options["n"] is None:
        return _DEFAULT_REQUEST
    for keyword in options:
        if keyword not in _REQUEST_PARAMETERS:
            raise TypeError(f"There is no option {keyword!r}. Use {', '.join(_REQUEST_PARAMETERS)}.")
    return Request(
        **{
            key: _convert_option(_REQUEST_PARAMETERS[key], value)
            for key, value in options.items()
            if value is not None
        }
    )


def _convert_option(parameter: Parameter, value: Any) -> Any:
    if parameter.keyword == "where":
        return parameter.convert_values(list(value) if isinstance(value, list | tuple) else [value])
    if parameter.is_repeated:
        return parameter.convert_values(_normalize_ids(value))
    scalar = _normalize_id(value) if parameter.is_text else _round_trip_json(value)
    return parameter.convert_values([scalar])[0]
