"""The proof that requests may share a run. `proof.py` is its entry."""
