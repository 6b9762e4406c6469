"""Readers that convert files and data frames to tables with named columns."""
