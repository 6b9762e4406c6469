"""A small trained model, shared by the tests that do not modify it."""

from functools import cache

from ripieno.pipeline.blocks.entries import Impression, InputEvent, ItemUpdate
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.stages.stage import StageMode
from ripieno.settings import Settings
from ripieno_common.protocol.limits import MAX_NAME_LENGTH
from ripieno_producers.synthetic import generate

MARKUP = '<img src=x onerror="document.title=1"></bdi><b>&amp;'
EDGE_CASE_IDS = (
    *("a/b", "/a//b/", "a b", " a", "a+b", "100%", "%2F", "%252F", "a?b=c&d#e", "a,b;c", "{id}", "007", ".."),
    *("Zoë", "Пётр", "商品", "مستخدم", "a\nb", "__proto__", MARKUP, "🎻" * MAX_NAME_LENGTH),
)
"""Each id is both an item and a user who interacted with that item."""
HOME_PLACEMENT = {"n": 6, "variants": {"a": {}, "b": {"n": 3, "pin": {"item": MARKUP, "at": 1}}}}


@cache
def get_log():
    return generate(events=6000, users=200, items=300)


@cache
def get_runner():
    runner = Runner(Settings(placements={"home": HOME_PLACEMENT}), StageMode.PUBLISH)
    runner.feed_log(get_log())
    runner.feed_entries([ItemUpdate(MARKUP, f"Title {MARKUP}")])
    runner.feed_entries(InputEvent(name, name, get_log().events["ts"][-1]) for name in EDGE_CASE_IDS)
    runner.feed_entries(_iter_ab_test_events(get_log().events["ts"][-1]))
    return runner


def _iter_ab_test_events(ts):
    """Yield impressions at `ts`, with purchases by 10% of the users of variant `a` and 50% of `b`."""
    for user_index in range(400):
        variant = "ab"[user_index % 2]
        yield InputEvent.from_impression(
            f"tester-{user_index}", ts, Impression((item := str(1 + user_index % 50),), "home", variant)
        )
        if user_index // 2 % {"a": 10, "b": 2}[variant] == 0:
            yield InputEvent(f"tester-{user_index}", item, ts, "purchase", value=10.0)
    yield InputEvent.from_impression("tester-0", ts, Impression((), MARKUP, MARKUP))


def get_most_active_user():
    """Return the id of the user with the most events."""
    return get_log().events["user"].mode().sort()[0]
