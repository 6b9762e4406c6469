"""The conformance checks.

Each takes `settings` whose `events` section is `MIXED_EVENT_SETTINGS`, and raises `AssertionError` on
failure.
"""

import json
import random
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from msgspec.structs import replace

from ripieno.checks.logs import START_MS, generate_clustered_log, generate_mixed_log
from ripieno.checks.pipeline import InMemoryPipeline
from ripieno.compute.state import Arrays, PerUserArray, State, get_index_domain, is_finite
from ripieno.models.tables.interactions import InteractionTable
from ripieno.pipeline.blocks.entries import (
    AliasUser,
    Entry,
    ForgetUser,
    Impression,
    InputEvent,
    ItemUpdate,
    UserUpdate,
)
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.serving.request import Request
from ripieno.pipeline.stages.ranker import Ranker
from ripieno.settings import Settings
from ripieno.settings.rules import EventSettings
from ripieno_common.protocol.limits import MAX_NUMERIC_VALUE, MAX_TIME_MS

MIXED_LOG = generate_mixed_log()

_SPLIT_INDICES = (*range(150, 200), *range(200, len(MIXED_LOG), 37))
"""Default block boundaries: a run of single-entry blocks, then blocks of 37 entries."""
_NAN_ALLOWED_SUFFIXES = (".attributes", ".medoids")
"""Keys of the arrays in which NaN marks a missing attribute."""


def run_reference(settings: Settings) -> InMemoryPipeline:
    """Return a pipeline that has processed `MIXED_LOG` as one block. It is cached, so do not modify it."""
    return _run_reference_cached(settings.model_dump_json())


def check_block_split_invariance(
    settings: Settings, split_indices: Iterable[int] = _SPLIT_INDICES, should_yield: bool = True
) -> None:
    """Check that results do not change when the log is split into blocks at `split_indices`.

    With `should_yield`, stages also pause within blocks, as they do to serve requests.
    """
    pipeline = InMemoryPipeline(settings).feed_entries(
        MIXED_LOG, split_indices, (lambda: None) if should_yield else None
    )
    is_equal = pipeline.get_results() == run_reference(settings).get_results()
    _assert_true(is_equal, "Results depend on the block boundaries of the log, or are nondeterministic.")


def check_restart_invariance(settings: Settings) -> None:
    """Check that restoring from snapshots at several log positions changes no result or response."""
    pipeline, start = InMemoryPipeline(settings).restart(), 0
    restart_indices = sorted(random.Random(repr(settings.model)).sample(range(len(MIXED_LOG)), 4))
    for end in [*restart_indices, len(MIXED_LOG)]:
        pipeline.feed_entries(MIXED_LOG[start:end]).restart()
        start = end
    reference = run_reference(settings)
    is_equal = pipeline.get_results() == reference.get_results()
    is_equal = is_equal and _run_sample_requests(pipeline.ranker) == _run_sample_requests(reference.ranker)
    _assert_true(
        is_equal,
        "A restart changes the results. Keep all state in numbers and arrays without a leading underscore.",
    )


def check_no_lookahead(settings: Settings) -> None:
    """Check that lists depend on the preceding event, and on no later one."""
    index, event = next(
        (index, entry)
        for index, entry in enumerate(MIXED_LOG[600:], 600)
        if isinstance(entry, InputEvent) and entry.type == "buy"
    )
    truncated, reference = InMemoryPipeline(settings, MIXED_LOG[:index]), run_reference(settings)
    seq = truncated.get_summary()["events"]
    modified = InMemoryPipeline(
        settings, [*MIXED_LOG[:index], replace(event, item="i1"), *generate_mixed_log(200, seed=1)]
    )
    is_equal = (
        truncated.get_published_lists()
        == modified.get_published_lists()[:seq]
        == reference.get_published_lists()[:seq]
    )
    is_equal &= all(
        modified.predictions_by_seq[earlier_seq] == reference.predictions_by_seq[earlier_seq]
        for earlier_seq in range(seq + 1)
    )
    _assert_true(
        is_equal, f"Look-ahead: a list ranked before event {seq} depends on that event or a later one."
    )
    _assert_true(
        modified.get_published_lists()[seq] != reference.get_published_lists()[seq],
        f"The list published after event {seq} does not depend on that event's item.",
    )


def check_reads_are_side_effect_free(settings: Settings) -> None:
    """Check that requests are repeatable, write to no saved field, and do not affect training."""
    pipeline = InMemoryPipeline(settings)

    def run_requests() -> None:
        _run_sample_requests(pipeline.ranker)

    pipeline.feed_entries(MIXED_LOG, [500], yield_callback=run_requests)
    _assert_true(
        pipeline.get_results() == run_reference(settings).get_results(),
        "Requests change the training results. Write only to fields with a leading underscore when serving.",
    )
    pipeline.feed_entries([UserUpdate("u300", {"age": 3.0})])
    initial_snapshot = {key: array.tobytes() for key, array in pipeline.ranker.snapshot().items()}
    # Temporary writes are errors too, since requests are served while a snapshot is being copied.
    for _, array in _iter_arrays(pipeline.ranker.model.stack):
        array.flags.writeable = False
    _assert_true(
        _run_sample_requests(pipeline.ranker) == _run_sample_requests(pipeline.ranker),
        "Identical requests return different responses.",
    )
    for key, array in pipeline.ranker.snapshot().items():
        _assert_true(array.tobytes() == initial_snapshot[key], f"A request modifies the saved field {key}.")


def check_ranker_count_invariance(settings: Settings) -> None:
    """Check that two ranker instances produce the same results and responses as one."""
    sharded = InMemoryPipeline(settings.model_copy(update={"rankers": 2}), MIXED_LOG)
    reference = run_reference(settings)
    is_equal = sharded.get_published_lists() == reference.get_published_lists()
    is_equal &= sharded.predictions_by_seq == reference.predictions_by_seq
    is_equal &= sharded.get_summary() == reference.get_summary()
    is_equal &= dict(sharded.published["recommendations"]) == dict(reference.published["recommendations"])
    is_equal &= all(
        _run_sample_requests(ranker) == _run_sample_requests(reference.ranker)
        for ranker in sharded.stages["ranker"]
    )
    _assert_true(is_equal, "Results with rankers=2 differ from those with rankers=1.")


def check_serving_preserves_recall(settings: Settings) -> None:
    """Check that the accuracy metrics are the same with and without publishing lists."""
    runner = Runner(settings)
    runner.feed_entries(MIXED_LOG)
    offline_summary, serving_summary = runner.get_summary(), run_reference(settings).get_summary()
    for key in (
        "scored",
        "recall",
        "basket_recall",
        "visit_recall",
        "types",
        "members",
        "stackers",
        "splits",
        "curve",
    ):
        _assert_true(
            offline_summary[key] == serving_summary[key], f"Publishing lists changes the summary's {key}."
        )


def check_recall_on_random_events(settings: Settings) -> None:
    """Check that recall on uniformly random events is at chance level. More indicates target leakage."""
    rng, runner = random.Random(0), Runner(settings)
    runner.feed_entries(
        InputEvent(f"u{rng.randrange(200)}", f"i{rng.randrange(200)}", START_MS) for _ in range(2000)
    )
    # A list holds 20 of about 195 unseen items, or fewer at first. The standard error is 0.007.
    recall = runner.get_summary()["recall"]
    _assert_true(0.06 < recall < 0.125, f"Recall on random events is {recall:.3f}, expected 0.06 to 0.125.")


def check_extreme_input_stays_finite(settings: Settings) -> None:
    """Check that extreme weights, timestamps, attributes and hyperparameters produce no NaN or infinity."""
    rng = random.Random(0)
    log: list[Entry] = [ItemUpdate(f"i{item}", categories=(f"c{item % 3}",)) for item in range(30)]
    log += [UserUpdate(f"u{user}", {"size": (-1) ** user * MAX_NUMERIC_VALUE}) for user in range(12)]
    for event in generate_clustered_log(250, user_count=12, item_count=40):
        time_ms = rng.choice([0, 1, event.ts, MAX_TIME_MS])
        log.append(replace(event, ts=time_ms, type=rng.choice(["huge", "huge", "tiny"])))
    events = EventSettings(weights={"huge": 100, "tiny": 1e-300})
    for regularization in (0.0, 10.0):
        model = settings.model.model_copy(update={"learning_rate": 10.0, "regularization": regularization})
        pipeline = InMemoryPipeline(settings.model_copy(update={"model": model, "events": events}), log)
        is_finite = all(None not in message["scores"] for message in pipeline.get_published_lists())
        text = json.dumps([pipeline.get_summary(), _run_sample_requests(pipeline.ranker, "u1")])
        is_finite &= "NaN" not in text
        _assert_true(is_finite and "Infinity" not in text, "Extreme input produces NaN or infinite scores.")
        length = len(pipeline.recommend("unknown-user"))
        _assert_true(length == 20, f"After extreme input a list has {length} items, expected 20.")
        for snapshot in pipeline.create_snapshots().values():
            keys = find_non_finite_keys(snapshot)
            _assert_true(not keys, f"After extreme input {', '.join(keys)} contains NaN or infinity.")


def find_non_finite_keys(snapshot: Arrays) -> list[str]:
    """Return the keys of the arrays in `snapshot` with NaN or infinity, other than user attributes."""
    return [
        key
        for key, array in snapshot.items()
        if not (key.endswith(_NAN_ALLOWED_SUFFIXES) or is_finite(array))
    ]


def check_unknown_id_fallback(settings: Settings) -> None:
    """Check the responses for unknown users, items and categories, before and after training."""
    pipeline = InMemoryPipeline(
        settings, [ForgetUser("a"), AliasUser("b", "c"), UserUpdate("d", {}), ForgetUser("c")]
    )
    ranker, explain_request = pipeline.ranker, Request(explain=True)
    for expected_length in (0, 20):
        fallback_items = ranker.service.recommend("unknown-user", explain_request)["items"]
        _assert_true(
            len(fallback_items) == expected_length,
            f"The list for an unknown user has {len(fallback_items)} items, expected {expected_length}.",
        )
        for items in ([], ["unknown-item"]):
            for response in (
                ranker.service.recommend_for_history(items, explain_request),
                ranker.service.recommend_for_cart(items, explain_request),
            ):
                _assert_true(
                    response["items"] == fallback_items,
                    f"The list for the history or cart {items} differs from that for an unknown user.",
                )
        empty_results = [
            ranker.service.recommend("u1", Request(categories=["none"], explain=True))["items"],
            ranker.service.find_similar("unknown-item", explain_request),
            ranker.service.get_title("unknown-item"),
            ranker.service.get_history("unknown-user"),
        ]
        _assert_true(
            empty_results == [[], None, None, []],
            f"Lookups of unknown ids returned {empty_results}, expected empty results.",
        )
        pipeline.feed_entries(generate_clustered_log(60))


def check_users_without_events(settings: Settings) -> None:
    """Check that deletions, aliases and restarts handle users that have attributes but no events."""
    pipeline = InMemoryPipeline(settings, [InputEvent("u", "a", START_MS), InputEvent("u", "b", START_MS)])
    pipeline.feed_entries([UserUpdate(f"inactive{index}", {"age": 1.0}) for index in range(400)])
    pipeline.feed_entries(
        [ForgetUser("inactive399"), AliasUser("inactive398", "inactive397"), AliasUser("inactive396", "u")]
    ).restart()
    pipeline.feed_entries([InputEvent("v", "c", START_MS), InputEvent("inactive396", "d", START_MS)])
    actual = (
        pipeline.ranker.service.get_history("inactive396"),
        pipeline.recommend("inactive396"),
        pipeline.get_summary()["users"],
    )
    expected = (["d", "b", "a"], ["c"], 2)
    _assert_true(
        actual == expected, f"After an alias, (history, list, user count) is {actual}, expected {expected}."
    )


def check_user_deletion(settings: Settings) -> None:
    """Check that deleting a user erases them and their aliases from every stage, and frees their row."""
    user_entries: list[Entry] = [
        replace(event, user="secret-visitor") for event in generate_clustered_log(30, seed=1)
    ]
    user_entries += [
        InputEvent.from_impression(user, START_MS, Impression(("i1",)))
        for user in ("secret-visitor", "secret-user")
    ]
    user_entries += [UserUpdate("secret-user", {"age": 77.125}), AliasUser("secret-user", "secret-visitor")]
    user_entries += [replace(event, user="secret-user") for event in generate_clustered_log(30, seed=2)]
    pipeline = InMemoryPipeline(
        settings, [*generate_clustered_log(100), UserUpdate("u1", {"age": 5.0}), *user_entries]
    )
    row = pipeline.ranker.model.metadata.users.rows["secret-user"]
    pipeline.feed_entries([ForgetUser("secret-user")])

    for snapshot in pipeline.create_snapshots().values():
        _assert_true(
            b"secret" not in snapshot["metadata"].tobytes(), "A snapshot retains a deleted user's id."
        )
    expected_count = len({(event.user, event.item) for event in generate_clustered_log(100)})
    for _, stateful in pipeline.iter_models():
        for key, array in _iter_arrays(stateful.model):
            has_user_rows = isinstance(array, PerUserArray) and array[row - 1 : row + 1].any()
            references_user = get_index_domain(array) == "users" and np.isin(array, [row - 1, row]).any()
            _assert_true(
                not (has_user_rows or references_user or 77.125 in array),
                f"{key} retains data of a deleted user. Erase it in forget().",
            )
        for interactions in (
            state for state in _iter_states(stateful.model) if isinstance(state, InteractionTable)
        ):
            interactions.validate(*stateful.capacities)
            timestamped_count = np.count_nonzero(interactions.cells[:, 1:].any(axis=1))
            counts = {
                int(interactions.sizes.sum()),
                timestamped_count if interactions.cells.shape[1] > 1 else expected_count,
            }
            _assert_true(
                counts == {expected_count},
                f"Interaction counts after a user deletion are {counts}, expected {expected_count}.",
            )
    for topic in ("recommendations", "memberships"):
        _assert_true(
            pipeline.get_tombstones(topic) == ["secret-visitor", "secret-user"],
            f"Expected one tombstone in {topic} for a deleted user and one for their alias.",
        )

    pipeline.feed_entries([InputEvent("new-user", "i0", START_MS)])
    new_user_state = (
        pipeline.ranker.model.metadata.users.rows["new-user"],
        pipeline.ranker.service.get_history("new-user"),
    )
    _assert_true(new_user_state == (row, ["i0"]), "A deleted user's row is not cleared and reused.")
    is_equal = pipeline.recommend("secret-user") == pipeline.recommend("unknown-user")
    _assert_true(is_equal, "A deleted user's list differs from that for an unknown user.")


CHECKS: tuple[Callable[[Settings], None], ...] = (
    check_reads_are_side_effect_free,
    check_block_split_invariance,
    check_restart_invariance,
    check_no_lookahead,
    check_ranker_count_invariance,
    check_serving_preserves_recall,
    check_recall_on_random_events,
    check_extreme_input_stays_finite,
    check_unknown_id_fallback,
    check_users_without_events,
    check_user_deletion,
)


def _assert_true(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


@cache
def _run_reference_cached(settings_json: str) -> InMemoryPipeline:
    return InMemoryPipeline(Settings.model_validate_json(settings_json), MIXED_LOG)


def _run_sample_requests(ranker: Ranker, user: str = "u300") -> list[Any]:
    """Return the responses of `ranker` to a fixed set of requests that covers every kind of list."""
    request = Request(n=50, categories=["c1", "c2"], exclude=["i1"], explain=True)
    return [
        ranker.service.recommend(user, Request(explain=True)),
        ranker.service.recommend(user, request),
        ranker.service.recommend_for_history(["i2", "i3"], Request(explain=True)),
        ranker.service.recommend_for_cart(["i4", "i5"], request),
        ranker.service.find_similar("i0", Request(explain=True)),
        ranker.service.find_similar(
            "i0",
            Request(user=user, where=["title!=none"], placement=next(iter(ranker.service.placements), None)),
        ),
        ranker.service.recommend(user, Request(candidates=["i3", "unknown-item", "i9"], repeats=False)),
    ]


def _iter_states(state: State) -> Iterator[State]:
    yield state
    for _, child in state.iter_saved_fields():
        if isinstance(child, State):
            yield from _iter_states(child)


def _iter_arrays(model: State) -> Iterator[tuple[str, np.ndarray]]:
    for state in _iter_states(model):
        for name, value in state.iter_saved_fields():
            if isinstance(value, np.ndarray):
                yield f"{type(state).__name__}.{name}", value
