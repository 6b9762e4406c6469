"""Decoding of the schema registry wire format. Requires the `registry` extra."""
