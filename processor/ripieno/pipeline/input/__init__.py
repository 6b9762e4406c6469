"""Decoding and validation of input topic messages into log entries."""
