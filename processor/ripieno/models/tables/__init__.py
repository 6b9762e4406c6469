"""Data structures that the models share: user histories, item links, and per-request scratch tables."""
