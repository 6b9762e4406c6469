"""Deterministic synthetic input logs for the checks and tests."""

import random

from msgspec.structs import replace

from ripieno.models.event import DAY_MS, SECOND_MS
from ripieno.pipeline.blocks.entries import (
    AliasUser,
    Entry,
    ForgetUser,
    Impression,
    InputEvent,
    ItemAttributes,
    ItemUpdate,
    PlacementsUpdate,
    RulesUpdate,
    UserUpdate,
)
from ripieno.settings.placements import Placement

START_MS = 1_600_000_000 * SECOND_MS
MINUTE_MS = 60 * SECOND_MS


def generate_clustered_log(
    event_count: int, user_count: int = 60, item_count: int = 300, seed: int = 0, cluster_count: int = 4
) -> list[InputEvent]:
    """Return a log of one event per minute, in which users prefer the items of their own cluster.

    Args:
        event_count: Length of the log.
        user_count: Number of users, named `u0`, `u1` and so on.
        item_count: Number of items, named `i0`, `i1` and so on. Lower numbers are more popular.
        seed: Random seed.
        cluster_count: A user's or item's cluster is its number modulo this. 10% of events use a random
            cluster.
    """
    rng = random.Random(seed)
    log = []
    for seq in range(event_count):
        user = rng.randrange(user_count)
        cluster = user % cluster_count if rng.random() < 0.9 else rng.randrange(cluster_count)
        item = int(rng.random() ** 2 * (item_count // cluster_count)) * cluster_count + cluster
        log.append(InputEvent(f"u{user}", f"i{item}", START_MS + seq * MINUTE_MS))
    return log


MIXED_EVENT_SETTINGS = {"weights": {"view": 1, "buy": 4}, "seen_types": ["buy"]}


MIXED_PLACEMENT = Placement.model_validate(
    {
        "at_most": {"categories": 2},
        "boost": {"where": "regions=b", "by": 3},
        "pin": {"item": "i7", "at": 2},
        "explore": 0.2,
        "variants": {"a": {"where": "categories!=c3", "n": 7}, "b": {"repeats": True}},
    }
)


def generate_mixed_log(entry_count: int = 1300, seed: int = 0) -> list[Entry]:
    """Return a log that mixes events, updates, aliases and deletions, generated from `seed`.

    `entry_count` excludes the added impressions, placements and item churn. New users and items appear
    throughout, so arrays grow and early users become idle. Views, categories and attributes start late, so
    lazy members activate mid-log. Under `MIXED_EVENT_SETTINGS`, a view does not mark its item seen.
    """
    rng = random.Random(seed)
    log: list[Entry] = [RulesUpdate(20, False, None, 1)]
    time_ms, user = START_MS, "u0"

    def sample_user(index: int) -> str:
        return f"u{index // 2 + rng.randrange(40)}"

    def sample_item(index: int) -> str:
        return f"i{int(rng.random() ** 1.5 * (60 + index // 2))}"

    for index in range(entry_count):
        time_ms += rng.choice([0, SECOND_MS, MINUTE_MS, 40 * MINUTE_MS])
        selector = rng.random() if index > entry_count // 8 else 1
        if selector < 0.03:
            categories = tuple(
                f"c{category_index}" for category_index in rng.sample(range(9), rng.randrange(3))
            )
            expires = rng.choice([None, None, time_ms + DAY_MS // 4])
            title = ("A red cup", "A blue cup", "Red socks")[index % 3]
            embedding = (index % 2, index % 5 - 2.0)
            available = rng.random() < 0.8
            log.append(
                ItemUpdate(sample_item(2 * index), title, categories, available, expires, embedding=embedding)
            )
        elif selector < 0.06:
            attributes: dict[str, str | float] = {
                "age": float(rng.randrange(90)),
                "country": rng.choice("abc"),
            }
            log.append(UserUpdate(sample_user(index), rng.choice([attributes, attributes, {}])))
        elif selector < 0.07:
            log.append(ForgetUser(rng.choice([user, sample_user(index)])))
        elif selector < 0.085:
            log.append(AliasUser(sample_user(index), rng.choice([user, sample_user(index)])))
        elif selector < 0.09:
            repeats, seen_days = rng.random() < 0.3, rng.choice([None, 0.02])
            log.append(RulesUpdate(rng.choice([5, 20, 40]), repeats, seen_days, 1))
        else:
            user = user if rng.random() < 0.4 else sample_user(index)
            event_type = rng.choices(
                ["buy", None, "view", "scroll"], [30, 30, 30 * (index > entry_count // 4), 1]
            )[0]
            event_id = rng.choice([None, f"e{index - rng.randrange(2) * (rng.random() < 0.2)}"])
            delay_ms = DAY_MS * (rng.random() < 0.02)
            event = InputEvent(user, sample_item(index), time_ms - delay_ms, event_type, event_id)
            is_redelivery = event_id and isinstance(log[-1], InputEvent) and log[-1].id == event_id
            log.append(log[-1] if is_redelivery else event)
    return _add_reranking_entries(log, random.Random(seed))


def _add_reranking_entries(log: list[Entry], rng: random.Random) -> list[Entry]:
    """Return `log` with item parents and attributes, placements, event values, impressions and item churn."""
    entries: list[Entry] = []
    for index, entry in enumerate(log):
        match entry:
            case ItemUpdate():
                attributes: ItemAttributes = {
                    "price": float(rng.randrange(100)),
                    "regions": ("a", rng.choice("bc")),
                }
                entry = replace(entry, parent=rng.choice([None, "p1", "p2"]), attributes=attributes)
            case RulesUpdate() if index > len(log) // 2:
                entry = replace(entry, placement="mixed")
            case InputEvent() if rng.random() < 0.2:
                impression = Impression((entry.item, "elsewhere"), "mixed", rng.choice("ab"))
                entries.append(
                    InputEvent.from_impression(entry.user, entry.ts - rng.choice([0, 2 * DAY_MS]), impression)
                )
                entry = replace(entry, value=rng.random())
        entries.append(entry)
        if index == len(log) * 2 // 3:
            entries += _build_item_churn_entries(
                next(later_entry.ts for later_entry in log[index:] if isinstance(later_entry, InputEvent))
            )
        if index == len(log) * 3 // 4:
            entries.append(PlacementsUpdate.from_placements({"mixed": MIXED_PLACEMENT}))
            entries.append(RulesUpdate(20, False, None, 1, placement="mixed"))
    return entries


def _build_item_churn_entries(time_ms: int) -> list[Entry]:
    """Return entries that add and withdraw enough items to trigger eviction, then an event on one of them."""
    items = [f"passing{index}" for index in range(70)]
    return [
        *(ItemUpdate(item, "A red hat", ("c1",), embedding=(1.0, 1.0)) for item in items),
        *(InputEvent("passer", item, time_ms, "buy") for item in (*items[:4], "i1", *items[4:6])),
        ForgetUser("passer"),
        *(ItemUpdate(item, available=False) for item in items),
        InputEvent("u300", items[0], time_ms, "buy"),
    ]
