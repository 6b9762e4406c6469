"""Tests of the JSON encoding of recommendation responses."""

import msgspec
import numpy as np

from ripieno.pipeline.serving.responses import build_response, round_scores


def test_user_response_matches_topic_encoding():
    (scores,) = round_scores(np.array([[0.7, 1 / 3]], np.float32))
    assert msgspec.json.encode(build_response("ann", ["tea", "jam"], scores, 4, 1000)) == (
        b'{"user":"ann","items":["tea","jam"],"scores":[0.7,0.333333],"seq":4,"ts":1000}'
    )


def test_anonymous_response_omits_user():
    assert msgspec.json.encode(build_response(None, [], round_scores([]), -1, 0)) == (
        b'{"items":[],"scores":[],"seq":-1,"ts":0}'
    )
