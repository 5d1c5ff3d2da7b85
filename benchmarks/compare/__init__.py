"""Compares the speed of this checkout with that of other commits."""
