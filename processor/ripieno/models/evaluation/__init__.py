"""Prequential (test-then-train) evaluation, and the metric sums from which the summary is computed."""
