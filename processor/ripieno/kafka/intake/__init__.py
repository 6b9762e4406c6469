"""Intake, which consumes the input topics, merges them by event time and writes blocks to the log."""
