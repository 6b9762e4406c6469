"""State keyed by external id: vocabularies, the catalog, aliases, deletions and deduplication."""
