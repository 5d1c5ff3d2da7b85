"""What runs a graph. Each backend is a `Backend`, listed in `registry.py`."""
