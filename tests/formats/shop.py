"""The fixtures of each stored format: a generated shop, and the outputs of the release that learned it."""

import json
import lzma
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np
import pytest

MIN_RECALL_RATIO = 0.97
SCORE_TOLERANCE = 3e-6
SHARE_TOLERANCE = 2e-3
"""For the members' shares in an explanation, which are rounded."""


class Fixtures:
    """The directory `format-VERSION`. Never write it again: add a directory for a new format."""

    def __init__(self, version):
        self.name = f"format-{version}"
        self.directory = Path(__file__).with_name(self.name)
        self.shop = json.loads(lzma.decompress(self.read_bytes("shop.json.xz")))
        self.expected = self.shop["expected"]

    def read_bytes(self, file_name):
        return (self.directory / file_name).read_bytes()

    def extract_model(self, name, directory):
        path = directory / f"{name}.ripieno"
        path.write_bytes(lzma.decompress(self.read_bytes(f"{name}.ripieno.xz")))
        return path

    def get_min_later_recall(self, name):
        expected = self.expected[name]
        return MIN_RECALL_RATIO * compute_recall_between(expected["summary"], expected["later_summary"])

    def measure_later_recall(self, name, recommender):
        """Feed `recommender` the events that follow those of the model `name`, and return their recall."""
        earlier = recommender.summary()
        for event in self.expected[name].get("later", self.shop["later"]):
            recommender.learn(**event)
        return compute_recall_between(earlier, recommender.summary())


FORMAT_1, FORMAT_2 = FORMATS = Fixtures(1), Fixtures(2)


def compute_recall_between(earlier, later):
    hits = later["recall"] * later["scored"] - earlier["recall"] * earlier["scored"]
    return hits / (later["scored"] - earlier["scored"])


def get_lists(recommender, users):
    return {user: recommender.recommend(user) for user in users}


def assert_contains(actual, expected, tolerance=1e-9, path="value"):
    """`actual` equals the JSON value `expected`, except for added keys and for floats within `tolerance`."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path} lacks the key {key!r}"
            assert_contains(actual[key], value, tolerance, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, tolerance, f"{path}[{index}]")
    else:
        assert actual == (pytest.approx(expected, abs=tolerance) if type(expected) is float else expected), (
            path
        )


def assert_same_lists(actual, expected):
    """Both map a request to its response. Another processor may round differently, and swap near ties."""
    identical_count = 0
    for request, response in expected.items():
        assert actual[request]["scores"] == pytest.approx(response["scores"], abs=SCORE_TOLERANCE), request
        if actual[request]["items"] == response["items"]:
            assert_contains(actual[request], response, SHARE_TOLERANCE, str(request))
            identical_count += 1
    assert identical_count >= 0.99 * len(expected)


def count_values(value):
    """Count the scalars in nested dictionaries and lists, by type and value, except `None`.

    Keys count only in a dictionary whose values are all `None`, which is how a set is stored, and in the
    `counts` of a `NameTable`.
    """
    if value is None:
        return Counter()
    if isinstance(value, dict):
        is_set = all(element is None for element in value.values())
        value = [*(value if is_set else value.values()), *value.get("counts", ())]
    if not isinstance(value, list | tuple):
        return Counter([(type(value), value)])
    counts = Counter()
    for element in value:
        counts.update(count_values(element))
    return counts


def assert_no_value_lost(actual, expected):
    """Every scalar in `expected` is in `actual`, under any key.

    So a migration may rename or move a stored field, but a field that falls back to its default fails.
    """
    lost_values = count_values(expected) - count_values(actual)
    assert not lost_values, f"Stored values that were lost: {lost_values.most_common(10)}"


def read_metadata(path):
    """The metadata of all stages in a saved model, decoded without a schema."""
    with np.load(path) as archive:
        return [msgspec.msgpack.decode(archive[key].data) for key in archive if key.endswith("/metadata")]
