"""Events that share an id are all learned, and redeliveries are not."""

import pytest

from ripieno import Recommender
from ripieno.checks.logs import START_MS

EVENT = {"user": "ann", "item": "pot", "ts": START_MS, "type": "purchase", "id": "order-1", "value": 10}


@pytest.mark.parametrize("change", [{"item": "lid"}, {"user": "bob"}, {"type": "view"}, {"value": -10}])
def test_different_events_with_one_id_are_learned_once_each(change):
    recommender = Recommender()
    for event in [EVENT, EVENT | change] * 2:
        recommender.learn(**event)
    summary = recommender.summary()
    assert (summary["events"], summary["skipped_by"]) == (2, {"duplicate": 2})


@pytest.mark.parametrize("change", [{"ts": None}, {"ts": START_MS + 250}, {"type": "Purchase"}])
def test_redelivery_with_another_time_or_letter_case_is_dropped(change):
    recommender = Recommender()
    for event in (EVENT, EVENT | change):
        recommender.learn(**event)
    assert recommender.summary()["skipped_by"] == {"duplicate": 1}
