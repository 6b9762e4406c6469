"""Crowds of new user ids are honest traffic: they are learned in full, and make no item unlistable."""

import random

import pytest

from ripieno.checks.logs import START_MS
from ripieno.checks.pipeline import build_settings
from ripieno.pipeline.blocks.entries import InputEvent, ItemUpdate
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.serving.request import Request
from ripieno.pipeline.stages.stage import StageMode

STORIES = [f"s{index}" for index in range(300)]


class NewsSite:
    """Sends one page view per second. Each visit has a new user id, and one to three pages."""

    def __init__(self):
        self.runner = Runner(build_settings(), StageMode.READ)
        self.time_ms = START_MS
        self._random = random.Random(3)

    def send_visit(self, breaking_fraction=0):
        """Send a visit, and return whether it included the item `breaking`."""
        weights = [1 / (rank + 3) for rank in range(len(STORIES))]
        stories = self._random.choices(STORIES, weights, k=self._random.choice([1, 1, 2, 3]))
        items = ["breaking" if self._random.random() < breaking_fraction else story for story in stories]
        self.send_views(f"visitor{self.time_ms}", dict.fromkeys(items))
        return "breaking" in items

    def send_views(self, user, items):
        events = [InputEvent(user, item, self.time_ms + 1000 * index) for index, item in enumerate(items)]
        self.time_ms += 1000 * len(events)
        self.runner.feed_entries(events)

    def recommend(self, user, **request):
        return self.runner.ranker.service.recommend(user, Request(**request))["items"]


@pytest.fixture
def site():
    site = NewsSite()
    for _ in range(3000):
        site.send_visit()
    return site


def test_story_with_fifth_of_views_reaches_top_five_within_100_readers(site):
    reader_count = 0
    while reader_count < 100:
        reader_count += site.send_visit(breaking_fraction=0.2)
    assert "breaking" in site.recommend("newcomer", n=5)


def test_surging_story_stays_listable_for_established_user(site):
    site.runner.feed_entries([ItemUpdate("breaking", categories=("news",))])
    for _ in range(2000):
        site.send_visit(breaking_fraction=0.2)
    assert site.recommend(f"visitor{START_MS}", categories=("news",)) == ["breaking"]


@pytest.mark.parametrize("get_user_id", [lambda _: "crawler", str], ids=["one-id", "fresh-cookies"])
def test_crawled_items_stay_listable(site, get_user_id):
    pages = [f"page{index}" for index in range(5000)]
    site.runner.feed_entries(
        InputEvent(get_user_id(index), page, site.time_ms + index) for index, page in enumerate(pages)
    )
    for user in ("newcomer", f"visitor{START_MS}"):
        for start in range(0, len(pages), 100):
            candidates = pages[start : start + 100]
            assert {*site.recommend(user, n=100, candidates=tuple(candidates))} == {*candidates}
