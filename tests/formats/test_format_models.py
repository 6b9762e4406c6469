"""The saved models and the documented examples of every release keep working."""

import doctest
import sys

import pytest

from ripieno import Recommender
from tests.formats.shop import FORMAT_2, FORMATS, assert_contains, assert_same_lists, get_lists

MEMBER_PACKAGE = "shop_0_2_0"


@pytest.fixture(scope="module", autouse=True)
def released_member(tmp_path_factory):
    """Make the example member of release 0.2.0 importable. The model `custom_member` names it."""
    package = tmp_path_factory.mktemp("members") / MEMBER_PACKAGE
    package.mkdir()
    (package / "members.py").write_bytes(FORMAT_2.read_bytes("members.txt"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(package.parent)
        yield


@pytest.mark.parametrize(
    ("fixtures", "name"),
    [
        pytest.param(fixtures, name, id=f"{fixtures.name}-{name}")
        for fixtures in FORMATS
        for name in fixtures.expected
    ],
)
def test_saved_model_gives_same_outputs_and_continues_learning(fixtures, name, tmp_path):
    recommender, expected = Recommender.load(fixtures.extract_model(name, tmp_path)), fixtures.expected[name]
    assert {user: recommender.history(user) for user in expected["histories"]} == expected["histories"]
    lists = get_lists(recommender, expected["lists"])
    assert_same_lists(lists, expected["lists"])
    assert_contains(recommender.summary(), expected["summary"])
    recommender.save(tmp_path / "resaved")
    assert get_lists(Recommender.load(tmp_path / "resaved"), lists) == lists
    assert fixtures.measure_later_recall(name, recommender) >= fixtures.get_min_later_recall(name)


@pytest.mark.parametrize(
    "path",
    [path for fixtures in FORMATS for path in sorted(fixtures.directory.glob("*.doctest"))],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_released_doc_examples_run(path, tmp_path, monkeypatch):
    examples = doctest.DocTestParser().get_doctest(path.read_text(encoding="utf-8"), {}, path.name, None, 0)
    monkeypatch.chdir(tmp_path)
    results = doctest.DocTestRunner().run(examples)
    assert results.attempted > 5 and not results.failed


def test_released_example_member_passes_check_member():
    """The example from docs/members.md raises an `AssertionError` if a check fails."""
    exec(FORMAT_2.read_bytes("check_member.txt"), {})
    assert sys.modules[f"{MEMBER_PACKAGE}.members"].Margin.NAME == "margin"
