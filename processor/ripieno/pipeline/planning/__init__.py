"""Compilation of placements and requests into the numeric plans that the ranking kernels read."""
