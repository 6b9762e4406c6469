"""Kafka clients, authentication, and topic and partition operations."""
