"""Graph rewrites. `rewrite.py` runs them in order."""
