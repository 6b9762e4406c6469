"""Checkpointing of stage state to Kafka, and recovery from snapshots."""
