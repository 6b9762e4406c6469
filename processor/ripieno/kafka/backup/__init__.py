"""Backup of an app to a file, and restore from a file into a new app."""
