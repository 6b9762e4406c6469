"""Blocks, the batches of data that stages exchange, and their serialization."""
