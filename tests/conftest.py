"""Shared pytest plugins and the Hypothesis profile."""

from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.broker"]

settings.register_profile(
    "quick", derandomize=True, max_examples=50, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("quick")
