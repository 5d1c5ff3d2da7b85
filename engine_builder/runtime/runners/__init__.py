"""The runners: `whole.py` for most graphs, and the others for one with a packed core."""
