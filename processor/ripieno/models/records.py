"""The record of a prequential test, which the rankers send to the evaluator."""

import numpy as np

CUTOFF = 20
"""The length of the list that is scored: the k of recall@k."""

BEFORE_EVENT, AFTER_EVENT = range(2)
"""The two phases of an event in which its user can get a list."""

TEST_DTYPE = np.dtype(
    [
        ("seq", "<i8"),
        ("user", "<u4"),
        ("item", "<u4"),
        ("type", "u1"),
        ("gap_category", "u1"),
        ("is_scored", "?"),
        ("is_rate_limited", "?"),
        ("is_backfill", "?"),
        ("baseline_hit_mask", "u1"),
    ]
)
"""An event that lists are scored against. A change to this layout needs a migration in `pipeline.formats`.

`baseline_hit_mask` is the result of `Baseline.test_event`, or 0 unless `is_scored`.
"""
