"""Parsing of tabular values: cells, times, column names and conditions on them."""
