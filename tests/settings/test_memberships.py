"""Reading a file of fixed memberships."""

import pytest

from ripieno.errors import UserError
from ripieno.settings.memberships import read_memberships


@pytest.mark.parametrize("text", ["", '{"user": "a", "memberships": null}\n'], ids=["empty", "all outliers"])
def test_file_without_memberships_is_rejected_with_explicit_node_count(tmp_path, text):
    path = tmp_path / "memberships.jsonl"
    path.write_text(text)
    with pytest.raises(UserError, match="contains no memberships"):
        read_memberships(path, node_count=2)
