"""The members that use item metadata and user attributes."""
