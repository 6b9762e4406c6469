"""Resumable, idempotent replay of a log into Kafka."""
