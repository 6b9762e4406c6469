"""The summary's metrics, compared with an independent recomputation from the recorded lists."""

import math
import random
from collections import defaultdict
from unittest.mock import ANY

import numpy as np
import pytest
from msgspec.structs import replace

from ripieno.checks.logs import MINUTE_MS, START_MS, generate_clustered_log
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.models.evaluation.summary import compute_confidence_interval
from ripieno.pipeline.blocks.entries import InputEvent

RECENT_WINDOW_START_SEQ = 2000


@pytest.fixture(scope="module")
def evaluation_run():
    """Return the log, pipeline and scored events of a run with frequent multi-item visits.

    It is long enough for the recent window to advance and for the curve to be downsampled.
    """
    rng, log, time_ms = random.Random(0), [], START_MS
    for event in generate_clustered_log(11_500, user_count=400, item_count=600):
        time_ms += rng.choice([0, 0, MINUTE_MS, 30 * MINUTE_MS, 31 * MINUTE_MS])
        log.append(
            replace(event, ts=time_ms, user=log[-1].user if log and rng.random() < 0.5 else event.user)
        )
    pipeline = InMemoryPipeline(build_settings(model={"nodes": 1})).feed_entries(
        log, range(1000, len(log), 1000)
    )
    return log, pipeline, list(iter_scored_events(log, pipeline))


def iter_scored_events(log, pipeline):
    """Yield the recomputed metrics of each event in `log` that is its user's first on the item."""
    seen_pairs, last_event_times, served_lists, basket_lists, visit_lists = set(), {}, {}, {}, {}
    for seq, (event, message) in enumerate(zip(log, pipeline.get_published_lists(), strict=True)):
        user, item, predictions = event.user, event.item, pipeline.predictions_by_seq[seq]
        gap_ms = event.ts - last_event_times[user] if user in last_event_times else None
        if gap_ms != 0:
            basket_lists[user] = predictions
        if gap_ms and gap_ms > 30 * MINUTE_MS:
            visit_lists[user] = predictions
        if (user, item) not in seen_pairs:
            rank = predictions.index(item) + 1 if item in predictions else math.inf
            splits = {None: "new_user", 0: "same_instant"}
            yield {
                "seq": seq,
                "user": user,
                "split": splits.get(gap_ms) or ("same_visit" if gap_ms <= 30 * MINUTE_MS else "returning"),
                **{f"recall@{cutoff}": rank <= cutoff for cutoff in (1, 5, 10, 20)},
                "ndcg": 1 / math.log2(rank + 1),
                "mrr": 1 / rank,
                "served_recall": item in served_lists.get(user, ()),
                "basket_recall": item in basket_lists[user],
            } | ({"visit_recall": item in visit_lists[user]} if user in visit_lists else {})
        seen_pairs.add((user, item))
        last_event_times[user], served_lists[user] = event.ts, message["items"]


def approximate_mean(rows, metric="recall@20"):
    return pytest.approx(np.mean([row[metric] for row in rows if metric in row]), abs=1e-6)


@pytest.mark.parametrize(("window", "first_seq"), [("overall", 0), ("recent", RECENT_WINDOW_START_SEQ)])
def test_metrics_and_intervals_match_recomputation(evaluation_run, window, first_seq):
    log, pipeline, rows = evaluation_run
    rows, actual = [row for row in rows if row["seq"] >= first_seq], pipeline.get_summary()[window]
    assert actual["scored"] == len(rows)
    for metric in max(rows, key=len).keys() - {"seq", "user", "split"}:
        matching_rows = [row for row in rows if metric in row]
        assert actual[metric] == approximate_mean(rows, metric)
        residuals = defaultdict(float)
        for row in matching_rows:
            residuals[row["user"]] += row[metric] - actual[metric]
        margin = (
            1.96 * np.std(list(residuals.values()), ddof=1) * math.sqrt(len(residuals)) / len(matching_rows)
        )
        expected = [actual[metric] - margin, actual[metric] + margin]
        assert actual["intervals"][metric] == pytest.approx(expected, abs=1e-6)
    recommended_items = {
        item for seq in range(first_seq, len(log)) for item in pipeline.predictions_by_seq[seq]
    }
    assert actual["coverage"] == pytest.approx(len(recommended_items) / len({event.item for event in log}))


def test_counts_splits_and_curve_match_recomputation(evaluation_run):
    log, pipeline, rows = evaluation_run
    summary = pipeline.get_summary()
    assert (summary["events"], summary["scored"], summary["skipped"]) == (11_500, len(rows), 0)
    assert summary["users"] == len({event.user for event in log})
    assert summary["items"] == len({event.item for event in log})
    for split in ("new_user", "same_instant", "same_visit", "returning"):
        matching_rows = [row for row in rows if row["split"] == split]
        assert summary["splits"][split] == {
            "scored": len(matching_rows),
            "recall": approximate_mean(matching_rows),
            "baseline": ANY,
        }
    assert [point[0] for point in summary["curve"]] == list(range(128, 11_500, 128))
    for end, recall, _ in summary["curve"]:
        assert recall == approximate_mean(row for row in rows if end - 128 <= row["seq"] < end)


def test_blend_is_final_and_correlations_are_symmetric(evaluation_run):
    summary = evaluation_run[1].get_summary()
    assert summary["stackers"]["blend"] == summary["recall"]
    for correlations in summary["correlations"].values():
        matrix = np.array(correlations["matrix"])
        assert (matrix == matrix.T).all() and (matrix.diagonal() == 1).all() and abs(matrix).max() == 1


def test_baselines_use_same_protocol_as_their_metrics():
    """Each user's second visit is one order of two items. Only the first is trending when it starts."""
    log = [InputEvent(f"u{user}", f"own{user}", START_MS) for user in range(10)]
    log += [InputEvent(f"other{user}", "known", START_MS) for user in range(5)]
    for user in range(10):
        log += [
            InputEvent(f"u{user}", item, START_MS + 60 * MINUTE_MS, "Buy") for item in ("known", f"new{user}")
        ]
    summary = InMemoryPipeline(build_settings(), log).get_summary()
    expected = {"recall": 14 / 35, "served_recall": 0, "basket_recall": 14 / 35, "visit_recall": 10 / 20}
    assert summary["baselines"] == pytest.approx(expected)
    assert summary["types"] == {"buy": {"scored": 20, "recall": 0.5}}


def test_interval_is_clustered_by_user():
    assert compute_confidence_interval(np.array([400, 600]), np.array([1000, 1000])) == [0.304, 0.696]
    assert compute_confidence_interval(np.array([500, 0]), np.array([1000, 0])) == [0, 1]


def test_metrics_are_zero_without_scored_events():
    summary = InMemoryPipeline(build_settings()).get_summary()
    assert [summary[key] for key in ("events", "recall", "served_recall", "curve")] == [0, 0, 0, []]
