"""Conformance checks for the invariants of every model, including custom members."""

from ripieno.checks.invariants import CHECKS
from ripieno.checks.logs import MIXED_EVENT_SETTINGS
from ripieno.checks.pipeline import build_settings

__all__ = ["check_member"]


def check_member(member: str) -> None:
    """Run all conformance checks on `member`, a built-in name or `package.module:Class`.

    Raises an `AssertionError` that names the first violated invariant.
    """
    settings = build_settings(model={"members": [member], "nodes": 1}, events=MIXED_EVENT_SETTINGS)
    for check in CHECKS:
        check(settings)
