"""Offline clustering of the users of a complete log, as in Moreira's thesis."""
