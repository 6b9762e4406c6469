"""Faust integration. No other package imports Faust."""
