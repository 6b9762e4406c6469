"""The reported baseline and event counts, compared with a counter that shares no code with the model."""

import heapq
import random
from collections import defaultdict

import numpy as np
import pytest
from msgspec.structs import replace

from ripieno.checks.logs import MINUTE_MS, START_MS, generate_clustered_log
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.pipeline.blocks.entries import ForgetUser, InputEvent, ItemUpdate

HALF_LIVES = (30, 200, 2000, 20_000)
DAY_MS = 24 * 60 * MINUTE_MS
BACKFILL_USER, BANNED_CATEGORY = "importer", "banned"


class ReferenceCounter:
    """The baseline as docs/accuracy.md defines it. `rows` has the hits of each scored event."""

    def __init__(self):
        self.weights = {half_life: defaultdict(float) for half_life in HALF_LIVES}
        self.visit_hits = dict.fromkeys(HALF_LIVES, 0)
        self.seen_items, self.expiry_times, self.last_times = defaultdict(set), {}, {}
        self.stored_lists = defaultdict(dict)
        self.rows, self.seq, self.counted_event_count = [], 0, 0

    def get_list(self, user, now, half_life=None):
        weights = self.weights[half_life or max(HALF_LIVES, key=self.visit_hits.get)]
        excluded = self.seen_items[user] | {item for item, time in self.expiry_times.items() if time <= now}
        return heapq.nlargest(20, weights.keys() - excluded, key=weights.get)

    def process_entry(self, entry):
        if isinstance(entry, ItemUpdate):
            is_blocked = not entry.available or BANNED_CATEGORY in entry.categories
            self.expiry_times[entry.item] = 0 if is_blocked else entry.expires or np.inf
        elif isinstance(entry, InputEvent):
            if entry.user != BACKFILL_USER:
                self._test_event(entry)
            self.seen_items[entry.user].add(entry.item)
            if entry.type != "dislike":
                self.last_times[entry.user] = entry.ts
                self.counted_event_count += 1
                for half_life, weights in self.weights.items():
                    weights[entry.item] += 2 ** (self.counted_event_count / half_life)
            self.stored_lists[entry.user]["served_recall"] = self.get_list(entry.user, entry.ts)
            self.seq += 1

    def _test_event(self, event):
        user, lists = event.user, self.stored_lists[event.user]
        gap_ms = event.ts - self.last_times[user] if user in self.last_times else None
        split = {None: "new_user", 0: "same_instant"}.get(gap_ms)
        split = split or ("same_visit" if gap_ms <= 30 * MINUTE_MS else "returning")
        if split != "same_instant":
            lists["basket_recall"] = self.get_list(user, event.ts)
        if split == "returning":
            lists["visit_recall"] = lists["basket_recall"]
        if event.type == "dislike" or event.item in self.seen_items[user]:
            return
        hits = {half_life: event.item in self.get_list(user, event.ts, half_life) for half_life in HALF_LIVES}
        stored_hits = {name: event.item in items for name, items in ({"served_recall": ()} | lists).items()}
        self.rows.append({"seq": self.seq, "split": split} | hits | stored_hits)
        for half_life in HALF_LIVES if split in ("new_user", "returning") else ():
            self.visit_hits[half_life] += hits[half_life]


def generate_log_with_bursts(has_blocked_items):
    """Return ordinary traffic with bursts, a crawler, dislikes, backfills and optionally blocked items."""
    rng, log = random.Random(0), []
    for index, event in enumerate(generate_clustered_log(1500, user_count=40, item_count=400)):
        log.append(replace(event, type=rng.choices(["view", "buy", "dislike"], [8, 1, 1])[0]))
        if index == 300:
            log += [InputEvent("flooder", "spam", event.ts)] * 150
        elif index == 500:
            log += [InputEvent(f"cookie{number}", "story", event.ts) for number in range(150)]
        elif index == 700:
            log += [InputEvent(BACKFILL_USER, f"i{item}", START_MS - 30 * DAY_MS) for item in range(40)]
        elif index == 900:  # The crawler sees more of the most popular items than the baseline keeps sorted.
            items = sorted(range(400), key=lambda item: item + rng.randrange(60))
            log += [InputEvent("crawler", f"i{item}", event.ts + n) for n, item in enumerate(items)]
        elif index == 1100 and has_blocked_items:
            log += [ItemUpdate("i0", available=False), ItemUpdate("i1", categories=(BANNED_CATEGORY,))]
            log += [ItemUpdate(f"i{item}", expires=event.ts + 100 * MINUTE_MS) for item in range(2, 330)]
        elif index == 1400 and has_blocked_items:
            log += [ItemUpdate(f"i{item}") for item in range(10)]
    return log


def build_pipeline(**sections):
    events = {"weights": {"view": 1, "buy": 4}}
    rules = {"exclude_categories": [BANNED_CATEGORY]}
    return InMemoryPipeline(build_settings(model={"nodes": 1}, events=events, rules=rules, **sections))


def compute_recall(rows, key):
    return np.mean([row[key] for row in rows if key in row] or [0])


def assert_baseline_matches_reference(summary, log):
    reference = ReferenceCounter()
    for entry in log:
        reference.process_entry(entry)
    rows = reference.rows
    half_life = max(HALF_LIVES, key=lambda half_life: compute_recall(rows, half_life))
    recall = compute_recall(rows, half_life)
    assert summary["scored"] == len(rows)
    assert summary["baseline"] == pytest.approx({"half_life": half_life, "recall": recall})
    expected = {
        name: compute_recall(rows, name) for name in ("served_recall", "basket_recall", "visit_recall")
    }
    assert summary["baselines"] == pytest.approx(expected | {"recall": recall})
    for name, split in summary["splits"].items():
        split_rows = [row for row in rows if row["split"] == name]
        assert split["baseline"] == pytest.approx(max(compute_recall(split_rows, key) for key in HALF_LIVES))
    for end, _, actual in summary["curve"]:
        window_rows = [row for row in rows if end - 64 <= row["seq"] < end]
        assert actual == pytest.approx(compute_recall(window_rows, half_life))


@pytest.mark.parametrize(("has_blocked_items", "ranker_count"), [(False, 1), (True, 2)])
def test_baseline_equals_reference_counter(has_blocked_items, ranker_count):
    log, pipeline = generate_log_with_bursts(has_blocked_items), build_pipeline(rankers=ranker_count)
    pipeline.feed_entries(log[:1000]).restart().feed_entries(log[1000:1500]).feed_entries(log[1500:])
    assert_baseline_matches_reference(pipeline.get_summary(), log)


def test_dropped_items_leave_baseline():
    """The rows of the dropped items, which had the highest counts, are reused for new items."""
    log = generate_clustered_log(600, item_count=400)
    old_items, time_ms = [f"old{index}" for index in range(70)], log[-1].ts
    log += [InputEvent("erased", item, time_ms) for item in old_items * 3]
    log += [ForgetUser("erased"), *(ItemUpdate(item, available=False) for item in old_items)]
    log += [
        replace(event, ts=event.ts + DAY_MS) for event in generate_clustered_log(200, item_count=400, seed=1)
    ]
    pipeline = build_pipeline().feed_entries(log)
    assert "old0" not in pipeline.ranker.model.metadata.items.rows
    assert_baseline_matches_reference(pipeline.get_summary(), log)


def test_rate_limited_and_backfilled_events_are_counted():
    log = generate_log_with_bursts(has_blocked_items=False)
    pipeline = build_pipeline(rankers=2).feed_entries(log[:1000]).restart().feed_entries(log[1000:])
    events = np.concatenate([part.events for part in pipeline.routed_events])
    is_excluded = ~events["updates_global_model"] | ~events["is_backfill"] & (events["trend"] == 0)
    summary = pipeline.get_summary()
    assert summary["rate_limited"] == np.count_nonzero(is_excluded & (events["weight"] >= 0)) > 100
    assert summary["backfilled"] == 40
