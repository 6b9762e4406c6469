"""Experiments from the two source papers: parameter sweeps, batch clustering and stacked rating models."""
