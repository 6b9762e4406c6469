"""Terminal rendering of summaries, tables and charts."""
