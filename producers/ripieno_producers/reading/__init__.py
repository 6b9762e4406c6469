"""Conversion of source files to data frames of events, items and users."""
