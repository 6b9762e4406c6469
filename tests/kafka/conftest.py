"""Fixtures shared by the Kafka tests."""

import pytest

from tests.kafka.support.deployment import FAST_SETTINGS, Deployment


@pytest.fixture
def make_deployment(broker, app, tmp_path):
    """Return a factory that creates a `Deployment` on the shared broker from settings overrides."""
    return lambda overrides={}: Deployment(broker.address, app, tmp_path, FAST_SETTINGS | overrides)
