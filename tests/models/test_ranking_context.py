"""The ranking context's cache key, and the isolation of serving from training."""

import numpy as np
import pytest

from ripieno.checks.logs import generate_clustered_log
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.models.event import EVENT_DTYPE, PROTOTYPE_EVENT, read_event, replace_item
from ripieno.models.ranking.context import CacheKey
from ripieno.models.tables.history import Query
from ripieno.pipeline.planning.planner import PlanKey
from ripieno.pipeline.serving import service
from ripieno.pipeline.serving.request import Request

ARGUMENTS = {"revision": 3, "time_ms": 5, "min_count": 20}
PUBLIC_QUERY_FIELDS = [name for name in Query()._fields if not name.startswith("_")]


class ExtendedQuery(Query):
    def __init__(self):
        super().__init__()
        self.new_field = 0


@pytest.mark.parametrize("field", [*(name for name in PUBLIC_QUERY_FIELDS if name != "items"), "new_field"])
def test_cache_key_covers_every_scalar_of_query(field):
    query = ExtendedQuery()
    key = CacheKey(query)
    key.store(*ARGUMENTS.values())
    assert key.is_match(*ARGUMENTS.values())
    value = getattr(query, field)
    setattr(query, field, type(value)(value + 1))
    assert not key.is_match(*ARGUMENTS.values())


@pytest.mark.parametrize("name", ARGUMENTS)
def test_cache_key_covers_every_argument(name):
    key = CacheKey(Query())
    key.store(*ARGUMENTS.values())
    assert not key.is_match(*(ARGUMENTS | {name: ARGUMENTS[name] + 1}).values())


def test_items_is_only_public_array_of_query():
    """`CacheKey` ignores arrays, so a new one must be added to it."""
    query = Query()
    assert [name for name in PUBLIC_QUERY_FIELDS if isinstance(getattr(query, name), np.ndarray)] == ["items"]


@pytest.mark.parametrize("field", sorted({*Request.__struct_fields__} - {*PlanKey._fields, "user"}))
def test_option_outside_plan_disables_fast_path(field):
    assert service._get_unplanned_options(Request(**{field: ["x"]})) != service._DEFAULT_UNPLANNED_OPTIONS


def test_request_leaves_training_context_unchanged():
    ranker = InMemoryPipeline(build_settings(), generate_clustered_log(300)).ranker
    context = ranker._workspace.context
    expected = context.query.user, context.candidates.items.tolist(), context.scores.values.tolist()
    assert ranker.service.recommend_for_history(["i1"], Request(exclude=["i2"], explain=True))["items"]
    assert (context.query.user, context.candidates.items.tolist(), context.scores.values.tolist()) == expected


def test_event_has_every_field_of_its_record():
    records = np.zeros(2, EVENT_DTYPE)
    records[1] = tuple(range(1, 1 + len(EVENT_DTYPE)))
    fields = dict(zip(EVENT_DTYPE.names, records[1].item(), strict=True))
    expected = PROTOTYPE_EVENT._replace(seq=8, now=fields["watermark"], **fields)
    assert read_event(7, records, 1) == expected
    assert replace_item(expected, 99) == expected._replace(item=99)
