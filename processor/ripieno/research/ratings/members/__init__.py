"""The base models (members) whose predictions are stacked, and the stackers' context features."""
